"""One quiet process, forked from the rank, that forks the workers.

Forking the rank itself in the middle of a step would copy locks that its other threads hold. Spawning takes
ten seconds and half a gigabyte, and loses the settings that the hosts keep in module globals.
"""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from vlm_data_plugin.workers.ipc import Channel
from vlm_data_plugin.workers.worker import Work, serve

KILLED = "was killed (SIGKILL), as happens when memory runs out"

_START, _END = range(2)
_UNKNOWN_STATUS = 2**16
_REPLY_SECONDS = 30
_PR_SET_PDEATHSIG = 1


class ForkServerLost(Exception):
    """It was killed or froze, and its workers end with it."""


class ForkServer:
    def __init__(self, work: Work) -> None:
        self._channel, far = Channel.pair()
        self._pid = _fork(partial(_tend, far, work, os.getpid()))
        far.close()
        self._channel.socket.settimeout(_REPLY_SECONDS)

    def start_worker(self) -> tuple[int, Channel]:
        near, far = Channel.pair()
        try:
            return self._ask(_START, descriptor=far.fileno()), near
        except ForkServerLost:
            near.close()
            raise
        finally:
            far.close()

    def end_worker(self, pid: int) -> str:
        """Kills it if it still runs, and says how it ended."""
        status = self._ask(_END, pid)
        if status == -signal.SIGKILL:
            return KILLED
        if status < 0:
            return f"died of signal {-status} ({signal.strsignal(-status)})"
        return "stopped answering" if status == _UNKNOWN_STATUS else f"exited with status {status}"

    def close(self) -> None:
        self._channel.close()
        _kill_and_reap(self._pid)

    def _ask(self, request: int, pid: int = 0, descriptor: int | None = None) -> int:
        try:
            self._channel.send(request, pid, descriptor=descriptor)
            return self._channel.receive().numbers[0]
        except (EOFError, OSError) as error:
            self._channel.close()  # a late answer would be taken for the next
            raise ForkServerLost from error


def _tend(channel: Channel, work: Work, rank: int) -> None:
    gc.freeze()  # a collection would touch, and so copy, every object of the rank
    channel.close_all_others()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # the trainer's handlers, such as one that saves a checkpoint
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    # The parent-death signal follows the forking thread, which may end before the rank does. So poll.
    channel.socket.settimeout(0.5)
    while os.getppid() == rank:
        try:
            request, (pid, _, _), descriptor = channel.receive()
        except TimeoutError:
            continue
        if descriptor is None:
            channel.send(request, _kill_and_reap(pid))
        else:
            line = Channel(socket.socket(fileno=descriptor))
            channel.send(request, _fork(partial(_work, line, work, os.getpid())))
            line.close()


def _work(channel: Channel, work: Work, nursery: int) -> None:
    channel.close_all_others()
    channel.socket.setblocking(True)
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if the kernel must kill, a worker can be replaced
    if os.getppid() == nursery:
        serve(channel, work)


def _fork(main: Callable[[], None]) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, none of whose state the child uses
        pid = os.fork()
    return pid or _run_child(main)


def _run_child(main: Callable[[], None]) -> NoReturn:
    try:
        main()
    except (EOFError, ConnectionError):
        pass  # the other side has finished
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)  # never the rank's own exit handlers


def _kill_and_reap(pid: int) -> int:
    """Only a parent reaps, so the id cannot have passed to another process."""
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + 2  # one that is stuck on a dead mount cannot even be killed
        while time.monotonic() < deadline:
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.002)
    return _UNKNOWN_STATUS
