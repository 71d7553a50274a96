"""Tells a faltering disk or network from a broken file, and waits it out."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from vlm_data_plugin.errors import BadRow, Reason

T = TypeVar("T")

RETRY_DELAYS = (0.2, 1.0, 4.0)
_TRANSIENT = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN}


def is_transient(error: BaseException) -> bool:
    """Whether the same read may well work in a moment."""
    return isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None) in _TRANSIENT


def with_retries(action: Callable[[], T]) -> T:
    delays = list(RETRY_DELAYS)
    while True:
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
            if not delays:
                path = getattr(error, "filename", None)
                raise BadRow(
                    Reason.IO_ERROR, f"reading failed {len(RETRY_DELAYS) + 1} times ({error}).", path
                ) from error
        time.sleep(delays.pop(0))
