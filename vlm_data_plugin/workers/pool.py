"""An ordered map over worker processes.

A thread in the rank schedules, so that memory is watched and hung workers are replaced while the trainer is
busy. One lock covers all state. Only the consumer's thread ever forks the rank.
"""

import atexit
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import logger
from vlm_data_plugin.workers.fork_server import ForkServerLost
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.reorder_buffer import ReorderBuffer
from vlm_data_plugin.workers.worker import Work
from vlm_data_plugin.workers.worker_group import WorkerGroup

_SMALLEST_GRANT = 16 * 2**20  # rows below this need not ask
_NOTICEABLE_WAIT = 0.005
_MOST_RESTARTS = 5
_SLACK_PER_WORKER = 16


class Pool:
    def __init__(
        self,
        work: Work,
        tasks: Iterable[Any],
        guard: MemoryGuard,
        *,
        timeout: float,
        burst: int = 1,
        stage: Callable[[Any], Any] = lambda result: result,
    ) -> None:
        """`burst` is how many results the consumer takes at once. `stage` is applied to each as it arrives."""
        self._new_group = partial(WorkerGroup, work, guard, timeout, stage)
        self._group: WorkerGroup | None = self._new_group()
        self._reorder_buffer = ReorderBuffer(tasks)
        self._guard = guard
        self._burst = burst
        self._lock = threading.Condition()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._waiting_since: float | None = None
        self._waited = self._paused = self._closed = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="vlm-stream scheduler", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @property
    def worker_ids(self) -> list[int]:
        with self._lock:
            return [worker.pid for worker in self._group.workers] if self._group else []

    def __iter__(self) -> "Pool":
        return self

    def __next__(self) -> Any:
        with self._lock:
            if self._closed or (job := self._reorder_buffer.head()) is None:
                raise StopIteration
            self._paused, self._waiting_since, restarts = False, time.monotonic(), 0
            while not job.done:
                if self._failure:
                    raise self._failure
                if self._group is None:
                    if (restarts := restarts + 1) > _MOST_RESTARTS:
                        raise StreamError("Loader workers cannot be started. Check the limits on memory and processes.")
                    self._group = self._new_group()
                self._ring()
                self._lock.wait()
            self._waited, self._waiting_since = self._trainer_waited(), None
            self._reorder_buffer.pop()
            self._ring()
        if job.error:
            raise job.error from getattr(job.error, "worker_trace", None)
        result, job.result = job.result, None
        return result

    def pause(self) -> None:
        """Starts nothing new until the next result is asked for, to leave room for the trainer's own spikes."""
        with self._lock:
            self._paused = True

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        self._ring()
        self._thread.join()
        if self._group:
            self._group.close()
        self._group, self._reorder_buffer = None, ReorderBuffer(())
        self._bell.close()
        self._ear.close()

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell.send(b"!")

    def _trainer_waited(self) -> bool:
        since = self._waiting_since
        return self._waited or (since is not None and time.monotonic() - since > _NOTICEABLE_WAIT)

    def _run(self) -> None:
        try:
            while not self._closed:
                group = self._group
                lines = [self._ear, *(worker.channel.socket for worker in (group.workers if group else ()))]
                ready = wait(lines, max(self._guard.next_check - time.monotonic(), 0) if group else None)
                if self._ear in ready:
                    self._ear.recv(4096)
                if group:
                    self._schedule(group, ready)
        except BaseException as error:
            with self._lock:
                self._failure = error
                self._lock.notify_all()

    def _schedule(self, group: WorkerGroup, ready: list[Any]) -> None:
        with self._lock:
            try:
                for worker in [worker for worker in group.workers if worker.channel.socket in ready]:
                    group.hear(worker)
                group.replace_hung()
                self._admit(group)
                self._dispatch(group)
                if time.monotonic() >= self._guard.next_check:
                    self._check_memory(group)
                    self._ring()
            except ForkServerLost:
                logger.warning("The parent of the loader workers has ended. Starting another.")
                group.close()
                self._group = None
            if self._group is None or ((head := self._reorder_buffer.head()) and head.done):
                self._lock.notify_all()

    def _check_memory(self, group: WorkerGroup) -> None:
        guard = self._guard
        # More workers are no help while memory keeps those that there are from starting.
        all_at_work = sum(not worker.wanted for worker in group.busy()) >= guard.throttle.workers
        guard.check(
            self._reorder_buffer.buffered_bytes() + group.buffers.free_bytes(), self._trainer_waited() and all_at_work
        )
        self._waited = False
        group.shrink_to(guard.throttle.workers)
        if not guard.throttle.prefetch:
            self._reorder_buffer.drop_results_beyond(guard.throttle.workers)
        if group.buffers.free_bytes() > guard.reading.spare // 4:
            group.buffers.release_free()

    def _has_room(self, group: WorkerGroup, more: int) -> bool:
        # What running tasks have already taken is counted twice, in the reading and in their grants: the safe side.
        return sum(worker.granted for worker in group.workers) + more <= self._guard.reading.spare

    def _admit(self, group: WorkerGroup) -> None:
        """In order of need. The batch that the trainer waits for goes ahead regardless, alone."""
        for worker in group.busy():
            if not worker.wanted:
                continue
            if not self._has_room(group, worker.wanted - worker.granted):
                if worker.job is not self._reorder_buffer.head() or self._waiting_since is None:
                    return
                if any(other.job and not other.wanted for other in group.workers):
                    return
                self._guard.warn_of_minimum(worker.wanted - worker.granted)
            group.admit(worker)

    def _dispatch(self, group: WorkerGroup) -> None:
        guard, throttle = self._guard, self._guard.throttle
        depth = throttle.workers + (max(throttle.workers, self._burst) if throttle.prefetch else 0)
        if throttle.prefetch and self._waiting_since is not None:
            depth += _SLACK_PER_WORKER * throttle.workers  # so that one slow row does not idle the others
        grant = max(guard.task_bytes, _SMALLEST_GRANT)
        while not self._paused and (job := self._reorder_buffer.next_to_start(depth)):
            busy, buffered = group.busy(), self._reorder_buffer.buffered_bytes()
            if job is self._reorder_buffer.head() and self._waiting_since is not None:
                # Later tasks may hold every worker, or the memory, that this one needs.
                if len(busy) >= throttle.workers or (busy and not self._has_room(group, grant)):
                    if any(not worker.wanted for worker in busy):
                        return
                    group.shrink_to(0)
                guard.warn_of_minimum(grant)
            elif (
                len(busy) >= throttle.workers
                or any(worker.wanted for worker in busy)
                or not self._has_room(group, grant)
                or (throttle.prefetch and buffered + len(busy) * group.result_bytes > guard.prefetch_bytes(buffered))
            ):
                return
            group.assign(job, grant)
