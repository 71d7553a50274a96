"""The batches of one rank in a packed run."""

from collections import deque
from collections.abc import Iterator, Sequence

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.scanner import measure_sample
from vlm_data_plugin.loader.streams import BatchStream
from vlm_data_plugin.packing.builder import MeasuredRow, PackTask
from vlm_data_plugin.packing.estimate import estimate_packs, schedule_for
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.packing.planner import PackPlanner, packed_positions
from vlm_data_plugin.packing.schedule import PackSchedule
from vlm_data_plugin.rows.batch_builder import BatchResult, BatchTask
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_visitor import RowVisitor
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Outcome


def estimate_schedule(
    dataset: LazyDataset, rank_slice: RankSlice, epochs: float | None, workers: int, ranks: Ranks | None
) -> tuple[PackSchedule, list[Outcome]]:
    """Measures a sample of each rank's rows, to decide how many packs an epoch has.

    Args:
        epochs: Of the run, or None if the run is counted in steps.
        ranks: Those that all call this function, and share the work. With None, this process measures for all.

    Returns:
        The schedule, and the rows of this rank that were measured.
    """
    estimates, own_sample = [], []
    for rank in [rank_slice.rank] if ranks else range(rank_slice.ranks):
        positions = packed_positions(len(dataset), rank, rank_slice.ranks)
        sample = measure_sample(RowVisitor.measuring(dataset), positions, workers)
        estimates.append(estimate_packs(dataset, positions, sample))
        if rank == rank_slice.rank:
            own_sample = sample
    if ranks:
        estimates = ranks.gather(estimates[0])[:: ranks.peers]
    return schedule_for(estimates, dataset.sampler, rank_slice.batch_size, epochs), own_sample


def count_rows_left(epochs: int, windows: Sequence[Window], rows: int) -> int:
    """Returns the rows of the first `epochs` that no pack has yet, given the window of each data-parallel rank."""
    left = 0
    for rank, window in enumerate(windows[:rows]):
        end = epochs * len(packed_positions(rows, rank, len(windows)))
        left += max(end - window.next, 0) + sum(row < end for row in window.waiting)
    return left


class PackStream(BatchStream):
    """Batches of packs, each of which depends on those before it.

    Every rank has the batches of the same `schedule`. Its rows run on from one epoch into the next, so an epoch that
    ends early or late loses none. It can go back only to where a pass began.
    """

    def __init__(
        self,
        prefetcher: Prefetcher,
        rank_slice: RankSlice,
        planner: PackPlanner,
        schedule: PackSchedule,
        window: Window | None,
    ) -> None:
        """With no `window`, it starts where an epoch does."""
        super().__init__(prefetcher, rank_slice, len(planner.positions))
        self.schedule = schedule
        self.window = window
        self._planner = planner
        self._windows_ahead: deque[Window] = deque()  # after each batch that is being prefetched
        self._window_before: dict[int, Window] = {}  # the batches at which a pass began

    def __len__(self) -> int:
        return len(self.schedule)

    def take(self, number: int, end: int) -> BatchResult:
        if number % len(self) == 0 or not self._window_before:
            window = self.window or self._planner.start_of(number // len(self))
            self.window = self._window_before.setdefault(number, window)
        else:
            self.window = self._window_before.get(number, self.window)
        return super().take(number, end)

    def _start(self, numbers: range) -> None:
        assert self.window
        self._prefetcher.close()  # or its thread could still be using the planner
        self._windows_ahead.clear()
        self._planner.go_to(self.window)
        self._prefetcher.start(self._tasks(numbers), on_arrival=self._learn)

    def _next(self) -> BatchResult | None:
        for result in iter(self._prefetcher.take, None):
            if isinstance(result, BatchResult):
                self.window = self._windows_ahead.popleft()
                return result
        return None

    def _tasks(self, numbers: range) -> Iterator[BatchTask | PackTask]:
        for number in numbers:
            task = self._planner.next_task(self.schedule, number)
            while isinstance(task, BatchTask):
                yield task
                task = self._planner.next_task(self.schedule, number)
            self._windows_ahead.append(self._planner.window)
            yield task

    def _learn(self, result: BatchResult | list[MeasuredRow]) -> None:
        if not isinstance(result, BatchResult):
            self._planner.learn(result)
