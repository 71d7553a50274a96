"""Makes LLaMA-Factory understand `dataset_loader`. It has no plugin system, so a `.pth` file imports this.

That happens in every interpreter of the environment. So this module imports nothing, and does nothing until
LLaMA-Factory's argument parser is loaded.
"""

import sys

TYPE_CHECKING = False  # so that not even `typing` is imported
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_PARSERS = ("llamafactory.hparams.parser", "llamafactory.v1.config.arg_parser")


class _ParserFinder:
    """An import hook. It has the other finders find the parser's module, and extends that once it has run."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _PARSERS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_extend(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules
                    _extend(module)

            spec.loader.exec_module = execute_and_extend  # type: ignore[method-assign]
        return spec


def _extend(parser: "ModuleType") -> None:
    from vlm_data_plugin.hosts.llamafactory.activation import extend_parser

    extend_parser(parser)


sys.meta_path.insert(0, _ParserFinder())
