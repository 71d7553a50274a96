"""Waits for storage that is temporarily unavailable.

The wait happens in the rank and not in a worker, so an outage does not count against any row's timeout.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from vlm_data_plugin.errors import Outage, StreamError
from vlm_data_plugin.loader.ranks import process_group_timeout
from vlm_data_plugin.log import logger
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.storage.remote import redact
from vlm_data_plugin.workers.pool import StillRunning

T = TypeVar("T")

WITNESS_FILE = "witnesses.json"

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0  # in seconds
_SHARE_OF_GROUP_TIMEOUT = 0.8  # leaves time for telling the other ranks
_GROUP_SETTING = "the process group's timeout (ddp_timeout)"


def waiting_out_outages(action: Callable[[], T], outage_timeout: float, since: float | None = None) -> T:
    """Returns the result of `action`, and calls `action` again for as long as it raises Outage or StillRunning.

    Args:
        action: Reads from storage, or waits briefly for a worker that does.
        outage_timeout: The most seconds to wait from the first Outage.
        since: The `time.monotonic()` from which the other ranks may be waiting for this rank. The default is now.

    Raises:
        StreamError: After `outage_timeout`, or in any case after 80% of the process group's timeout.
    """
    since, group_limit = since or time.monotonic(), _SHARE_OF_GROUP_TIMEOUT * process_group_timeout()
    outage, failures, began = None, 0, 0.0
    while True:
        try:
            result = action()
            break
        except StillRunning:
            has_failed = False
        except Outage as error:
            has_failed, outage, failures, began = True, error, failures + 1, began or time.monotonic()
        time_left = since + group_limit - time.monotonic()
        if time_left <= 0:
            raise _giving_up(outage, group_limit, _GROUP_SETTING)
        if outage and has_failed and failures > 1:  # a prefetched task may have failed long ago, so it gets a retry
            if time.monotonic() - began >= outage_timeout:
                raise _giving_up(outage, outage_timeout, "outage_timeout")
            if failures == 2:
                limit = min(outage_timeout, group_limit)
                logger.warning(f"{outage.cause}. Waiting for the storage to come back, for up to {limit:g} seconds.")
            time.sleep(min(_FIRST_PAUSE * (failures - 1), _LONGEST_PAUSE, time_left))
    if failures > 1:
        logger.warning(f"The storage is back after {time.monotonic() - began:.0f} seconds. No row was lost.")
    return result


def witnesses_to_json(components: Iterable[MixtureComponent]) -> str:
    """Returns the text of `WITNESS_FILE`. A URL that has a password or a signature is left out."""
    known = {each.name: each.witnesses.entries() for each in components if each.witnesses}
    safe = {name: [entry for entry in entries if redact(entry[1]) == entry[1]] for name, entries in known.items()}
    return json.dumps({"format": 1, "datasets": safe})


def restore_witnesses(folder: Path, components: Iterable[MixtureComponent]) -> None:
    """Gives a resumed run the witnesses of its earlier part, so that it waits for storage that is still unavailable."""
    with contextlib.suppress(OSError, ValueError, KeyError):  # the file is only a hint
        stored = json.loads((folder / WITNESS_FILE).read_bytes())["datasets"]
        for component in components:
            if component.witnesses:
                for name, file in stored.get(component.name, ()):
                    component.witnesses.add(name, file)


def _giving_up(outage: Outage | None, seconds: float, setting: str) -> StreamError:
    what = str(outage) if outage else "The rows of this step are still loading, and the other ranks would time out."
    return StreamError(f"{what} The run has waited for {seconds:g} seconds. To wait longer, raise {setting}.")
