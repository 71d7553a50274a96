"""Reads a host's arguments before the host has parsed them. Every run of LLaMA-Factory imports this module."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

Arguments = dict[str, Any] | list[str]  # the settings of a yaml file, or the words of a command line
_Form = TypeVar("_Form", bound=Arguments)


class Flag(NamedTuple):
    """A flag with the words that follow it, as in `--name=value`, `--name value more`, or `--name` alone."""

    name: str  # without `--`, and with underscores in place of hyphens; empty for the words before the first flag
    values: list[str]
    words: list[str]  # the flag and its values, exactly as they were typed


def scan_flags(words: Iterable[str]) -> list[Flag]:
    """Splits a command line into flags. The first `Flag` has no name, and holds any words before the first flag."""
    flags = [Flag("", [], [])]
    for word in words:
        name, equals, value = word.partition("=")
        if word.startswith("--"):
            flags.append(Flag(name[2:].replace("-", "_"), [value] if equals else [], []))
        else:
            flags[-1].values.append(word)
        flags[-1].words.append(word)
    return flags


def names_in(arguments: Arguments) -> set[str]:
    """Returns the names of the settings that are given."""
    return set(arguments) if isinstance(arguments, dict) else {flag.name for flag in scan_flags(arguments)}


def take(arguments: _Form, wanted: Callable[[str], bool]) -> tuple[dict[str, Any], _Form]:
    """Splits the arguments into the settings whose name `wanted` accepts, and the rest.

    Returns:
        The wanted settings by name, and the other arguments in their original form (a dictionary or a list). The value
            of a wanted flag is its first value, or True if the flag has no value.
    """
    rest: Arguments
    if isinstance(arguments, dict):
        taken = {key: value for key, value in arguments.items() if wanted(key)}
        rest = {key: value for key, value in arguments.items() if key not in taken}
    else:
        flags = scan_flags(arguments)
        taken = {flag.name: next(iter(flag.values), True) for flag in flags if flag.name and wanted(flag.name)}
        rest = [word for flag in flags if flag.name not in taken for word in flag.words]
    return taken, cast(_Form, rest)


def is_on(value: object) -> bool:
    """Returns the value of a boolean setting that is not parsed yet, and so may be text."""
    return str(value).lower() in ("true", "yes", "t", "y", "1")
