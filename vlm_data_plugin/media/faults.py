"""Tells a broken file from a faltering disk."""

import errno
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from vlm_data_plugin.errors import BadRow, MissingMedia, UnusableRow
from vlm_data_plugin.media.item import describe

T = TypeVar("T")

RETRY_DELAYS = (0.2, 1.0, 4.0)
UNREADABLE = "I/O error"
_PASSING = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN}
_EXHAUSTED = {errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC}


def is_passing(error: BaseException) -> bool:
    """Whether the same read may well work in a moment."""
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if isinstance(error, OSError) and type(error).__name__.endswith(("ConnectionError", "Timeout")):
        return True  # those of `requests`, which carry no errno
    return getattr(error, "errno", None) in _PASSING


def is_never_the_rows_fault(error: BaseException) -> bool:
    return isinstance(error, MemoryError | ImportError) or getattr(error, "errno", None) in _EXHAUSTED


def with_retries(action: Callable[[], T]) -> T:
    delays = list(RETRY_DELAYS)
    while True:
        try:
            return action()
        except Exception as error:
            if not is_passing(error):
                raise
            if not delays:
                path = getattr(error, "filename", None)
                raise BadRow(UNREADABLE, f"reading failed {len(RETRY_DELAYS) + 1} times ({error}).", path) from error
        time.sleep(delays.pop(0))


def find_file(candidates: Sequence[str]) -> str:
    """The first of the paths that exists."""
    for path in candidates:
        try:
            os.stat(path)
            return path
        except (OSError, ValueError) as error:
            if is_passing(error):
                raise
    tried = " and ".join(dict.fromkeys(describe(os.path.abspath(path)) for path in candidates))
    raise MissingMedia("missing media", f"no such file. Tried {tried}.", describe(candidates[-1]))


@contextmanager
def decoding(source: Any) -> Iterator[None]:
    """Blames `source` for what a decoder raises. Decoders raise nearly every type on damaged input."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and isinstance(source, str) and is_passing(error):
            error.filename = source
        if isinstance(error, UnusableRow) or is_passing(error) or is_never_the_rows_fault(error):
            raise
        name = describe(source)
        if isinstance(error, FileNotFoundError):
            raise MissingMedia("missing media", f"{name} does not exist.", name) from error
        if "truncated" in str(error).lower() and isinstance(source, str | bytes):
            size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
            raise BadRow("truncated media", f"{name} is cut off after {size:,} bytes.", name) from error
        raise BadRow("undecodable media", f"{name} cannot be decoded ({error}).", name) from error
