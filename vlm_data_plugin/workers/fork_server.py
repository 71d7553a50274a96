"""The rank's handle on the fork server: one quiet process, forked from the rank, that forks the workers.

Forking the rank itself in the middle of a step would copy locks that its other threads hold. Spawning takes
ten seconds and half a gigabyte, and loses the settings that the hosts keep in module globals.
"""

import atexit
import os
import threading
from collections.abc import Sequence
from functools import partial

from vlm_data_plugin.log import logger
from vlm_data_plugin.workers.fork_client import ForkClient
from vlm_data_plugin.workers.fork_server_loop import run_fork_server
from vlm_data_plugin.workers.forking import fork, kill_and_reap
from vlm_data_plugin.workers.ipc import Channel
from vlm_data_plugin.workers.messages import AddClient
from vlm_data_plugin.workers.task import Work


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
