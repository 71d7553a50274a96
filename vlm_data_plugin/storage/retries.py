"""Distinguishes a transient disk or network error from a broken file, and retries the read for a few seconds."""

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
    """Returns whether the error may be temporary, so that the same read could succeed a moment later."""
    return isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None) in _TRANSIENT


def is_read_failure(error: BaseException) -> bool:
    """Returns whether the error is transient, or is a BadRow for an I/O error, such as `with_retries` raises."""
    return is_transient(error) or (isinstance(error, BadRow) and error.reason == Reason.IO_ERROR)


def with_retries(action: Callable[[], T]) -> T:
    """Returns the result of `action()`, and retries after each of `RETRY_DELAYS` if the error is transient.

    Raises BadRow if the last attempt also fails with a transient error. Any other error is raised unchanged.
    """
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
