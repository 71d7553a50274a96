"""The two tasks of a worker in a balanced run: to measure rows, and to make a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlm_data_plugin.balancing.cost import Length
from vlm_data_plugin.errors import Outage, StreamError
from vlm_data_plugin.rows.attempts import RowAttempts
from vlm_data_plugin.rows.batch_builder import BatchBuilder, BatchResult, BatchTask
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import LoadOptions, Sample
from vlm_data_plugin.workers.task import Progress

_ROUGHLY = LoadOptions(decode=False, is_rough=True)


class MeasureTask(NamedTuple):
    """Positions whose lengths are wanted."""

    epoch: int
    positions: Sequence[int]
    ahead: BatchTask | None = None  # positions that will be measured later, whose downloads can start now


@dataclass(frozen=True)
class Measurer:
    """The pool's work, from a MeasureTask to the Length at each position, and from a BatchTask to its BatchResult.

    A row that is found unusable has the length of its substitute. Measuring stops no run and writes no ledger line:
    that is left to the step that loads the row.
    """

    batches: BatchBuilder

    def __call__(self, task: MeasureTask | BatchTask, progress: Progress) -> dict[int, Length] | BatchResult:
        if isinstance(task, BatchTask):
            return self.batches(task, progress)
        dataset = self.batches.dataset
        dataset.start_downloads(task.epoch, task.positions)
        if task.ahead:
            dataset.start_downloads(task.ahead.epoch, task.ahead.positions)
        with dataset.encoder.shortcuts():
            return {
                position: _length_of(_sample_at(dataset, task.epoch, position, index, progress), dataset)
                for index, position in enumerate(task.positions)
            }


def _sample_at(dataset: LazyDataset, epoch: int, position: int, index: int, progress: Progress) -> Sample | None:
    attempts = RowAttempts.in_training(dataset, epoch, position % len(dataset), _ROUGHLY, index)
    try:
        attempts.fill(progress)
    except Outage:
        raise
    except StreamError:
        return None
    return attempts.sample


def _length_of(sample: Sample | None, dataset: LazyDataset) -> Length:
    if sample is None:
        return Length(tokens=1, most=1, least=0)
    encoder = dataset.encoder

    def in_a_batch(longer_side: int) -> int:
        if not encoder.pads:
            return longer_side + sample.paired_tokens
        padded = longer_side + -longer_side % encoder.pad_multiple
        return 2 * padded if encoder.takes_pairs else padded

    doubt = len(sample.row.media)  # the text on both sides of a placeholder may merge when that is left out
    return Length(
        tokens=sample.tokens + sample.paired_tokens,
        most=in_a_batch(max(sample.tokens + doubt + encoder.added_tokens(sample.row), 1)),
        least=0 if sample.is_estimate else in_a_batch(sample.tokens - doubt),
        kinds=frozenset(media.kind for media in sample.row.media),
    )
