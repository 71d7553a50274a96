"""Makes LLaMA-Factory recognize `dataset_loader`.

LLaMA-Factory has no way to register an extension, so a `.pth` file imports this module in every Python process of the
environment. The module therefore imports almost nothing, and does nothing until LLaMA-Factory's argument parser is
imported.
"""

from vlm_data_plugin.hosts.import_hook import after_import

TYPE_CHECKING = False  # so that not even `typing` is imported
if TYPE_CHECKING:
    from types import ModuleType


def _extend(parser: "ModuleType") -> None:
    from vlm_data_plugin.hosts.llamafactory.activation import extend_parser

    extend_parser(parser)


after_import("llamafactory.hparams.parser", _extend)
after_import("llamafactory.v1.config.arg_parser", _extend)
