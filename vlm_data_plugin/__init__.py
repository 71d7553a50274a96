"""Lazy, sharded and mixed data loading for fine-tuning vision-language models. docs/api.md describes the public API.

Every Python process in the environment imports this module at start-up, so each public name is imported on first use.

The modules that the subpackages share, in reading order:
    types.py      the data types that the subpackages pass to each other
    protocols.py  the interfaces that a host's adapter implements
    errors.py     the exceptions, and the reasons that the ledger records
    config.py     the plugin's options
    log.py        the logger, and helpers that format messages
    hashing.py    the hashes of a record that checkpoints store
    patching.py   replaces functions of other libraries
    __main__.py   runs the `vlm-stream` command
"""

TYPE_CHECKING = False  # importing `typing` for this would slow every start-up
if TYPE_CHECKING:
    from vlm_data_plugin.config import Config as Config
    from vlm_data_plugin.errors import BadRow as BadRow
    from vlm_data_plugin.errors import StreamError as StreamError
    from vlm_data_plugin.hosts.chat.datasets import open_dataset as open_dataset
    from vlm_data_plugin.hosts.chat.datasets import scan as scan
    from vlm_data_plugin.hosts.chat.encoder import ChatEncoder as ChatEncoder
    from vlm_data_plugin.hosts.chat.rows import chat_messages as chat_messages
    from vlm_data_plugin.hosts.trainer.attach import attach as attach
    from vlm_data_plugin.loader.dataloader import DataLoader as DataLoader
    from vlm_data_plugin.protocols import Encoder as Encoder
    from vlm_data_plugin.rows.dataset import LazyDataset as LazyDataset
    from vlm_data_plugin.types import Encoded as Encoded
    from vlm_data_plugin.types import Row as Row

_MODULES = {
    "BadRow": "errors",
    "ChatEncoder": "hosts.chat.encoder",
    "Config": "config",
    "DataLoader": "loader.dataloader",
    "Encoded": "types",
    "Encoder": "protocols",
    "LazyDataset": "rows.dataset",
    "Row": "types",
    "StreamError": "errors",
    "attach": "hosts.trainer.attach",
    "chat_messages": "hosts.chat.rows",
    "open_dataset": "hosts.chat.datasets",
    "scan": "hosts.chat.datasets",
}

__all__ = list(_MODULES)
__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
