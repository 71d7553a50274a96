"""The rank's handle on the fork server: one quiet process, forked from the rank, that forks the workers.

Forking the rank itself in the middle of a step would copy locks that its other threads hold. Spawning takes
ten seconds and half a gigabyte, and loses the settings that the hosts keep in module globals.
"""

import os
import signal
from functools import partial

from vlm_data_plugin.log import logger
from vlm_data_plugin.workers.fork_server_loop import run_fork_server
from vlm_data_plugin.workers.forking import UNKNOWN_STATUS, fork, kill_and_reap
from vlm_data_plugin.workers.ipc import Channel, MessageT
from vlm_data_plugin.workers.messages import EndWorker, StartWorker, ToForkServer, WorkerEnded, WorkerStarted
from vlm_data_plugin.workers.task import Work

KILLED = "was killed (SIGKILL), as happens when memory runs out"

_REPLY_SECONDS = 30


class ForkServerLost(Exception):
    """The fork server was killed or froze, and its workers end with it."""


class ForkServer:
    """Starts and ends workers that run `work`, and that see the rank's memory as it was when this was made.

    A request waits for its reply, and only one thread may make one at a time. Once one has raised ForkServerLost,
    so do all that follow.
    """

    def __init__(self, work: Work) -> None:
        self._channel, server_end = Channel.pair()
        self._pid = fork(partial(run_fork_server, server_end, work, os.getpid()))
        server_end.close()
        self._channel.socket.settimeout(_REPLY_SECONDS)
        logger.debug("Started fork server %d.", self._pid)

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
        self._channel.close()
        kill_and_reap(self._pid)
        logger.debug("Ended fork server %d.", self._pid)

    def _request(self, request: ToForkServer, reply_type: type[MessageT]) -> MessageT:
        try:
            self._channel.send(request)
            return self._channel.expect(reply_type)
        except (EOFError, OSError) as error:
            logger.debug("Fork server %d did not answer %s: %r.", self._pid, request, error)
            self._channel.close()  # a late reply would be taken for the next
            raise ForkServerLost from error
