"""Parses the command line and runs a subcommand."""

import argparse
import sys
from collections.abc import Sequence

from vlm_data_plugin import __version__
from vlm_data_plugin.cli import check, compare, doctor, preview, register_path, report
from vlm_data_plugin.cli.config_arguments import settle_host
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import printable

_COMMANDS = {
    "check": check,
    "compare": compare,
    "preview": preview,
    "report": report,
    "doctor": doctor,
    "register-path": register_path,
}
_WRONG_CALL = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the subcommand that `argv` names, and returns the exit code. None stands for the process's arguments.

    A StreamError is printed without a traceback, and results in the exit code 2.
    """
    name, arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        if "config" in arguments:
            settle_host(arguments)
        status: int = _COMMANDS[name].run(arguments)
    except StreamError as error:
        print(printable(f"vlm-stream {name}: {error}"), file=sys.stderr)
        return _WRONG_CALL
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    """Returns the subcommand's name and its arguments. Words after `--` are for ms-swift, and go into `flags`."""
    end = words.index("--") if "--" in words else len(words)
    own, flags = words[:end], words[end + 1 :]

    parser = argparse.ArgumentParser(prog="vlm-stream", description="Lazy data loading for vision-language training.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))

    # Parse in two stages, because argparse cannot intermix options and key=value in a parser that has subcommands.
    name = own[0] if own and own[0] in _COMMANDS else parser.parse_args(own[:1]).command
    command = commands.choices[name]
    arguments, unknown = command.parse_known_intermixed_args(own[1:], argparse.Namespace(flags=flags))
    if unknown:
        command.error(f"unrecognized arguments: {' '.join(unknown)}. {command.epilog or ''}")
    return name, arguments
