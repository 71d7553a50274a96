"""The live workers of a pool: starting them, hearing from them, and replacing those that end."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.workers.buffers import Buffer, Buffers, pack
from vlm_data_plugin.workers.fork_server import ForkServer, ForkServerLost
from vlm_data_plugin.workers.ipc import Channel
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.reorder_buffer import Job
from vlm_data_plugin.workers.worker import NO_ATTEMPT, Say, Work

_LEAK_BYTES = 512 * 2**20  # also the most that a worker keeps of freed memory


@dataclass(eq=False)
class Worker:
    pid: int
    channel: Channel
    job: Job | None = None
    buffer: Buffer | None = None  # never reused if the worker ends, since it may still be writing
    attempt_id: int = NO_ATTEMPT
    granted: int = 0
    wanted: int = 0  # while it waits for memory
    deadline: float = math.inf


class WorkerGroup:
    def __init__(self, work: Work, guard: MemoryGuard, timeout: float, stage: Callable[[Any], Any]) -> None:
        self._fork_server = ForkServer(work)
        self._guard = guard
        self._timeout = timeout
        self._stage = stage
        self.buffers = Buffers()
        self.workers: list[Worker] = []
        self.result_bytes = 0  # of the latest batch

    def busy(self) -> list[Worker]:
        """Oldest task first."""
        return sorted((worker for worker in self.workers if worker.job), key=lambda w: w.job.number if w.job else 0)

    def assign(self, job: Job, granted: int) -> None:
        worker = next((worker for worker in self.workers if not worker.job), None)
        if worker is None:
            worker = Worker(*self._fork_server.start_worker())
            self.workers.append(worker)
        worker.job, worker.attempt_id, job.running = job, NO_ATTEMPT, True
        worker.buffer = self.buffers.take()
        descriptor = worker.buffer.file.fileno()
        may_keep = min(self._guard.reading.spare // (2 * self._guard.throttle.workers), _LEAK_BYTES)
        self._grant(
            worker, Say.TASK, granted, may_keep, pack((job.task, job.deadly), descriptor), descriptor=descriptor
        )

    def admit(self, worker: Worker) -> None:
        self._grant(worker, Say.GO, worker.wanted)

    def hear(self, worker: Worker) -> None:
        try:
            message = worker.channel.receive()
        except (EOFError, ConnectionError):
            self._replace(worker)
            return
        if message.kind == Say.BEGIN:
            worker.attempt_id, worker.deadline = message.numbers[0], time.monotonic() + self._timeout
        elif message.kind == Say.NEED:
            worker.wanted, worker.deadline = message.numbers[0], math.inf
        else:
            self._collect(worker, message.kind == Say.DONE, *message.numbers)

    def _collect(self, worker: Worker, succeeded: bool, peak: int, kept: int, size: int) -> None:
        job, buffer = worker.job, worker.buffer
        assert job
        assert buffer
        payload = self.buffers.read(buffer, size)
        job.result, job.error = (self._stage(payload), None) if succeeded else (None, payload)
        job.running, job.done, job.size = False, True, buffer.capacity
        worker.job, worker.buffer, worker.granted, worker.deadline = None, None, 0, math.inf
        self.result_bytes = size
        self._guard.record_peak(peak)
        if kept > _LEAK_BYTES:
            logger.info(f"Recycling worker {worker.pid}, which has grown by {format_bytes(kept)}.")
            self._end(worker)

    def replace_hung(self) -> None:
        for worker in [worker for worker in self.workers if worker.deadline < time.monotonic()]:
            with contextlib.suppress(psutil.Error):
                if psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED:
                    worker.attempt_id = NO_ATTEMPT  # frozen from outside, which is not its row's doing
            self._replace(worker, f"hung for longer than row_timeout={self._timeout:g} seconds")

    def shrink_to(self, count: int) -> None:
        """Idle workers go first, then those whose batches are needed last. Their tasks start again later."""
        for worker in [*self.busy(), *(worker for worker in self.workers if not worker.job)][count:]:
            self._end(worker)

    def close(self) -> None:
        with contextlib.suppress(ForkServerLost):
            self.shrink_to(0)  # their own parent reaps them, since a container may have no init that would
        for worker in list(self.workers):
            self._release(worker)
        self._fork_server.close()

    def _grant(self, worker: Worker, kind: Say, size: int, *more: int, descriptor: int | None = None) -> None:
        worker.granted, worker.wanted, worker.deadline = size, 0, time.monotonic() + self._timeout
        with contextlib.suppress(ConnectionError):  # a dead worker is dealt with when its channel is next read
            worker.channel.send(kind, size, *more, descriptor=descriptor)

    def _replace(self, worker: Worker, cause: str | None = None) -> None:
        job, ending = worker.job, self._end(worker)
        logger.warning(f"Worker {worker.pid} {cause or ending}. Another takes over{' its batch' * bool(job)}.")
        if job:
            job.record_death(NO_ATTEMPT if worker.wanted else worker.attempt_id, cause or ending)

    def _end(self, worker: Worker) -> str:
        self._release(worker)
        return self._fork_server.end_worker(worker.pid)

    def _release(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.channel.close()
        if worker.job:
            worker.job.running = False
