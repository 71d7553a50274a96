"""Reads the command line and runs a subcommand."""

import argparse
from collections.abc import Sequence

from vlm_data_plugin import __version__
from vlm_data_plugin.cli import register_path

_COMMANDS = {"register-path": register_path}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vlm-stream", description="Lazy data loading for vision-language training.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        commands.add_parser(name, help=module.__doc__, description=module.__doc__).set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    status: int = arguments.run(arguments)
    return status
