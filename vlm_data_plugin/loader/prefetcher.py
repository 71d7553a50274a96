"""Runs a stream of tasks ahead of their use, under the memory guard, and times the waits for them."""

import time
from collections.abc import Callable, Iterable, Iterator

from vlm_data_plugin.loader.outages import waiting_out_outages
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.seeding import keeping_random_state
from vlm_data_plugin.workers.fork_server import SharedForkServer
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.memory_monitor import MemoryMonitor
from vlm_data_plugin.workers.pool import Pool
from vlm_data_plugin.workers.task import Progress, Result, Task, Work

Stage = Callable[[Result], Result]


def unchanged(result: Result) -> Result:
    return result


class Prefetcher:
    """Gives the results of `work` in the order of its tasks. It has workers only between `start` and `close`.

    It can be started again, and keeps what the guard has learnt. A dataset that cannot leave this process gets no
    workers: then each task runs when its result is taken.
    """

    def __init__(
        self, dataset: LazyDataset, work: Work, *, workers: int, name: str, burst: int = 1, stage: Stage = unchanged
    ) -> None:
        """`name` starts its log lines. `burst` results are taken at once. `stage` is applied to each as it arrives."""
        self.work = work
        self.fork_server: SharedForkServer | None = None  # without one, each `start` forks the rank
        self.guard = MemoryGuard(MemoryMonitor(dataset.config.memory_limit), workers, name)
        self.pool: Pool | None = None
        self.seconds_waited = 0.0
        self._dataset = dataset
        self.workers = workers
        self._burst = burst
        self._stage = stage
        self._results: Iterator[Result] = iter(())

    def start(self, tasks: Iterable[Task], on_arrival: Callable[[Result], None] = lambda result: None) -> None:
        """`on_arrival` sees each result as soon as it is made, and never while `tasks` is being advanced."""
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

    def take(self) -> Result:
        """None after the last result. It raises what the task raised, but waits out an outage."""
        started = time.monotonic()
        result = waiting_out_outages(lambda: next(self._results, None), self._dataset.config.outage_timeout)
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


class _InProcess(Iterator[Result]):
    """What a pool does, with no workers. A task that fails runs again when the next result is asked for."""

    def __init__(self, work: Work, tasks: Iterable[Task], on_arrival: Callable[[Result], None], stage: Stage) -> None:
        self._work = work
        self._tasks = iter(tasks)
        self._on_arrival = on_arrival
        self._stage = stage
        self._unfinished: Task | None = None

    def __next__(self) -> Result:
        if self._unfinished is None:
            self._unfinished = next(self._tasks)
        with keeping_random_state():
            result = self._work(self._unfinished, Progress())
        self._unfinished = None
        self._on_arrival(result)
        return self._stage(result)
