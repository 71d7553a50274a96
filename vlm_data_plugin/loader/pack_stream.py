"""The batches of one rank in a packed run."""

import math
from collections import deque
from collections.abc import Iterator

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.streams import BatchStream
from vlm_data_plugin.packing.builder import MeasuredRow, PackTask
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.packing.planner import PackPlanner, packs_in_batch
from vlm_data_plugin.rows.batch_builder import BatchResult, BatchTask
from vlm_data_plugin.sampling.rank_slice import RankSlice


class PackStream(BatchStream):
    """Batches of packs, each of which depends on those before it.

    The packs run on without regard to epochs, whose length is only an estimate. So every rank has the same number of
    batches, and an epoch that ends early or late loses no row. It can go back only to where a pass began.
    """

    def __init__(
        self, prefetcher: Prefetcher, rank_slice: RankSlice, planner: PackPlanner, packs: int, window: Window | None
    ) -> None:
        """`packs` is this rank's number for one epoch. With no `window`, it starts where an epoch does."""
        super().__init__(prefetcher, rank_slice, len(planner.positions))
        self.packs = packs
        self.window = window
        self._planner = planner
        self._windows_ahead: deque[Window] = deque()  # after each batch that is being prefetched
        self._window_before: dict[int, Window] = {}  # the batches at which a pass began

    def __len__(self) -> int:
        return math.ceil(self.packs / self._rank_slice.batch_size)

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
            packs = packs_in_batch(number % len(self), self._rank_slice.batch_size, self.packs)
            task = self._planner.next_task(packs)
            while isinstance(task, BatchTask):
                yield task
                task = self._planner.next_task(packs)
            self._windows_ahead.append(self._planner.window)
            yield task

    def _learn(self, result: BatchResult | list[MeasuredRow]) -> None:
        if not isinstance(result, BatchResult):
            self._planner.learn(result)
