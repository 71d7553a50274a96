"""Turns the plugin on for a config that has `dataset_loader`.

Every run of LLaMA-Factory imports this module, so the module imports nothing heavy.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from vlm_data_plugin.hosts.flags import names_in
from vlm_data_plugin.hosts.llamafactory.patches import SWITCH, Patches


def extend_parser(parser: ModuleType) -> None:
    """Patches one of LLaMA-Factory's argument parser modules, so that it recognizes `dataset_loader`.

    A parser that lacks the expected functions is left unpatched. It then rejects `dataset_loader` as an unknown key.
    """
    if hasattr(parser, "get_train_args") and hasattr(parser, "read_args"):
        Patches.TRAIN_ARGS.wrap(partial(_get_train_args, parser.read_args), on=parser)
    elif hasattr(parser, "get_args"):
        Patches.V1_ARGS.wrap(_get_v1_args, on=parser)


def _get_v1_args(stock: Callable[[Any], Any], args: Any = None) -> Any:
    """Wraps the argument parser of the v1 trainer, and refuses a config that has `dataset_loader`.

    Stock would report that key as unknown, or ignore it if ALLOW_EXTRA_KEYS is set.
    """
    arguments: Any = sys.argv[1:] if args is None else args
    if args is None and arguments and arguments[0].endswith((".yaml", ".yml", ".json")):
        from omegaconf import OmegaConf

        arguments = dict.fromkeys(map(str, [*OmegaConf.load(arguments[0]), *OmegaConf.from_cli(arguments[1:])]))
    if SWITCH in names_in(arguments):
        from vlm_data_plugin.hosts.refusals import report_refusals_plainly
        from vlm_data_plugin.hosts.settings import refuse

        report_refusals_plainly()
        refuse("USE_V1", "LLaMA-Factory's v1 trainer has its own data loader", f"remove {SWITCH}")
    return stock(args)


def _get_train_args(read_args: Callable[[Any], Any], stock: Callable[[Any], Any], args: Any = None) -> Any:
    """Returns the host's parsed arguments. Imports the rest of the adapter only if the config has `dataset_loader`."""
    arguments = read_args(args)
    if SWITCH not in names_in(arguments):
        return stock(args)

    from vlm_data_plugin.hosts.llamafactory.workflow import set_up

    return set_up(arguments, stock)
