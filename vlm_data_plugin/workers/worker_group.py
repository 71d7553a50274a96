"""The rank's side of the live workers: starting them, exchanging messages with them, and ending them."""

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
    TaskDone,
    TaskFailed,
    TaskPayload,
    ToWorker,
)
from vlm_data_plugin.workers.reorder_buffer import Job
from vlm_data_plugin.workers.task import NO_ATTEMPT, Result

_LEAK_BYTES = 512 * 2**20  # also the most that a worker keeps of freed memory


@dataclass(eq=False)
class Worker:
    """What the rank knows of one worker. Without a job it is idle; with one it is running or waits for memory."""

    pid: int
    channel: Channel
    job: Job | None = None
    buffer: Buffer | None = None  # never reused if the worker ends, since it may still be writing
    attempt_id: int = NO_ATTEMPT
    granted: int = 0  # the bytes that its task may use
    wanted: int = 0  # the bytes that it has asked for in all, until they are granted
    deadline: float = math.inf  # after which it counts as hung

    @property
    def waits_for_memory(self) -> bool:
        return self.wanted != 0

    @property
    def is_running(self) -> bool:
        return self.job is not None and not self.waits_for_memory


class WorkerGroup:
    """One pool's workers from one fork server. It carries out what the pool decides, under the pool's lock.

    A worker is started when a job finds none idle. When one ends, its job goes back to waiting, so the worker is
    replaced by the next `assign`. Whatever starts or ends one may raise ForkServerLost, after which only `close` works.

    A job that gets a result is put in `arrived`, and counts as running until the pool has staged it.
    """

    def __init__(
        self, client: ForkClient, guard: MemoryGuard, timeout: float, on_arrival: Callable[[Result], None]
    ) -> None:
        self._client = client
        self._guard = guard
        self._timeout = timeout
        self._on_arrival = on_arrival
        self.arrived: list[Job] = []
        self.buffers = Buffers()
        self.workers: list[Worker] = []
        self.result_bytes = 0  # of the latest result

    def busy(self) -> list[Worker]:
        """Those that have a job, with the one whose result is needed soonest first."""
        by_number = {worker.job.number: worker for worker in self.workers if worker.job}
        return [by_number[number] for number in sorted(by_number)]

    def idle(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.job]

    def granted_bytes(self) -> int:
        return sum(worker.granted for worker in self.workers)

    def assign(self, job: Job, granted: int) -> None:
        """Starts the job, which may use `granted` bytes before it has to ask."""
        idle = self.idle()
        worker = idle[0] if idle else self._start()
        job.running = True
        worker.job, worker.attempt_id = job, NO_ATTEMPT
        worker.buffer = self.buffers.take()
        descriptor = worker.buffer.file.fileno()
        may_keep = min(self._guard.reading.spare // (2 * self._guard.throttle.workers), _LEAK_BYTES)
        size = write_payload(TaskPayload(job.task, job.fatal_attempts), descriptor)
        self._set_running(worker, granted, RunTask(granted, may_keep, size, descriptor))

    def grant(self, worker: Worker) -> None:
        """Gives a worker the memory that it waits for."""
        self._set_running(worker, worker.wanted, GrantMemory(worker.wanted))

    def receive(self, worker: Worker) -> None:
        """Acts on the worker's next message, or on its death. Its channel must be readable."""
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

    def replace_hung(self) -> None:
        hung = [worker for worker in self.workers if worker.deadline < time.monotonic()]
        for worker in hung:
            with contextlib.suppress(psutil.Error):
                if psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED:
                    worker.attempt_id = NO_ATTEMPT  # frozen from outside, which is not its row's doing
            self._replace(worker, f"hung for longer than row_timeout={self._timeout:g} seconds")

    def shrink_to(self, count: int, reason: str) -> None:
        """Idle workers go first, then those whose results are needed last. Their tasks start again later."""
        most_needed_first = [*self.busy(), *self.idle()]
        for worker in most_needed_first[count:]:
            self._end(worker, reason)

    def close(self) -> None:
        with contextlib.suppress(ForkServerLost):
            # Their own parent reaps them, since a container may have no init that would.
            self.shrink_to(0, "its group is closing")
        for worker in list(self.workers):
            self._remove(worker)
        self._client.close()
        self.buffers.release_free()  # or a result that is still held would keep them all

    def _start(self) -> Worker:
        pid, channel = self._client.start_worker()
        worker = Worker(pid, channel)
        self.workers.append(worker)
        logger.debug("Started worker %d: %d of %d allowed.", pid, len(self.workers), self._guard.throttle.workers)
        return worker

    def _set_running(self, worker: Worker, granted: int, message: ToWorker) -> None:
        worker.granted, worker.wanted = granted, 0
        worker.deadline = time.monotonic() + self._timeout
        with contextlib.suppress(ConnectionError):  # a dead worker is dealt with when its channel is next read
            worker.channel.send(message)

    def _finish_job(self, worker: Worker, message: TaskDone | TaskFailed) -> None:
        job, buffer = worker.job, worker.buffer
        assert job
        assert buffer
        payload = self.buffers.read(buffer, message.size)
        if isinstance(message, TaskDone):
            self._on_arrival(payload)
            job.result = payload
            self.arrived.append(job)
        else:
            job.running, job.done, job.error = False, True, payload
        job.size = buffer.capacity
        worker.job, worker.buffer = None, None
        worker.granted, worker.deadline = 0, math.inf
        self.result_bytes = message.size
        self._guard.record_peak(message.peak)
        if message.growth > _LEAK_BYTES:
            logger.info(f"Recycling worker {worker.pid}, which has grown by {format_bytes(message.growth)}.")
            self._end(worker, "it leaks memory")

    def _replace(self, worker: Worker, cause: str | None = None) -> None:
        """Ends a worker that has failed, and counts that against its job. Without `cause`, its exit status tells."""
        job = worker.job
        ending = self._end(worker, "it died" if cause is None else f"it {cause}")
        if cause is None:
            cause = ending
        if job is None:
            logger.warning(f"Worker {worker.pid} {cause}. Another takes over.")
            return
        logger.warning(f"Worker {worker.pid} {cause}. Another takes over its batch.")
        blamed = NO_ATTEMPT if worker.waits_for_memory else worker.attempt_id
        logger.debug("The end of worker %d counts against attempt %d of task %d.", worker.pid, blamed, job.number)
        job.record_death(blamed, cause)

    def _end(self, worker: Worker, reason: str) -> str:
        """`reason` is for the debug log. Returns how the process ended."""
        doing = f"on task {worker.job.number}" if worker.job else "idle"
        logger.debug("Ending worker %d (%s), as %s.", worker.pid, doing, reason)
        self._remove(worker)
        return self._client.end_worker(worker.pid)

    def _remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.channel.close()
        if worker.job:
            worker.job.running = False
