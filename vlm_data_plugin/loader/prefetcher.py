"""Runs tasks under the memory guard before their results are needed, and measures the time spent waiting for them."""

import time
from collections.abc import Callable, Iterable, Iterator

from vlm_data_plugin.loader.outages import waiting_out_outages
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.seeding import keeping_random_state
from vlm_data_plugin.storage.outages import logging_reads
from vlm_data_plugin.workers.fork_server import SharedForkServer
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.memory_monitor import MemoryMonitor
from vlm_data_plugin.workers.pool import Pool
from vlm_data_plugin.workers.task import Progress, Result, Task, Work

Stage = Callable[[Result], Result]

_LOOK_UP_SECONDS = 1.0  # how often a rank that waits for a result checks how long it may still wait


def unchanged(result: Result) -> Result:
    """Returns `result` as it is. This is the default `Stage`."""
    return result


class Prefetcher:
    """Runs `work` on a stream of tasks, and returns the results in task order.

    Workers exist only between `start` and `close`. A prefetcher can be started again, and keeps the memory guard's
    measurements. If the dataset must be loaded in this process, there are no workers, and each task runs when its
    result is taken.

    Args:
        dataset: Provides the options, and says whether workers can be used.
        work: The function that runs each task.
        workers: The maximum number of workers.
        name: The prefix of the memory guard's log lines.
        burst: The number of results that the caller takes at once.
        stage: A function that is applied to each result shortly before the result is taken, in this process.
    """

    def __init__(
        self, dataset: LazyDataset, work: Work, *, workers: int, name: str, burst: int = 1, stage: Stage = unchanged
    ) -> None:
        self.work = work
        self.fork_server: SharedForkServer | None = None  # with None, each `start` forks the rank
        self.guard = MemoryGuard(MemoryMonitor(dataset.config.memory_limit), workers, name)
        self.pool: Pool | None = None
        self.seconds_waited = 0.0
        self._dataset = dataset
        self.workers = workers
        self._burst = burst
        self._stage = stage
        self._results: Iterator[Result] = iter(())

    def start(self, tasks: Iterable[Task], on_arrival: Callable[[Result], None] = lambda result: None) -> None:
        """Ends any earlier workers, and starts to run `tasks`.

        `on_arrival` is called with each result as soon as that result is ready, but never while the `tasks` iterator is
        being advanced.
        """
        self.close()
        if self._dataset.in_process:
            self._results = _InProcess(self.work, tasks, on_arrival, self._stage)
            return
        self._results = self.pool = Pool(
            self.work,
            tasks,
            self.guard,
            timeout=self._dataset.config.row_timeout,
            burst=self._burst,
            on_arrival=on_arrival,
            stage=self._stage,
            fork_server=self.fork_server,
        )

    def take(self, since: float | None = None) -> Result:
        """Waits for the next result and returns it. Returns None after the last result.

        An error from the task is raised here. After an Outage, the task is retried until `outage_timeout` has passed.
        `since` is as in `waiting_out_outages`.
        """
        started = time.monotonic()
        result = waiting_out_outages(self._next_result, self._dataset.config.outage_timeout, since)
        self.seconds_waited += time.monotonic() - started
        return result

    def _next_result(self) -> Result:
        try:
            return self.pool.take(_LOOK_UP_SECONDS) if self.pool else next(self._results)
        except StopIteration:
            return None

    @property
    def depth(self) -> int:
        """About how many results prefetching can hold at present."""
        return self.pool.depth if self.pool else 0

    def pause(self) -> None:
        """Keeps the workers from starting new tasks until the next `take`."""
        if self.pool:
            self.pool.pause()

    def close(self) -> None:
        """Ends the workers, and discards the results that have not been taken."""
        if self.pool:
            self.pool.close()
        self._results, self.pool = iter(()), None


class _InProcess(Iterator[Result]):
    """Runs tasks in this process, in place of a pool. A failed task runs again when the next result is requested."""

    def __init__(self, work: Work, tasks: Iterable[Task], on_arrival: Callable[[Result], None], stage: Stage) -> None:
        self._work = work
        self._tasks = iter(tasks)
        self._on_arrival = on_arrival
        self._stage = stage
        self._unfinished: Task | None = None

    def __next__(self) -> Result:
        if self._unfinished is None:
            self._unfinished = next(self._tasks)
        try:
            with keeping_random_state(), logging_reads():
                result = self._work(self._unfinished, Progress())
        except StopIteration as error:  # it would look like the end of the results
            raise RuntimeError("Loading a row raised StopIteration.") from error
        self._unfinished = None
        self._on_arrival(result)
        return self._stage(result)
