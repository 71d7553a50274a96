"""The batches of one rank, by their number. They are numbered through the whole run, from 0."""

import math
from collections import deque
from collections.abc import Iterator

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.log import logger
from vlm_data_plugin.packing.builder import MeasuredRow, PackTask
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.packing.planner import PackPlanner, packs_in_batch
from vlm_data_plugin.rows.batch_builder import BatchResult, BatchTask
from vlm_data_plugin.sampling.rank_slice import RankSlice


class BatchStream:
    """Gives any batch that is asked for, and prefetches those after it. So nothing drains between epochs."""

    window: Window | None = None  # of a packed run, after the latest batch that was taken

    def __init__(self, prefetcher: Prefetcher, rank_slice: RankSlice, rows: int) -> None:
        self._prefetcher = prefetcher
        self._rank_slice = rank_slice
        self._rows = rows
        self._expected: int | None = None  # the batch that the prefetcher will give next

    def __len__(self) -> int:
        """The batches of one epoch."""
        return self._rank_slice.batch_count(self._rows)

    def take(self, number: int, end: int) -> BatchResult:
        """The workers load nothing from `end` on, unless it is asked for."""
        is_prefetched, self._expected = number == self._expected, None
        result = self._next() if is_prefetched else None
        if result is None:
            logger.debug("Loading starts at batch %d of epoch %d.", number % len(self), number // len(self))
            self._start(range(number, max(end, number + 1)))
            result = self._next()
        assert result
        self._expected = number + 1
        return result

    def close(self) -> None:
        """Ends the workers. The next `take` starts new ones."""
        self._prefetcher.close()
        self._expected = None

    def _start(self, numbers: range) -> None:
        self._prefetcher.start_batches(map(self._task, numbers))

    def _next(self) -> BatchResult | None:
        result: BatchResult | None = self._prefetcher.take()
        return result

    def _task(self, number: int) -> BatchTask:
        epoch, batch = divmod(number, len(self))
        return BatchTask(epoch, self._rank_slice.training_positions(batch, self._rows))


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
