"""Prints only the message, without a traceback, when a `StreamError` ends a host's run.

The message names the cause and the next step, and a traceback through the host's code would bury that message. The exit
status is still 1. A script that calls `attach` or `DataLoader` keeps Python's usual behavior.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import TracebackType

import xxhash

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import logger, printable, show_messages


@cache
def report_refusals_plainly() -> None:
    """Replaces the traceback of an uncaught `StreamError` with its message, unless `log_level` is `debug`."""
    show_messages()
    sys.excepthook = partial(_report, sys.excepthook)


def _report(
    usual_hook: Callable[..., object], kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    if not isinstance(error, StreamError) or logger.isEnabledFor(logging.DEBUG):
        usual_hook(kind, error, traceback)
        return
    message, error_file = f"Error: {error}", os.environ.get("TORCHELASTIC_ERROR_FILE")
    if error_file and not _claim_report(message, Path(error_file)):
        return
    logger.error(message, extra={"headline": "error"})


def _claim_report(message: str, error_file: Path) -> bool:
    """Returns whether this rank is the first on its node to stop with `message`.

    The first rank also writes the message to its torchrun error file. torchrun ends the log with its own traceback, and
    then shows the earliest error file as the root cause.
    """
    try:
        # torchrun creates one folder for each attempt on a node, with a subfolder for each rank.
        (error_file.parents[1] / xxhash.xxh3_64_hexdigest(printable(message).encode())).touch(exist_ok=False)
        error_file.write_text(json.dumps({"message": printable(message), "timestamp": int(time.time())}))
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
