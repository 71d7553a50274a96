"""The batches of one rank in a packed run."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.checkpoint import DataState
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.scanner import measure_sample
from vlm_data_plugin.loader.streams import BatchStream
from vlm_data_plugin.log import announce, counted
from vlm_data_plugin.packing.builder import MeasuredRow, PackTask
from vlm_data_plugin.packing.estimate import estimate_packs, schedule_for
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.packing.planner import PackPlanner, packed_positions
from vlm_data_plugin.packing.schedule import PackSchedule
from vlm_data_plugin.rows.batch_builder import BatchResult, BatchTask
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_visitor import RowVisitor
from vlm_data_plugin.sampling.rank_slice import RankSlice


def open_packs(
    dataset: LazyDataset,
    prefetcher: Prefetcher,
    ranks: Ranks,
    rank_slice: RankSlice,
    resumed: DataState,
    epochs: float | None,
    workers: int,
) -> "PackStream":
    """A collective, unless `resumed` has the schedule. `epochs` is None for a run that is counted in steps."""
    if not ranks.sees_all:
        raise StreamError("Ranks that pack must agree on an epoch's length. Call init_process_group first.")
    planner = PackPlanner(dataset, rank_slice)
    if resumed.packs_per_epoch:
        schedule = PackSchedule(resumed.packs_per_epoch, rank_slice.batch_size, resumed.pace)
    else:
        sample = measure_sample(RowVisitor.measuring(dataset), planner.positions, workers)
        planner.learn(MeasuredRow(0, outcome) for outcome in sample)
        estimates = ranks.gather(estimate_packs(dataset, planner.positions, sample))
        schedule = schedule_for(estimates[:: ranks.peers], dataset.sampler, rank_slice.batch_size, epochs)
    window = resumed.windows[rank_slice.rank] if resumed.windows else None
    return PackStream(prefetcher, rank_slice, planner, schedule, window)


def warn_of_rows_not_reached(epoch: int, windows: Sequence[Window], rows: int) -> None:
    """`windows` are those of the data-parallel ranks at the end of that epoch, which has `rows` positions."""
    left = 0
    for rank, window in enumerate(windows[:rows]):
        end = (epoch + 1) * len(packed_positions(rows, rank, len(windows)))
        left += max(end - window.next, 0) + sum(row < end for row in window.waiting)
    if left:
        announce(
            f"Epoch {epoch + 1} ends with {counted(left, 'row')} of {rows:,} not reached, since the rows need more "
            "packs than was estimated. They come first in the next epoch. If this is the last, they are not trained "
            "on: resume with more epochs to reach them.",
            logging.WARNING,
        )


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
