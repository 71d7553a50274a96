"""Tells a faltering disk or network from a broken file, and tries again for a few seconds."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.log import logger

T = TypeVar("T")

RETRY_DELAYS = (0.2, 1.0, 4.0)  # in seconds
_TRANSIENT = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN}


def is_transient(error: BaseException) -> bool:
    """Whether the same read may well work in a moment."""
    return isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None) in _TRANSIENT


def is_read_failure(error: BaseException) -> bool:
    """Whether it is transient, or what `with_retries` makes of a transient error that lasts."""
    return is_transient(error) or (isinstance(error, BadRow) and error.reason == Reason.IO_ERROR)


def with_retries(action: Callable[[], T]) -> T:
    """Calls `action` again after a transient error. One that outlasts the delays becomes a BadRow."""
    delays = list(RETRY_DELAYS)
    while True:
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
            if not delays:
                detail = f"reading failed {len(RETRY_DELAYS) + 1} times ({error})."
                raise BadRow(Reason.IO_ERROR, detail, getattr(error, "filename", None)) from error
            # The error's own text is left out, since it may quote a signed URL.
            code = getattr(error, "errno", None)
            logger.debug("Retrying a read in %s s, after %s (errno %s).", delays[0], type(error).__name__, code)
        time.sleep(delays.pop(0))
