"""Forking and killing a child. The rank does both to its fork server, and the fork server to its workers."""

import contextlib
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

UNKNOWN_STATUS = 2**16  # no process exits with it

_REAP_SECONDS = 2  # a process that is stuck on a dead mount cannot even be killed


def fork(main: Callable[[], None]) -> int:
    """Runs `main` in a child that exits when it returns. Returns the child's process id."""
    sys.stdout.flush()  # or the child would write the same text again
    sys.stderr.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, none of whose state the child uses
        pid = os.fork()
    if pid == 0:
        _run_and_exit(main)
    return pid


def kill_and_reap(pid: int) -> int:
    """Returns the child's exit status, or minus the signal that ended it, or UNKNOWN_STATUS.

    Only a parent reaps, so the id cannot have passed to another process.
    """
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + _REAP_SECONDS
        while time.monotonic() < deadline:
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.002)
    return UNKNOWN_STATUS


def _run_and_exit(main: Callable[[], None]) -> NoReturn:
    try:
        main()
    except (EOFError, ConnectionError):
        pass  # the other end of its channel has finished
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)  # never the rank's own exit handlers
