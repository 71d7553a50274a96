"""Turns what a decoder raises into an error that names the file."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL.Image import DecompressionBombError

from vlm_data_plugin.errors import BadRow, MissingMedia, UnusableRow
from vlm_data_plugin.media.item import describe
from vlm_data_plugin.storage.retries import is_passing

_EXHAUSTED = {errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC}


def is_never_the_rows_fault(error: BaseException) -> bool:
    return isinstance(error, MemoryError | ImportError) or getattr(error, "errno", None) in _EXHAUSTED


@contextmanager
def decoding(source: Any) -> Iterator[None]:
    """Blames `source` for what a decoder raises. Decoders raise nearly every type on damaged input."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and isinstance(source, str) and is_passing(error):
            error.filename = describe(source)
        if isinstance(error, UnusableRow) or is_passing(error) or is_never_the_rows_fault(error):
            raise
        name = describe(source)
        if isinstance(error, FileNotFoundError):
            raise MissingMedia("missing media", f"{name} does not exist.", name) from error
        if isinstance(error, DecompressionBombError):
            raise BadRow("too large", f"{name}: {error}", name) from error
        if "truncated" in str(error).lower() and isinstance(source, str | bytes):
            size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
            raise BadRow("truncated media", f"{name} is cut off after {size:,} bytes.", name) from error
        raise BadRow("undecodable media", f"{name} cannot be decoded ({error}).", name) from error
