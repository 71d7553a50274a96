"""Takes settings out of a host's arguments before the host parses them."""

from collections.abc import Callable
from typing import Any


def take(arguments: Any, wanted: Callable[[str], bool]) -> tuple[dict[str, Any], Any]:
    """The wanted settings, and the other arguments in their own form: a yaml's keys or command-line flags."""
    if isinstance(arguments, dict):
        taken = {key: value for key, value in arguments.items() if wanted(key)}
        return taken, {key: value for key, value in arguments.items() if key not in taken}
    taken, rest, awaiting = {}, [], None
    for word in arguments:
        flag, equals, value = word.partition("=")
        key = flag.removeprefix("--").replace("-", "_")
        if word.startswith("--") and wanted(key):
            taken[key], awaiting = (value, None) if equals else (True, key)
        elif awaiting and not word.startswith("--"):
            taken[awaiting], awaiting = word, None
        else:
            rest.append(word)
            awaiting = None
    return taken, rest


def is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "t", "y", "1")
