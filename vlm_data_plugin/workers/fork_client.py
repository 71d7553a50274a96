"""One pool's requests to the fork server. It runs in the rank.

Each pool has a channel of its own, so pools that share a server need no common lock. One would deadlock when a
finalizer closed a pool in the middle of another's request.
"""

import signal
from collections.abc import Callable

from vlm_data_plugin.log import logger
from vlm_data_plugin.workers.forking import UNKNOWN_STATUS
from vlm_data_plugin.workers.ipc import Channel, MessageT
from vlm_data_plugin.workers.messages import EndWorker, StartWorker, WorkerEnded, WorkerStarted

KILLED = "was killed (SIGKILL), as happens when memory runs out"

_REPLY_SECONDS = 30


class ForkServerLost(Exception):
    """The fork server was killed or froze, and its workers end with it."""


class ForkClient:
    """Has the fork server start and end workers, all of which run the same work.

    A request waits for its reply, and only one thread may make one at a time. One that gets none calls `on_lost`
    and raises ForkServerLost, as do all that follow.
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
