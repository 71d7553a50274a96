"""Runs a stream of tasks through the pool, under the memory guard, and times the trainer's waits."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.seeding import keeping_random_state
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.memory_monitor import MemoryMonitor
from vlm_data_plugin.workers.pool import Pool
from vlm_data_plugin.workers.worker import Progress, Work


class Prefetcher:
    def __init__(
        self,
        dataset: LazyDataset,
        work: Work,
        *,
        workers: int,
        name: str,
        burst: int = 1,
        stage: Callable[[Any], Any] = lambda result: result,
    ) -> None:
        self._work = work
        self._in_process = dataset.encoder.in_process
        self._results: Iterator[Any] = iter(())
        self.guard = MemoryGuard(MemoryMonitor(dataset.config.memory_limit), workers, name)
        self._stage = stage
        self._new_pool = partial(Pool, guard=self.guard, timeout=dataset.config.row_timeout, burst=burst)
        self.pool: Pool | None = None
        self.waited = 0.0

    def start(self, tasks: Iterable[Any], on_arrival: Callable[[Any], None] = lambda result: None) -> None:
        """`on_arrival` sees each result as soon as it is made, and never while `tasks` is being advanced."""

        def stage(result: Any) -> Any:
            on_arrival(result)
            return self._stage(result)

        self.close()
        if self._in_process:
            self._results = map(stage, map(self._work_here, tasks))
        else:
            self._results = self.pool = self._new_pool(self._work, tasks, stage=stage)

    def take(self) -> Any:
        """None after the last result."""
        started = time.monotonic()
        result = next(self._results, None)
        self.waited += time.monotonic() - started
        return result

    def pause(self) -> None:
        if self.pool:
            self.pool.pause()

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self._results, self.pool = iter(()), None

    def _work_here(self, task: Any) -> Any:
        with keeping_random_state():
            return self._work(task, Progress())
