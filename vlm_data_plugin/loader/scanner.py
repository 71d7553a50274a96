"""Visits rows one by one, with no batches: to measure them, check them or count their tokens."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.rows.attempts import RowAttempts
from vlm_data_plugin.rows.batch_builder import ROWS_PER_TASK, BatchTask
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import Sample
from vlm_data_plugin.types import Outcome
from vlm_data_plugin.workers.worker import Progress

Finding = tuple[Outcome, Any]  # with what `visit` made of the row, or None


@dataclass(frozen=True)
class Surveyor:
    dataset: LazyDataset
    load: Callable[..., Sample]  # the dataset's `load` or `measure`
    visit: Callable[[Sample], Any] = lambda sample: None  # may raise BadRow
    replaces: bool = False  # whether an unusable row gives way to its substitute, as in training
    has_peers: bool = False

    def __call__(self, order: BatchTask, progress: Progress) -> list[Finding]:
        self.dataset.prefetch(order.epoch, order.positions)
        with self.dataset.encoder.shortcuts():
            return [self._find(order.epoch, position, i, progress) for i, position in enumerate(order.positions)]

    def findings(self, positions: Sequence[int], workers: int, epoch: int = 0) -> Iterator[Finding]:
        """In order, from a pool of its own."""
        size = min(max(len(positions) // (4 * workers), 1), ROWS_PER_TASK)
        with contextlib.closing(Prefetcher(self.dataset, self, workers=workers, name="Reading rows")) as feed:
            feed.start(BatchTask(epoch, positions[start : start + size]) for start in range(0, len(positions), size))
            for found in iter(feed.take, None):
                yield from found

    def _find(self, epoch: int, position: int, number: int, progress: Progress) -> Finding:
        substitutes = self.dataset.sampler.substitutes(epoch, position) if self.replaces else ()
        slot = RowAttempts(self.dataset, epoch, position, number, substitutes=substitutes, has_peers=self.has_peers)
        while True:
            slot.fill(progress, self.load)
            try:
                result = self.visit(slot.sample) if slot.sample else None
                return slot.outcome(), result
            except BadRow as error:
                slot.reject(error)
