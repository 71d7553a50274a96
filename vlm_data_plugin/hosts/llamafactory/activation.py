"""Turns the plugin on for a config that has `dataset_loader`. Every run loads this, so it imports nothing heavy."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from vlm_data_plugin.hosts.llamafactory.patches import SWITCH, Patches


def extend_parser(parser: ModuleType) -> None:
    """A version whose parser has changed is left alone. It then rejects the switch as an unknown key."""
    if hasattr(parser, "get_train_args") and hasattr(parser, "read_args"):
        Patches.TRAIN_ARGS.wrap(partial(_get_train_args, parser.read_args), on=parser)


def _get_train_args(read_args: Callable[[Any], Any], stock: Callable[[Any], Any], args: Any = None) -> Any:
    """The host's parsed arguments. The rest of the adapter is imported only for a config that has the switch."""
    arguments = read_args(args)
    if not _has_switch(arguments):
        return stock(args)

    from vlm_data_plugin.hosts.llamafactory.workflow import set_up

    return set_up(arguments, stock)


def _has_switch(arguments: dict[str, Any] | list[str]) -> bool:
    """Among a yaml's keys, or command-line flags."""
    if isinstance(arguments, dict):
        return SWITCH in arguments
    flags = [word.partition("=")[0] for word in arguments if word.startswith("--")]
    return any(flag.removeprefix("--").replace("-", "_") == SWITCH for flag in flags)
