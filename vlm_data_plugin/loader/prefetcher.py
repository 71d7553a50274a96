"""Runs a stream of tasks ahead of their use, under the memory guard, and times the waits for them."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator

from vlm_data_plugin.rows.batch_builder import BatchTask
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.seeding import keeping_random_state
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.memory_monitor import MemoryMonitor
from vlm_data_plugin.workers.pool import Pool
from vlm_data_plugin.workers.task import Progress, Result, Task, Work

Stage = Callable[[Result], Result]


def unchanged(result: Result) -> Result:
    return result


class Prefetcher:
    """Gives the results of `work` in the order of its tasks. It has workers only between `start` and `close`.

    It can be started again, and keeps what the guard has learnt. An encoder that cannot leave this process gets no
    workers: then each task runs when its result is taken.
    """

    def __init__(
        self, dataset: LazyDataset, work: Work, *, workers: int, name: str, burst: int = 1, stage: Stage = unchanged
    ) -> None:
        """`name` starts its log lines. `burst` results are taken at once. `stage` is applied to each as it arrives."""
        self.guard = MemoryGuard(MemoryMonitor(dataset.config.memory_limit), workers, name)
        self.pool: Pool | None = None
        self.seconds_waited = 0.0
        self._dataset = dataset
        self._work = work
        self._workers = workers
        self._burst = burst
        self._stage = stage
        self._results: Iterator[Result] = iter(())

    def start(self, tasks: Iterable[Task], on_arrival: Callable[[Result], None] = lambda result: None) -> None:
        """`on_arrival` sees each result as soon as it is made, and never while `tasks` is being advanced."""

        def stage(result: Result) -> Result:
            on_arrival(result)
            return self._stage(result)

        self.close()
        if self._dataset.encoder.in_process:
            self._results = (stage(self._work_here(task)) for task in tasks)
        else:
            timeout = self._dataset.config.row_timeout
            self._results = self.pool = Pool(
                self._work, tasks, self.guard, timeout=timeout, burst=self._burst, stage=stage
            )

    def start_batches(self, tasks: Iterable[BatchTask]) -> None:
        """Each task also starts the downloads of one that lies beyond those that the other workers are on."""
        now, later = itertools.tee(tasks)
        pairs = itertools.zip_longest(now, itertools.islice(later, 2 * self._workers + 4, None))
        self.start(task._replace(ahead=ahead) for task, ahead in pairs)

    def take(self) -> Result:
        """None after the last result. It raises what the task raised."""
        started = time.monotonic()
        result = next(self._results, None)
        self.seconds_waited += time.monotonic() - started
        return result

    def pause(self) -> None:
        """Starts nothing new until the next `take`."""
        if self.pool:
            self.pool.pause()

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self._results, self.pool = iter(()), None

    def _work_here(self, task: Task) -> Result:
        with keeping_random_state():
            return self._work(task, Progress())
