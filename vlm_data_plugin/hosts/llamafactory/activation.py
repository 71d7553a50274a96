"""Turns the plugin on for a config that has `dataset_loader`. Every run loads this, so it imports nothing heavy."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from vlm_data_plugin.hosts.flags import names_in
from vlm_data_plugin.hosts.llamafactory.patches import SWITCH, Patches


def extend_parser(parser: ModuleType) -> None:
    """A version whose parser has changed is left alone. It then rejects the switch as an unknown key."""
    if hasattr(parser, "get_train_args") and hasattr(parser, "read_args"):
        Patches.TRAIN_ARGS.wrap(partial(_get_train_args, parser.read_args), on=parser)
    elif hasattr(parser, "get_args"):
        Patches.V1_ARGS.wrap(_get_v1_args, on=parser)


def _get_v1_args(stock: Callable[[Any], Any], args: Any = None) -> Any:
    """Stock would call the switch unknown, or under ALLOW_EXTRA_KEYS ignore it."""
    arguments: Any = sys.argv[1:] if args is None else args
    if args is None and arguments and arguments[0].endswith((".yaml", ".yml", ".json")):
        from omegaconf import OmegaConf

        arguments = dict.fromkeys(map(str, [*OmegaConf.load(arguments[0]), *OmegaConf.from_cli(arguments[1:])]))
    if SWITCH in names_in(arguments):
        from vlm_data_plugin.hosts.refusals import report_refusals_plainly
        from vlm_data_plugin.hosts.settings import refuse

        report_refusals_plainly()
        refuse("USE_V1", "that trainer has a data engine of its own", f"remove {SWITCH}")
    return stock(args)


def _get_train_args(read_args: Callable[[Any], Any], stock: Callable[[Any], Any], args: Any = None) -> Any:
    """The host's parsed arguments. The rest of the adapter is imported only for a config that has the switch."""
    arguments = read_args(args)
    if SWITCH not in names_in(arguments):
        return stock(args)

    from vlm_data_plugin.hosts.llamafactory.workflow import set_up

    return set_up(arguments, stock)
