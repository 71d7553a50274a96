"""An ordered map over worker processes, with the rules for when each task may start. Runs in the rank.

A separate thread does the scheduling, so that memory is watched and hung workers are replaced while the trainer is
busy.
"""

import atexit
import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Container, Iterable
from multiprocessing.connection import wait

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.workers.fork_server import ForkServerLost, SharedForkServer
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.reorder_buffer import Job, ReorderBuffer
from vlm_data_plugin.workers.task import Result, Task, Work
from vlm_data_plugin.workers.worker_group import WorkerGroup

_SMALLEST_GRANT = 16 * 2**20  # a task that needs less memory than this never has to ask for it
_MOST_RESTARTS = 5  # how often the fork server may be restarted while the consumer waits for one result
# Prefetching goes this deep unless memory runs short, so that a rare slow row is ready before the consumer needs it.
_BURSTS_AHEAD, _MOST_TASKS_AHEAD = 128, 4096
_BURSTS_STAGED = 2


class StillRunning(Exception):
    """The result that the consumer has asked for is not ready yet. The consumer may ask again."""


class Pool:
    """An iterator over `work(task, progress)` for each of `tasks`, with as many workers as `guard` allows.

    The consumer is the code that iterates over the pool. The pool lives until it is closed or the rank exits.

    Order. Results come in the order of the tasks, whatever happens to the workers. An exception from `work` is raised
    when the consumer reaches that task.

    Deaths and timeouts. A worker that dies or times out is replaced, and its task starts again. If workers keep ending
    in the same attempt, `progress.begin` raises FatalAttempt for that attempt. If workers keep ending with no attempt
    to blame, or cannot be started, the consumer gets a StreamError.

    Outages. A task that fails with Outage stays first in the order. The consumer gets the error, and the task runs
    again when the consumer asks for the next result. No later task starts until that task gets past the outage. The
    later tasks that also failed with Outage then run again.

    Threads. Only one thread may consume, and only that thread ever forks the rank. The pool's scheduler thread calls
    `on_arrival` on each result, and `stage` once the result is among the next few. These calls may come out of order,
    and are repeated if the result was dropped to save memory. Either thread may advance `tasks`. One lock covers
    advancing `tasks`, `on_arrival` and all of the pool's state.

    Args:
        work: The callable that the workers run.
        tasks: The tasks, in order. The iterable may be endless.
        guard: Decides how many workers may run and how much they may prefetch.
        timeout: The seconds that a worker may spend on one attempt.
        burst: How many results the consumer takes at once.
        on_arrival: Is called with each result as soon as the result arrives, under the lock.
        stage: Prepares each result for the consumer, who gets what `stage` returns or raises in the order of the tasks.
            It runs outside the lock, so it may be slow.
        fork_server: Forks the workers, if it has a work equal to `work`. Otherwise the pool forks its own server, which
            ends with the pool.
    """

    def __init__(
        self,
        work: Work,
        tasks: Iterable[Task],
        guard: MemoryGuard,
        *,
        timeout: float,
        burst: int = 1,
        on_arrival: Callable[[Result], None] = lambda result: None,
        stage: Callable[[Result], Result] = lambda result: result,
        fork_server: SharedForkServer | None = None,
    ) -> None:
        self._rank_pid = os.getpid()
        self._work = work
        self._guard = guard
        self._timeout = timeout
        self._on_arrival = on_arrival
        self._stage = stage
        self._fork_server = fork_server
        self._owns_fork_server = False
        self._group: WorkerGroup | None = self._new_group()  # None while there is no fork server
        self._reorder_buffer = ReorderBuffer(tasks)
        self._burst = burst
        self._lock = threading.Condition()
        self._wakeup_sender, self._wakeup_receiver = socket.socketpair()
        self._wakeup_sender.setblocking(False)
        self._is_waiting = False  # whether the consumer is waiting for a result
        self._paused = False
        self._closed = False
        self._closed_by_scheduler = False
        self._failure: BaseException | None = None  # the exception that ended the scheduler thread
        self._scheduler = threading.Thread(target=self._run_scheduler, name="vlm-stream scheduler", daemon=True)
        self._scheduler.start()
        atexit.register(self.close)

    @property
    def worker_ids(self) -> list[int]:
        """The process ids of the live workers."""
        with self._lock:
            return [worker.pid for worker in self._group.workers] if self._group else []

    @property
    def depth(self) -> int:
        """About how many results prefetching can hold at present."""
        with self._lock:
            affordable = self._guard.prefetch_bytes(self._reorder_buffer.buffered_bytes())
            return min(self._depth(), int(affordable / (self._group.usual_bytes + 1)) if self._group else 0)

    def __iter__(self) -> "Pool":
        return self

    def __next__(self) -> Result:
        return self.take()

    def take(self, seconds: float = math.inf) -> Result:
        """Acts like `next`, but raises StillRunning if the result is not ready after `seconds`."""
        with self._lock:
            job = None if self._closed else self._reorder_buffer.head()
            if job is None:
                raise StopIteration
            if job.outage_was_raised and job.failed_by_outage:
                logger.debug("Task %d runs again after an outage.", job.number)
                job.reset()
            self._paused = False
            self._is_waiting = True
            self._wait_until_done(job, time.monotonic() + seconds)
            self._is_waiting = False
            if job.failed_by_outage:
                job.outage_was_raised = True
            else:
                self._reorder_buffer.pop()
            self._wake_scheduler()
        if job.error:
            raise job.error from getattr(job.error, "worker_trace", None)
        # The job drops the result, so that the buffer is free as soon as the consumer has finished with the result.
        result, job.result = job.result, None
        return result

    def pause(self) -> None:
        """Starts no new task until the next result is requested, to leave memory free for the trainer's own peaks."""
        with self._lock:
            self._paused = True

    def close(self) -> None:
        """Ends the workers and the iteration.

        A finalizer may call this method. In a forked child, which inherits the pool but does not own the workers, the
        call does nothing. In the scheduler thread the call returns at once, and the workers end when that thread
        finishes its current round.
        """
        if os.getpid() != self._rank_pid or self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        self._wake_scheduler()
        if threading.current_thread() is self._scheduler:
            # The scheduler may be in the middle of changing the state, or of a request to the fork server.
            self._closed_by_scheduler = True
        else:
            self._scheduler.join()
            self._shut_down()

    def _shut_down(self) -> None:
        with self._lock:
            self._lock.notify_all()  # a consumer that waits will find the pool closed
            if self._group:
                self._group.close()
            if self._fork_server and self._owns_fork_server:
                self._fork_server.close()
            self._group, self._reorder_buffer = None, ReorderBuffer(())
            self._wakeup_sender.close()
            self._wakeup_receiver.close()

    def _new_group(self) -> WorkerGroup:
        """Returns a new, empty worker group. This may fork the rank to start a fork server."""
        if self._fork_server is None or not self._fork_server.serves(self._work):
            if self._fork_server:
                logger.debug("The shared fork server does not serve %r, so the pool forks its own.", self._work)
            self._fork_server, self._owns_fork_server = SharedForkServer([self._work]), True
        return WorkerGroup(self._fork_server.connect(self._work), self._guard, self._timeout, self._on_arrival)

    def _wait_until_done(self, job: Job, deadline: float) -> None:
        """Waits until `job` is done. Also replaces a lost fork server, because only the consumer may fork the rank."""
        while not job.is_ready:
            if self._failure:
                raise self._failure
            if self._group is None:
                job.restarts += 1
                if job.restarts > _MOST_RESTARTS:
                    raise StreamError("Loader workers cannot be started. Check the limits on memory and processes.")
                self._group = self._new_group()
            self._wake_scheduler()
            if time.monotonic() >= deadline:
                raise StillRunning
            self._lock.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
            if self._closed:
                raise StopIteration

    def _wake_scheduler(self) -> None:
        with contextlib.suppress(BlockingIOError):  # if the socket is full, the scheduler wakes up anyway
            self._wakeup_sender.send(b"!")

    # The methods below run in the scheduler thread.

    def _run_scheduler(self) -> None:
        try:
            while not self._closed:
                group = self._group
                readable = self._wait_for_event(group)
                if group:
                    self._schedule(group, readable)
                    self._stage_next()
        except BaseException as error:
            with self._lock:
                self._failure = error
                self._lock.notify_all()
        if self._closed_by_scheduler:
            self._shut_down()

    def _wait_for_event(self, group: WorkerGroup | None) -> Container[object]:
        """Sleeps until a wake-up, a worker's message or the next memory check. Returns the readable sockets."""
        sockets, timeout = [self._wakeup_receiver], None
        if group:
            sockets += [worker.channel.socket for worker in group.workers]
            timeout = max(self._guard.next_check - time.monotonic(), 0)
        readable = wait(sockets, timeout)
        if self._wakeup_receiver in readable:
            self._wakeup_receiver.recv(4096)
        return readable

    def _schedule(self, group: WorkerGroup, readable: Container[object]) -> None:
        """Runs one round of scheduling: handles the workers' messages, and then starts every job that may start."""
        with self._lock:
            try:
                senders = [worker for worker in group.workers if worker.channel.socket in readable]
                for worker in senders:
                    group.receive(worker)
                group.replace_hung()
                self._grant_memory(group)
                self._start_jobs(group)
                if time.monotonic() >= self._guard.next_check:
                    self._check_memory(group)
                    self._wake_scheduler()  # runs another round with the new reading
            except ForkServerLost:
                group.close()
                self._group = None
            if self._group is None or self._head_is_done():
                self._lock.notify_all()

    def _stage_next(self) -> None:
        """Calls `stage` on the results that the consumer needs soon. A staged result may hold scarce, pinned memory.

        This runs outside the lock, after the workers have got their next tasks.
        """
        with self._lock:
            jobs = self._reorder_buffer.unstaged(_BURSTS_STAGED * (self._burst + 1))
        for job in jobs:
            if self._closed:
                return
            failure = None
            try:
                job.result = self._stage(job.result)  # no other thread reads the result until the job is ready
            except Exception as error:
                job.result, failure = None, error
            with self._lock:
                job.is_unstaged, job.error = False, failure
                if self._head_is_done():
                    self._lock.notify_all()

    def _grant_memory(self, group: WorkerGroup) -> None:
        """Grants memory to the workers that wait for it, in the order in which their results are needed.

        The job that the consumer waits for gets its grant even without enough free memory, but only when no other job
        is running.
        """
        for worker in group.busy():
            if not worker.waits_for_memory:
                continue
            assert worker.job
            more = worker.wanted - worker.granted
            if not self._has_free_memory(group, more):
                others_are_running = any(other.is_running for other in group.workers)
                if not self._is_awaited(worker.job) or others_are_running:
                    self._log_withheld(group, worker.job, more)
                    return
                self._guard.warn_of_minimum(more)
            group.grant(worker)

    def _start_jobs(self, group: WorkerGroup) -> None:
        depth = self._depth()
        grant = max(self._guard.task_bytes, _SMALLEST_GRANT)
        while not self._paused:
            job = self._reorder_buffer.next_to_start(depth)
            if job is None:
                return
            if self._is_awaited(job):
                if not self._make_way(group, grant):
                    return
                self._guard.warn_of_minimum(grant)
            elif not self._may_start_early(group, job, grant):
                return
            group.assign(job, grant)

    def _depth(self) -> int:
        """Returns how many jobs may be running or done at once."""
        throttle = self._guard.throttle
        if not throttle.prefetch:
            return throttle.workers
        return max(min(_BURSTS_AHEAD * self._burst, _MOST_TASKS_AHEAD), self._burst) + throttle.workers

    def _make_way(self, group: WorkerGroup, grant: int) -> bool:
        """Returns whether the job that the consumer waits for can start now.

        Later jobs may hold every worker, or the memory that the job needs. If all those jobs are waiting for memory,
        this method ends the workers so that the job can start.
        """
        busy = group.busy()
        has_worker = len(busy) < self._guard.throttle.workers
        has_memory = not busy or self._has_free_memory(group, grant)
        if has_worker and has_memory:
            return True
        if any(worker.is_running for worker in busy):
            return False  # a running job will finish, and free its worker and its memory
        group.shrink_to(0, "the task that is needed next is blocked by later tasks that wait for memory")
        return True

    def _may_start_early(self, group: WorkerGroup, job: Job, grant: int) -> bool:
        """Returns whether a worker and enough memory are free for a job that the consumer does not wait for yet."""
        throttle, busy = self._guard.throttle, group.busy()
        if len(busy) >= throttle.workers or any(worker.waits_for_memory for worker in busy):
            return False
        if not self._has_free_memory(group, grant):
            self._log_withheld(group, job, grant)
            return False
        if not throttle.prefetch:
            return True  # without prefetching, `_depth` already limits the buffered results
        buffered = self._reorder_buffer.buffered_bytes()
        under_way = len(busy) * group.result_bytes
        return buffered + under_way <= self._guard.prefetch_bytes(buffered)

    def _check_memory(self, group: WorkerGroup) -> None:
        """Has the guard take a reading, and releases the workers, results and buffers that no longer fit."""
        guard, throttle = self._guard, self._guard.throttle
        buffered = self._reorder_buffer.buffered_bytes() + group.buffers.free_bytes()
        # More workers do not help while a lack of memory keeps the existing workers from running.
        all_are_running = sum(worker.is_running for worker in group.workers) >= throttle.workers
        guard.check(buffered, workers_are_busy=all_are_running)
        group.shrink_to(throttle.workers, "the memory guard allows fewer workers")
        if not throttle.prefetch:
            self._reorder_buffer.drop_results_beyond(throttle.workers)
        if group.buffers.free_bytes() > guard.reading.spare // 4:
            group.buffers.release_free()

    def _has_free_memory(self, group: WorkerGroup, more: int) -> bool:
        # The memory that running tasks already use is counted twice, in the reading and in their grants. This errs on
        # the safe side.
        return group.granted_bytes() + more <= self._guard.reading.spare

    def _is_awaited(self, job: Job) -> bool:
        """Returns whether the consumer is waiting for `job` right now."""
        return job is self._reorder_buffer.head() and self._is_waiting

    def _head_is_done(self) -> bool:
        head = self._reorder_buffer.head()
        return head is not None and head.is_ready

    def _log_withheld(self, group: WorkerGroup, job: Job, more: int) -> None:
        """Logs that `job` waits for memory. Logs once per job, although the job is refused in every round."""
        if job.was_withheld:
            return
        job.was_withheld = True
        reading = self._guard.reading
        logger.debug(
            "Task %d waits for a grant of %s of memory. This rank has %s spare, and has granted %s to tasks; %s.",
            job.number,
            format_bytes(more),
            format_bytes(reading.spare),
            format_bytes(group.granted_bytes()),
            reading,
        )
