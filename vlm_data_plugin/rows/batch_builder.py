"""Makes one batch of training or evaluation."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vlm_data_plugin.errors import BadRow, Reason, StreamError
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.rows.attempts import RowAttempts, begin_attempt
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import LoadOptions, Sample
from vlm_data_plugin.sampling.permutation import permute
from vlm_data_plugin.types import Batch, Collate, Features, Outcome
from vlm_data_plugin.workers.task import NO_ATTEMPT, Progress

Arrange = Callable[[Sequence[RowAttempts]], list[Any]]  # makes the collator's input from filled positions

_COLLATING = NO_ATTEMPT - 1  # the id of the attempt to collate a whole batch
_FOR_EVALUATION = LoadOptions(transform=False)


class BatchTask(NamedTuple):
    """Positions for a worker to load."""

    epoch: int
    positions: Sequence[int]  # those past the end of the epoch are padding, and wrap round
    ahead: "BatchTask | None" = None  # a later task, whose downloads can start now


class BatchResult(NamedTuple):
    """What a worker sends back."""

    batch: Batch
    outcomes: list[Outcome]  # of the positions that are not padding


def features_of(filled: Sequence[RowAttempts]) -> list[Features]:
    return [copy.copy(attempts.sample.features) for attempts in filled if attempts.sample]  # copies: collators pop keys


@dataclass(frozen=True)
class BatchBuilder:
    """The pool's work, from a BatchTask to a BatchResult. There is always a batch, or else StreamError.

    An unusable row is replaced in training, and left out in evaluation.
    """

    dataset: LazyDataset
    collate: Collate
    training: bool

    def __call__(self, task: BatchTask, progress: Progress) -> BatchResult:
        if task.ahead:
            self.dataset.start_downloads(task.ahead.epoch, task.ahead.positions)
        rows = len(self.dataset)
        wanted = [self.attempts_at(task.epoch, position % rows, index) for index, position in enumerate(task.positions)]
        with self.dataset.encoder.shortcuts():
            batch = self.assemble(wanted, progress, may_leave_out=not self.training)
            if batch is None:
                batch = self.assemble([filler(self.dataset, index=len(wanted))], progress)
        pairs = zip(wanted, task.positions, strict=True)
        return BatchResult(batch, [attempts.outcome() for attempts, position in pairs if position < rows])

    def attempts_at(self, epoch: int, position: int, index: int) -> RowAttempts:
        if self.training:
            return RowAttempts.in_training(self.dataset, epoch, position, index=index)
        return RowAttempts(self.dataset, epoch, position, _FOR_EVALUATION, index=index)

    def assemble(
        self,
        wanted: Sequence[RowAttempts],
        progress: Progress,
        *,
        may_leave_out: bool = False,
        arrange: Arrange = features_of,
    ) -> Batch | None:
        """Fills and collates, again and again while the collator finds bad rows. None if all are left out."""

        def collate(filled: Sequence[RowAttempts], attempt_id: int) -> Batch:
            begin_attempt(progress, attempt_id)
            return checked_batch(self.dataset, self.collate, arrange(filled))

        attempt_id = _COLLATING
        while True:
            for attempts in wanted:
                attempts.fill(progress, wanted)
                if not attempts.sample and not may_leave_out:
                    attempts.give_up()
            filled = [attempts for attempts in wanted if attempts.sample]
            if not filled:
                return None
            try:
                return collate(filled, attempt_id)
            except BadRow as error:
                if _reject_culprits(filled, collate):
                    continue
                if attempt_id == NO_ATTEMPT:
                    raise self._cannot_share_a_batch(filled, error) from error
                attempt_id = NO_ATTEMPT  # the batch may only have been blamed for dead workers, so it gets one more try

    def _cannot_share_a_batch(self, filled: Sequence[RowAttempts], error: BadRow) -> StreamError:
        rows = "; ".join(str(self.dataset.locate(attempts.row)) for attempts in filled)
        return StreamError(
            f"These rows are each usable, but the trainer cannot put them in one batch: {rows}.\n"
            f"{error}\nA batch size of 1, with no packing, avoids this."
        )


def filler(dataset: LazyDataset, index: int = 0) -> RowAttempts:
    """Any usable row. Every rank must evaluate something, and the caller gives it no weight."""
    # In a scattered order, since the rows of a sorted file may be unusable for a long stretch.
    others = (dataset.sampler.row_at(0, 1 + permute(number, len(dataset) - 1, 0)) for number in range(len(dataset) - 1))
    return RowAttempts(dataset, 0, 0, _FOR_EVALUATION, substitutes=others, index=index)


def checked_batch(dataset: LazyDataset, collate: Collate, rows: list[Any]) -> Batch:
    """Raises BadRow if the collator fails, or if the encoder finds fault with its batch."""
    with blaming_the_row(Reason.REJECTED_BY_COLLATOR):
        batch = collate(rows)
    dataset.encoder.verify(batch)
    return batch


def collate_alone(dataset: LazyDataset, collate: Collate, sample: Sample) -> None:
    """Raises BadRow for a row that only the collator finds fault with."""
    is_unencoded = isinstance(sample.features, Mapping) and "messages" in sample.features  # as in ms-swift's generation
    if not is_unencoded:
        checked_batch(dataset, collate, [copy.copy(sample.features)])


def _reject_culprits(filled: Sequence[RowAttempts], collate: Callable[[Sequence[RowAttempts], int], Batch]) -> bool:
    """Collates each row alone. Whether any failed."""
    for attempts in filled:
        try:
            collate([attempts], attempts.attempt_id)
        except BadRow as error:
            attempts.reject(error)
    return any(attempts.sample is None for attempts in filled)
