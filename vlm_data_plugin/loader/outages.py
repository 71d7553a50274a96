"""Waits for storage that is temporarily unavailable.

The wait happens in the rank and not in a worker, so an outage does not count against any row's timeout.
"""

import time
from collections.abc import Callable
from typing import TypeVar

from vlm_data_plugin.errors import Outage, StreamError
from vlm_data_plugin.loader.ranks import process_group_timeout
from vlm_data_plugin.log import logger

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0  # in seconds
_SHARE_OF_GROUP_TIMEOUT = 0.8  # leaves time for the last attempt, and for telling the other ranks


def waiting_out_outages(action: Callable[[], T], outage_timeout: float) -> T:
    """Returns the result of `action`, and retries with growing pauses for as long as `action` raises Outage.

    Raises:
        StreamError: If the outage lasts longer than `outage_timeout` seconds, or than 80% of the process group's
            timeout.
    """
    try:
        return action()
    except Outage:
        pass  # a prefetched task may have failed long ago, so retry once before logging a warning

    limit = min(outage_timeout, _SHARE_OF_GROUP_TIMEOUT * process_group_timeout())
    started, pause, has_warned = time.monotonic(), _FIRST_PAUSE, False
    while True:
        try:
            result = action()
            break
        except Outage as outage:
            time_left = limit - (time.monotonic() - started)
            if time_left <= 0:
                setting = "outage_timeout" if limit == outage_timeout else "the process group's timeout (ddp_timeout)"
                raise StreamError(
                    f"{outage}, and has not come back in {limit:g} seconds. "
                    f"Resume once it is back. To wait longer, raise {setting}."
                ) from None
            if not has_warned:
                logger.warning(f"{outage}. Waiting for the storage to come back, for up to {limit:g} seconds.")
                has_warned = True
        time.sleep(min(pause, time_left))
        pause = min(2 * pause, _LONGEST_PAUSE)
    if has_warned:
        logger.warning(f"The storage is back after {time.monotonic() - started:.0f} seconds. No row was lost.")
    return result
