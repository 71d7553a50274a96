"""Imports and calls the user's functions that the options `transform`, `convert` and `filter` name."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from vlm_data_plugin.config import suggest
from vlm_data_plugin.errors import Outage, StreamError, UnusableRow
from vlm_data_plugin.types import Location

Function = Callable[..., Any]

_ARGUMENTS = {"transform": "(sample, rng)", "convert": "a record", "filter": "a record"}
_REMEDIES = {
    "transform": "Fix the transform, or make it raise BadRow to skip such a row.",
    "convert": "Fix the function, or make it raise BadRow to skip such a row. To drop rows on purpose, set filter.",
    "filter": "Fix the filter, or make it return False to drop such a record.",
}


def function_of(option: str, value: str | Function | None) -> Function | None:
    """Returns the function that is the value of an option, or that this value names. A name is imported only once."""
    return _imported_once(option, value) if isinstance(value, str) else value


def call(option: str, locate: Callable[[], Location], function: Function, *arguments: object) -> Any:
    """Calls the function of an option for the record that `locate` finds.

    Raises:
        StreamError: With the user's traceback, if the function fails with an error that is not meant for the loader.
    """
    try:
        return function(*arguments)
    except (UnusableRow, Outage, MemoryError):
        raise
    except Exception as error:
        own_frames = error.__traceback__.tb_next if error.__traceback__ else None
        trace = "".join(traceback.format_exception(type(error), error, own_frames))
        what = "function of convert" if option == "convert" else option
        raise StreamError(f"{locate()}: the {what} failed.\n{trace}{_REMEDIES[option]}") from None


def import_function(option: str, name: str) -> Function:
    """Imports and returns the function that is named as `module:function` or `file.py:function`.

    Raises:
        StreamError: If the import fails, or if the name is missing or is not a function.
    """
    module_name, _, attribute = name.rpartition(":")
    try:
        if module_name.endswith(".py"):
            module_name = _import_file(Path(module_name).expanduser())
        else:
            _search_last(os.getcwd())  # the hosts' commands do not put the working directory on sys.path
        module = importlib.import_module(module_name)
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise StreamError(f"The {option} {name} cannot be imported. {type(error).__name__}: {error}") from error
    try:
        function: Function = attrgetter(attribute)(module)
    except AttributeError:
        functions = [found for found, _ in inspect.getmembers(module, inspect.isfunction)]
        hint = suggest(attribute, functions) if functions else "That module has no functions."
        raise StreamError(f"The {option} {name} does not exist. {hint}") from None
    if not callable(function) or isinstance(function, type):
        raise StreamError(f"The {option} {name} is not a function. Name a function that takes {_ARGUMENTS[option]}.")
    return function


_imported_once = cache(import_function)


def _import_file(path: Path) -> str:
    """Imports a Python file under a unique module name, and returns that name."""
    name = f"vlm_stream_functions_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    assert spec
    _search_last(str(path.resolve().parent))  # so that the file can import modules from its own folder
    sys.modules[name] = importlib.util.module_from_spec(spec)
    # Cached bytecode is checked only to the second, and would hide a quick edit that keeps the size of the file.
    exec(compile(path.read_bytes(), path.absolute(), "exec"), vars(sys.modules[name]))
    return name


def _search_last(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
