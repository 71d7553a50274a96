"""Loads rows one by one, with no batch: to measure them, check them, or hand them to a user's function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.rows.attempts import RowAttempts
from vlm_data_plugin.rows.batch_builder import BatchTask
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import LoadOptions, Sample
from vlm_data_plugin.types import Outcome
from vlm_data_plugin.workers.task import Progress

ROWS_PER_TASK = 32


class Visit(NamedTuple):
    """What became of one position, and what the visitor's function made of its row."""

    outcome: Outcome
    result: Any  # None if no row was usable


@dataclass(frozen=True)
class RowVisitor:
    """The pool's work, from a BatchTask to a Visit for each position. `function` rejects a row by raising BadRow."""

    dataset: LazyDataset
    function: Callable[[Sample], Any] = lambda sample: None
    options: LoadOptions = field(default_factory=LoadOptions)
    substitutes: bool = False  # whether an unusable row gives way to another, as in training

    @classmethod
    def measuring(cls, dataset: LazyDataset) -> "RowVisitor":
        """For the lengths alone, which take no decoding of images."""
        return cls(dataset, options=LoadOptions(decode=False))

    def __call__(self, task: BatchTask, progress: Progress) -> list[Visit]:
        self.dataset.start_downloads(task.epoch, task.positions)
        with self.dataset.encoder.shortcuts():
            return [self._visit(task.epoch, position, i, progress) for i, position in enumerate(task.positions)]

    def _visit(self, epoch: int, position: int, index: int, progress: Progress) -> Visit:
        start = RowAttempts.in_training if self.substitutes else RowAttempts
        attempts = start(self.dataset, epoch, position, self.options, index=index)
        while True:
            attempts.fill(progress)
            try:
                result = self.function(attempts.sample) if attempts.sample else None
                return Visit(attempts.outcome(), result)
            except BadRow as fault:
                attempts.reject(fault)
