"""Small tools for stepping into a host's code. Start-up hooks import this, so it imports nothing heavy."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vlm_data_plugin.errors import StreamError


def require(host: str, owner: Any, *names: str) -> None:
    """Refuses a host whose code has moved, rather than train on something else than was asked for."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        place = getattr(owner, "__name__", type(owner).__name__)
        raise StreamError(
            f"This version of {host} is not supported: {place} has no {', '.join(missing)}. "
            "Install a version that docs/hosts.md lists, or upgrade vlm-data-plugin."
        )


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on `wrapper` is called in its place, with the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call)


@contextmanager
def replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, name)
    with assigned(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs)):
        yield


@contextmanager
def assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Afterwards an inherited attribute is inherited again, so that copies of `owner` stay sound."""
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)
