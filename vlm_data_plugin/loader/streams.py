"""The batches of one rank, by their number. They are numbered through the whole run, from 0."""

from vlm_data_plugin.balancing.planner import SortedWindow
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.log import logger
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.rows.batch_builder import BatchResult, BatchTask
from vlm_data_plugin.sampling.rank_slice import RankSlice


class BatchStream:
    """Gives any batch that is asked for, and prefetches those after it. So nothing drains between epochs."""

    window: Window | None = None  # of a packed run, after the latest batch that was taken
    sorted_window: SortedWindow | None = None  # of a run that groups by length, at the latest step that was begun

    def __init__(self, prefetcher: Prefetcher, rank_slice: RankSlice, rows: int) -> None:
        self._prefetcher = prefetcher
        self._rank_slice = rank_slice
        self._rows = rows
        self._expected: int | None = None  # the batch that the prefetcher will give next

    def __len__(self) -> int:
        """The batches of one epoch."""
        return self._rank_slice.batch_count(self._rows)

    def begin_step(self, number: int, end: int, ranks: Ranks) -> str | None:
        """Comes before the batches from `number` to the end of its step are taken. All of `ranks` must call it.

        It returns a digest of the step's plan, or None if a rank has failed or is elsewhere, so that there is none.
        """
        return ""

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
