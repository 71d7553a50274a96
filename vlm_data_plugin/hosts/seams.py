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
    wrap(owner, name, wrapper)
    try:
        yield
    finally:
        setattr(owner, name, original)
