"""Starts a pool's workers, exchanges messages with them, and ends them. Runs in the rank."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.workers.buffers import Buffer, Buffers
from vlm_data_plugin.workers.fork_server import ForkClient, ForkServerLost
from vlm_data_plugin.workers.ipc import Channel, write_payload
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.messages import (
    BeginAttempt,
    GrantMemory,
    NeedMemory,
    RunTask,
    TaskBlocked,
    TaskDone,
    TaskFailed,
    TaskPayload,
    ToWorker,
)
from vlm_data_plugin.workers.reorder_buffer import Job
from vlm_data_plugin.workers.task import NO_ATTEMPT, Result

# A worker that has grown by more than this is replaced. This is also the most freed memory that a worker keeps.
_LEAK_BYTES = 512 * 2**20


@dataclass(eq=False)
class Worker:
    """The rank's record of one worker. A worker with no job is idle, and otherwise runs or waits for memory."""

    pid: int
    channel: Channel
    job: Job | None = None
    buffer: Buffer | None = None  # never reused if the worker ends, because the worker may still be writing to it
    attempt_id: int = NO_ATTEMPT
    granted: int = 0  # the bytes that the worker's task may use
    wanted: int = 0  # the total bytes that the worker has asked for, or 0 if it is not waiting for memory
    deadline: float = math.inf  # the time after which the worker counts as hung

    @property
    def waits_for_memory(self) -> bool:
        return self.wanted != 0

    @property
    def is_running(self) -> bool:
        return self.job is not None and not self.waits_for_memory


class WorkerGroup:
    """One pool's workers from one fork server. The group carries out the pool's decisions, under the pool's lock.

    A worker is started when a job finds no idle worker. When a worker ends, its job waits to start again, so the next
    `assign` replaces the worker. Any method that starts or ends a worker may raise ForkServerLost. After that error,
    only `close` may be called.
    """

    def __init__(
        self, client: ForkClient, guard: MemoryGuard, timeout: float, on_arrival: Callable[[Result], None]
    ) -> None:
        self._client = client
        self._guard = guard
        self._timeout = timeout
        self._on_arrival = on_arrival
        self.buffers = Buffers()
        self.workers: list[Worker] = []
        self.result_bytes = 0  # the size of the latest result
        self.usual_bytes = 0.0  # a moving average of the sizes of the results

    def busy(self) -> list[Worker]:
        """Returns the workers that have a job, in the order in which their results are needed."""
        by_number = {worker.job.number: worker for worker in self.workers if worker.job}
        return [by_number[number] for number in sorted(by_number)]

    def idle(self) -> list[Worker]:
        """Returns the workers that have no job."""
        return [worker for worker in self.workers if not worker.job]

    def granted_bytes(self) -> int:
        """Returns the total memory that the workers' current tasks may use."""
        return sum(worker.granted for worker in self.workers)

    def assign(self, job: Job, granted: int) -> None:
        """Starts `job` on an idle or a new worker. The job may use `granted` bytes before it has to ask for more."""
        idle = self.idle()
        worker = idle[0] if idle else self._start()
        job.running = True
        worker.job, worker.attempt_id = job, NO_ATTEMPT
        worker.buffer = self.buffers.take()
        descriptor = worker.buffer.file.fileno()
        may_keep = min(self._guard.reading.spare // (2 * self._guard.throttle.workers), _LEAK_BYTES)
        size = write_payload(TaskPayload(job.task, job.fatal_attempts, self._timeout), descriptor)
        self._set_running(worker, granted, RunTask(granted, may_keep, size, descriptor))

    def grant(self, worker: Worker) -> None:
        """Grants a worker the memory that the worker waits for."""
        self._set_running(worker, worker.wanted, GrantMemory(worker.wanted))

    def receive(self, worker: Worker) -> None:
        """Handles the worker's next message, or the worker's death. The worker's channel must be readable."""
        try:
            message = worker.channel.receive()
        except (EOFError, ConnectionError):
            self._replace(worker)
            return
        match message:
            case BeginAttempt(attempt_id):
                worker.attempt_id, worker.deadline = attempt_id, time.monotonic() + self._timeout
            case NeedMemory(size):
                worker.wanted, worker.deadline = size, math.inf
            case TaskDone() | TaskFailed():
                self._finish_job(worker, message)
            case TaskBlocked(size):
                self._finish_job(worker, TaskFailed(0, 0, size))
                self._end(worker, "it is blocked by unavailable storage")

    def replace_hung(self) -> None:
        """Ends every worker that has passed its deadline, so that its job starts again on another worker."""
        hung = [worker for worker in self.workers if worker.deadline < time.monotonic()]
        for worker in hung:
            with contextlib.suppress(psutil.Error):
                if psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED:
                    worker.attempt_id = NO_ATTEMPT  # the worker was stopped from outside, so its row is not at fault
            self._replace(worker, f"hung for longer than row_timeout={self._timeout:g} seconds")

    def shrink_to(self, count: int, reason: str) -> None:
        """Ends workers until at most `count` are left. `reason` is for the debug log.

        Idle workers end first, and then the workers whose results are needed last. Their tasks start again later.
        """
        most_needed_first = [*self.busy(), *self.idle()]
        for worker in most_needed_first[count:]:
            self._end(worker, reason)

    def close(self) -> None:
        """Ends all workers, disconnects from the fork server, and releases the free buffers."""
        with contextlib.suppress(ForkServerLost):
            # The fork server reaps the workers, because a container may have no init process that would reap them.
            self.shrink_to(0, "its worker group is closing")
        for worker in list(self.workers):
            self._remove(worker)
        self._client.close()
        self.buffers.release_free()  # otherwise one result that is still in use would keep all free buffers alive

    def _start(self) -> Worker:
        pid, channel = self._client.start_worker()
        worker = Worker(pid, channel)
        self.workers.append(worker)
        logger.debug("Started worker %d (%d of at most %d).", pid, len(self.workers), self._guard.throttle.workers)
        return worker

    def _set_running(self, worker: Worker, granted: int, message: ToWorker) -> None:
        worker.granted, worker.wanted = granted, 0
        worker.deadline = time.monotonic() + self._timeout
        with contextlib.suppress(ConnectionError):  # a dead worker is handled when its channel is next read
            worker.channel.send(message)

    def _finish_job(self, worker: Worker, message: TaskDone | TaskFailed) -> None:
        job, buffer = worker.job, worker.buffer
        assert job
        assert buffer
        payload = self.buffers.read(buffer, message.size)
        if isinstance(message, TaskDone):
            self._on_arrival(payload)
            job.result, job.is_unstaged = payload, True
        else:
            job.error = payload
        job.running, job.done = False, True
        job.size = buffer.capacity
        worker.job, worker.buffer = None, None
        worker.granted, worker.deadline = 0, math.inf
        self.result_bytes = message.size
        self.usual_bytes += (message.size - self.usual_bytes) / 16
        self._guard.record_peak(message.peak)
        if message.growth > _LEAK_BYTES:
            logger.info(
                f"Recycling worker {worker.pid}, whose memory has grown by {format_bytes(message.growth)}. "
                "A new worker takes its place."
            )
            self._end(worker, "it leaks memory")

    def _replace(self, worker: Worker, cause: str | None = None) -> None:
        """Ends a worker that has failed, and counts the failure against the worker's job.

        `cause` says how the worker failed. Without a `cause`, the worker's exit status is used.
        """
        job = worker.job
        ending = self._end(worker, "it died" if cause is None else f"it {cause}")
        if cause is None:
            cause = ending
        if job is None:
            logger.warning(f"Loader worker {worker.pid} {cause}. Another takes over.")
            return
        logger.warning(f"Loader worker {worker.pid} {cause}. Another takes over its batch.")
        blamed = NO_ATTEMPT if worker.waits_for_memory else worker.attempt_id
        logger.debug("The end of worker %d counts against attempt %d of task %d.", worker.pid, blamed, job.number)
        job.record_death(blamed, cause)

    def _end(self, worker: Worker, reason: str) -> str:
        """Ends a worker, and returns how its process ended. `reason` is for the debug log."""
        doing = f"on task {worker.job.number}" if worker.job else "idle"
        logger.debug("Ending worker %d (%s), because %s.", worker.pid, doing, reason)
        self._remove(worker)
        return self._client.end_worker(worker.pid)

    def _remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.channel.close()
        if worker.job:
            worker.job.running = False
