"""The fork server, which is one quiet process, forked from the rank, that forks the workers.

Forking the rank itself in the middle of a step would copy locks that its other threads hold. Spawning takes
ten seconds and half a gigabyte, and loses the settings that the hosts keep in module globals.

`run_fork_server` and the functions after it run in the fork server, and the classes run in the rank.
"""

import atexit
import contextlib
import gc
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import wait
from typing import NoReturn

from vlm_data_plugin.log import logger
from vlm_data_plugin.workers.ipc import Channel, MessageT
from vlm_data_plugin.workers.messages import AddClient, EndWorker, StartWorker, WorkerEnded, WorkerStarted
from vlm_data_plugin.workers.task import Work
from vlm_data_plugin.workers.worker import run_worker

KILLED = "was killed (SIGKILL), as happens when memory runs out"

_REPLY_SECONDS = 30
_POLL_SECONDS = 0.5
UNKNOWN_STATUS = 2**16  # no process exits with it

_REAP_SECONDS = 2  # a process that is stuck on a dead mount cannot even be killed


class ForkServerLost(Exception):
    """The fork server was killed or froze, and its workers end with it."""


class ForkClient:
    """Has the fork server start and end workers, all of which run the same work.

    A request waits for its reply, and only one thread may make one at a time. One that gets none calls `on_lost`
    and raises ForkServerLost, as do all that follow.

    Each pool has a client of its own, so pools that share a server need no common lock. Such a lock would deadlock
    when a finalizer closed a pool in the middle of another pool's request.
    """

    def __init__(self, channel: Channel, on_lost: Callable[[], None]) -> None:
        self._channel = channel
        self._channel.socket.settimeout(_REPLY_SECONDS)
        self._on_lost = on_lost

    def start_worker(self) -> tuple[int, Channel]:
        """Returns its process id, and the rank's end of a channel to it."""
        rank_end, worker_end = Channel.pair()
        try:
            return self._request(StartWorker(worker_end.fileno()), WorkerStarted).pid, rank_end
        except ForkServerLost:
            rank_end.close()
            raise
        finally:
            worker_end.close()

    def end_worker(self, pid: int) -> str:
        """Kills it if it still runs. Returns how it ended, in words that can follow "The worker"."""
        status = self._request(EndWorker(pid), WorkerEnded).status
        if status == -signal.SIGKILL:
            return KILLED
        if status < 0:
            return f"died of signal {-status} ({signal.strsignal(-status)})"
        if status == UNKNOWN_STATUS:
            return "stopped answering"
        return f"exited with status {status}"

    def close(self) -> None:
        """Leaves the server running."""
        self._channel.close()

    def _request(self, request: StartWorker | EndWorker, reply_type: type[MessageT]) -> MessageT:
        try:
            self._channel.send(request)
            return self._channel.expect(reply_type)
        except (EOFError, OSError) as error:
            logger.debug("The fork server did not answer %s: %r.", request, error)
            self._channel.close()  # a late reply would be taken for the next
            self._on_lost()
            raise ForkServerLost from error


class SharedForkServer:
    """A fork server for any number of pools, at once or in turn, each of which runs one of `works`.

    It is forked when this is made, and its workers see the rank's memory as it was then. It keeps the old copy of
    every page that the rank rewrites afterwards, so make it before the optimizer's state exists.

    It is forked again only if it has been lost, by the first consumer that needs it. It lives until it is closed or
    the rank exits. Closing it ends all its workers, and a pool that is still open goes on with a server of its own.
    """

    def __init__(self, works: Sequence[Work]) -> None:
        self._rank_pid = os.getpid()
        self._works = list(works)
        self._lock = threading.RLock()  # a finalizer may close it in a thread that is connecting
        self._closed = False
        self._process = _ServerProcess(self._works)
        atexit.register(self.close)

    def serves(self, work: Work) -> bool:
        """Whether `connect` may be called with it."""
        return os.getpid() == self._rank_pid and not self._closed and work in self._works

    def connect(self, work: Work) -> ForkClient:
        """For a consumer's thread only, since it may fork the rank."""
        place = self._works.index(work)
        with self._lock:
            client = self._process.connect(place)
            if self._process.has_ended and not self._closed:
                logger.warning("The parent of the loader workers has ended. Starting another.")
                client.close()
                self._process = _ServerProcess(self._works)
                client = self._process.connect(place)
            return client

    def close(self) -> None:
        """A finalizer may call it. In a forked child, which does not own the server, it does nothing."""
        if os.getpid() != self._rank_pid:
            return
        atexit.unregister(self.close)
        with self._lock:
            self._closed = True
            self._process.end()


class _ServerProcess:
    """One life of a fork server. Any thread may end it, any number of times."""

    def __init__(self, works: Sequence[Work]) -> None:
        self._channel, server_end = Channel.pair()
        self._pid = fork(partial(run_fork_server, server_end, works, os.getpid()))
        server_end.close()
        self._lock = threading.RLock()
        self.has_ended = False
        logger.debug("Started fork server %d.", self._pid)

    def connect(self, place: int) -> ForkClient:
        """If the server is gone, it sets `has_ended`, and the client's first request fails."""
        rank_end, server_end = Channel.pair()
        with self._lock:
            try:
                self._channel.send(AddClient(place, server_end.fileno()))
            except OSError:
                self.end()
        server_end.close()
        return ForkClient(rank_end, on_lost=self.end)

    def end(self) -> None:
        with self._lock:
            if self.has_ended:  # and its id may be another's by now
                return
            self.has_ended = True
            self._channel.close()
            kill_and_reap(self._pid)
        logger.debug("Ended fork server %d.", self._pid)


def run_fork_server(channel: Channel, works: Sequence[Work], rank_pid: int) -> None:
    """Runs until the rank ends or closes the channel. Workers inherit all that is set here."""
    gc.freeze()  # a collection would touch, and so copy, every object of the rank
    channel.close_all_others()
    _drop_signal_handlers()
    _use_one_thread()
    clients: dict[Channel, Work] = {}
    # The parent-death signal follows the forking thread, which may end before the rank does. So poll.
    while os.getppid() == rank_pid:
        readable = wait([each.socket for each in (channel, *clients)], _POLL_SECONDS)
        for client in [client for client in clients if client.socket in readable]:
            try:
                _answer(client, clients[client])
            except (EOFError, ConnectionError):  # its pool has closed
                client.close()
                del clients[client]
        if channel.socket in readable:
            request = channel.expect(AddClient)
            clients[Channel.adopt(request.descriptor)] = works[request.place]


def _answer(client: Channel, work: Work) -> None:
    match client.receive():
        case StartWorker(descriptor):
            worker_end = Channel.adopt(descriptor)
            pid = fork(partial(run_worker, worker_end, work, os.getpid()))
            worker_end.close()
            client.send(WorkerStarted(pid))
        case EndWorker(pid):
            client.send(WorkerEnded(kill_and_reap(pid)))


def _drop_signal_handlers() -> None:
    """The trainer's handlers, such as one that saves a checkpoint, must run in the rank alone.

    A scheduler sends SIGTERM to every process of a job. A rank that handles it needs its workers for one more step.
    """
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _use_one_thread() -> None:
    """The rank's thread pools do not survive a fork, and the workers are parallel already."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch = sys.modules.get("torch")
    if torch:
        torch.set_num_threads(1)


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
