"""The fork server: a mostly idle process that is forked from the rank, and that forks the workers.

Forking workers from the rank in the middle of a step would copy locks that the rank's other threads hold. Spawning a
worker takes ten seconds and half a gigabyte, and loses the settings that the hosts keep in module globals.

The classes run in the rank. `run_fork_server` and its helpers run in the fork server. Both processes use `fork` and
`kill_and_reap`.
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
UNKNOWN_STATUS = 2**16  # not a possible exit status

_REAP_SECONDS = 2  # the wait is limited, because a process that is stuck on a dead mount cannot be killed


class ForkServerLost(Exception):
    """The fork server was killed or stopped answering. Its workers end too."""


class ForkClient:
    """One pool's connection to the fork server, which starts and ends workers that all run the same work.

    Each request waits for its reply, and only one thread may make a request at a time. A request that gets no reply
    calls `on_lost` and raises ForkServerLost, and so does every later request.

    Each pool has its own client, so pools that share a server need no common lock. A common lock would deadlock if a
    finalizer closed one pool in the middle of another pool's request.
    """

    def __init__(self, channel: Channel, on_lost: Callable[[], None]) -> None:
        self._channel = channel
        self._channel.socket.settimeout(_REPLY_SECONDS)
        self._on_lost = on_lost

    def start_worker(self) -> tuple[int, Channel]:
        """Starts a worker. Returns the worker's process id, and the rank's end of a channel to the worker."""
        rank_end, worker_end = Channel.pair()
        try:
            return self._request(StartWorker(worker_end.fileno()), WorkerStarted).pid, rank_end
        except ForkServerLost:
            rank_end.close()
            raise
        finally:
            worker_end.close()

    def end_worker(self, pid: int) -> str:
        """Kills the worker if it still runs. Returns how the worker ended, in words that can follow "The worker"."""
        status = self._request(EndWorker(pid), WorkerEnded).status
        if status == -signal.SIGKILL:
            return KILLED
        if status < 0:
            return f"died of signal {-status} ({signal.strsignal(-status)})"
        if status == UNKNOWN_STATUS:
            return "stopped answering"
        return f"exited with status {status}"

    def close(self) -> None:
        """Closes this connection. The fork server keeps running."""
        self._channel.close()

    def _request(self, request: StartWorker | EndWorker, reply_type: type[MessageT]) -> MessageT:
        try:
            self._channel.send(request)
            return self._channel.expect(reply_type)
        except (EOFError, OSError) as error:
            logger.debug("The fork server did not answer %s: %r.", request, error)
            self._channel.close()  # a late reply would be mistaken for the reply to the next request
            self._on_lost()
            raise ForkServerLost from error


class SharedForkServer:
    """A fork server for any number of pools, at the same time or one after another. Each pool runs one of `works`.

    The constructor forks the server, and all workers see the rank's memory as it was at that moment. The server keeps
    the old copy of every page that the rank changes afterwards, so create this object before the optimizer's state
    exists.

    The server is forked again only if it is lost, by the first consumer that needs it. The server lives until it is
    closed or the rank exits. Closing the server ends all its workers, and a pool that is still open continues with a
    server of its own.
    """

    def __init__(self, works: Sequence[Work]) -> None:
        self._rank_pid = os.getpid()
        self._works = list(works)
        self._lock = threading.RLock()  # reentrant, because a finalizer may call `close` during `connect`
        self._closed = False
        self._process = _ServerProcess(self._works)
        atexit.register(self.close)

    def serves(self, work: Work) -> bool:
        """Returns whether `connect` may be called with `work`."""
        return os.getpid() == self._rank_pid and not self._closed and work in self._works

    def connect(self, work: Work) -> ForkClient:
        """Returns a new client whose workers run `work`.

        Call this method only from a consumer's thread, because it forks the rank if the server has ended.
        """
        work_index = self._works.index(work)
        with self._lock:
            client = self._process.connect(work_index)
            if self._process.has_ended and not self._closed:
                logger.warning("The parent of the loader workers has ended. Starting another parent process.")
                client.close()
                self._process = _ServerProcess(self._works)
                client = self._process.connect(work_index)
            return client

    def close(self) -> None:
        """Ends the fork server and all its workers.

        A finalizer may call this method. In a forked child, which does not own the server, the call does nothing.
        """
        if os.getpid() != self._rank_pid:
            return
        atexit.unregister(self.close)
        with self._lock:
            self._closed = True
            self._process.end()


class _ServerProcess:
    """One fork server process. Any thread may call `end`, any number of times."""

    def __init__(self, works: Sequence[Work]) -> None:
        self._channel, server_end = Channel.pair()
        self._pid = fork(partial(run_fork_server, server_end, works, os.getpid()))
        server_end.close()
        self._lock = threading.RLock()
        self.has_ended = False
        logger.debug("Started fork server %d.", self._pid)

    def connect(self, work_index: int) -> ForkClient:
        """Returns a client for the work with this index.

        If the server is gone, this method sets `has_ended`, and the client's first request fails.
        """
        rank_end, server_end = Channel.pair()
        with self._lock:
            try:
                self._channel.send(AddClient(work_index, server_end.fileno()))
            except OSError:
                self.end()
        server_end.close()
        return ForkClient(rank_end, on_lost=self.end)

    def end(self) -> None:
        with self._lock:
            if self.has_ended:  # the process id may belong to another process by now
                return
            self.has_ended = True
            self._channel.close()
            kill_and_reap(self._pid)
        logger.debug("Ended fork server %d.", self._pid)


def run_fork_server(channel: Channel, works: Sequence[Work], rank_pid: int) -> None:
    """Answers the rank's requests until the rank ends or closes the channel.

    Workers inherit all the process settings that this function makes.
    """
    gc.freeze()  # a garbage collection would write to every object of the rank, and so copy its page
    channel.close_all_others()
    _drop_signal_handlers()
    _use_one_thread()
    clients: dict[Channel, Work] = {}
    # Poll for the rank's exit. The parent-death signal is sent when the forking thread ends, and that thread may end
    # before the rank does.
    while os.getppid() == rank_pid:
        readable = wait([each.socket for each in (channel, *clients)], _POLL_SECONDS)
        for client in [client for client in clients if client.socket in readable]:
            try:
                _answer(client, clients[client])
            except (EOFError, ConnectionError):  # the client's pool has closed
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
    """Ignores every signal that has a Python handler in the rank.

    The trainer's handlers, such as a handler that saves a checkpoint, must run only in the rank. A job scheduler sends
    SIGTERM to every process of a job, and a rank that handles SIGTERM needs its workers for one more step.
    """
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _use_one_thread() -> None:
    """Limits torch and the tokenizers to one thread.

    The rank's thread pools do not survive a fork, and the workers already run in parallel.
    """
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch = sys.modules.get("torch")
    if torch:
        torch.set_num_threads(1)


def fork(main: Callable[[], None]) -> int:
    """Runs `main` in a child process, which exits when `main` returns. Returns the child's process id."""
    sys.stdout.flush()  # otherwise the child would write the buffered text a second time
    sys.stderr.flush()
    with warnings.catch_warnings():
        # Python warns about forking a process that has threads, but the child uses no state of those threads.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        _run_and_exit(main)
    return pid


def kill_and_reap(pid: int) -> int:
    """Kills a child process and waits briefly for it to exit.

    Only the parent can reap a child, so `pid` cannot have been reused by another process.

    Returns:
        The child's exit status, the negated number of the signal that ended the child, or UNKNOWN_STATUS if the child
            could not be reaped.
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
        pass  # the process at the other end of the channel has finished
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)  # skips the exit handlers that were inherited from the rank
