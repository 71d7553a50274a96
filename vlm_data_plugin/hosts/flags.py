"""Takes settings out of a host's arguments before it has parsed them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

Arguments = dict[str, Any] | list[str]  # a yaml's keys, or command-line flags
_Form = TypeVar("_Form", bound=Arguments)


def take(arguments: _Form, wanted: Callable[[str], bool]) -> tuple[dict[str, Any], _Form]:
    """The wanted settings by name, and the other arguments in the form that they came in."""
    rest: Arguments
    if isinstance(arguments, dict):
        taken = {key: value for key, value in arguments.items() if wanted(key)}
        rest = {key: value for key, value in arguments.items() if key not in taken}
    else:
        taken, rest = _take_flags(arguments, wanted)
    return taken, cast(_Form, rest)


def is_on(value: object) -> bool:
    """For a boolean setting that is not parsed yet, and so may be text."""
    return str(value).lower() in ("true", "yes", "t", "y", "1")


def _take_flags(words: list[str], wanted: Callable[[str], bool]) -> tuple[dict[str, Any], list[str]]:
    """A flag is `--name=value`, `--name value`, or `--name` alone for True."""
    taken: dict[str, Any] = {}
    rest = []
    awaiting_value = None
    for word in words:
        is_flag = word.startswith("--")
        flag, equals, value = word.partition("=")
        key = flag.removeprefix("--").replace("-", "_")
        if is_flag and wanted(key):
            taken[key] = value if equals else True
            awaiting_value = None if equals else key
        elif awaiting_value and not is_flag:
            taken[awaiting_value] = word
            awaiting_value = None
        else:
            rest.append(word)
            awaiting_value = None
    return taken, rest
