"""Makes one batch: the work of a worker. A row that fails is replaced in training, and left out in evaluation."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from vlm_data_plugin.errors import BadRow, Reason, StreamError
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.rows.attempts import RowAttempts, begin
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.types import Collate, Features, Outcome
from vlm_data_plugin.workers.worker import NO_ATTEMPT, Progress

_COLLATING = NO_ATTEMPT - 1

ROWS_PER_TASK = 32


class BatchTask(NamedTuple):
    epoch: int
    positions: Sequence[int]  # those past the end of the epoch are padding, and wrap round
    ahead: "BatchTask | None" = None  # a later one, whose downloads can start now


def looking_ahead(orders: Iterable[BatchTask], workers: int) -> Iterator[BatchTask]:
    """Each order names one that lies beyond those that the other workers are on."""
    now, later = itertools.tee(orders)
    pairs = itertools.zip_longest(now, itertools.islice(later, 2 * workers + 4, None))
    return (order._replace(ahead=ahead) for order, ahead in pairs)


class BatchResult(NamedTuple):
    batch: Any
    outcomes: list[Outcome]  # of the positions that are not padding


@dataclass(frozen=True)
class BatchBuilder:
    dataset: LazyDataset
    collate: Collate
    training: bool
    has_peers: bool = False  # other ranks must get the very same batch

    def __call__(self, order: BatchTask, progress: Progress) -> BatchResult:
        if order.ahead:
            self.dataset.prefetch(order.ahead.epoch, order.ahead.positions)
        rows = len(self.dataset)
        slots = [self.open(order.epoch, position % rows, number) for number, position in enumerate(order.positions)]
        with self.dataset.encoder.shortcuts():
            batch = self.assemble(slots, progress, partial(self._fill, slots, progress))
            if batch is None:
                batch = self._filler(len(slots), progress)
        real = [slot for slot, position in zip(slots, order.positions, strict=True) if position < rows]
        return BatchResult(batch, [slot.outcome() for slot in real])

    def open(self, epoch: int, position: int, number: int) -> RowAttempts:
        substitutes = self.dataset.sampler.substitutes(epoch, position) if self.training else ()
        return RowAttempts(self.dataset, epoch, position, number, substitutes=substitutes, has_peers=self.has_peers)

    def assemble(
        self,
        slots: Sequence[RowAttempts],
        progress: Progress,
        fill: Callable[[RowAttempts], None],
        arrange: Callable[[Sequence[RowAttempts]], list[Any]] | None = None,
    ) -> Any:
        """None if no slot has a usable row. `arrange` makes the collator's input from filled slots."""
        step, collate = _COLLATING, partial(self._collate, progress, arrange or features_of)
        while True:
            for slot in slots:
                fill(slot)
            if not (filled := [slot for slot in slots if slot.sample]):
                return None
            try:
                return collate(filled, step)
            except BadRow as error:
                if not _reject_culprits(filled, collate) and step == NO_ATTEMPT:
                    rows = "; ".join(str(self.dataset.locate(slot.row)) for slot in filled)
                    raise StreamError(
                        f"These rows are each usable, but the trainer cannot put them in one batch: {rows}.\n"
                        f"{error}\nA batch size of 1, with no packing, avoids this."
                    ) from error
                step = NO_ATTEMPT if all(slot.sample for slot in filled) else step

    def _fill(self, slots: Sequence[RowAttempts], progress: Progress, slot: RowAttempts) -> None:
        slot.fill(progress, self.dataset.load, slots)
        if self.training and not slot.sample:
            slot.give_up()

    def _filler(self, number: int, progress: Progress) -> Any:
        """Every rank must run the model on something. The caller gives this batch no weight."""
        others = (self.dataset.sampler.row_at(0, position) for position in range(1, len(self.dataset)))
        slot = RowAttempts(self.dataset, 0, 0, number, substitutes=others)
        batch = self.assemble([slot], progress, partial(self._fill, [], progress))
        return slot.give_up() if batch is None else batch

    def _collate(
        self,
        progress: Progress,
        arrange: Callable[[Sequence[RowAttempts]], list[Any]],
        slots: Sequence[RowAttempts],
        step: int,
    ) -> Any:
        begin(progress, step)
        return checked_batch(self.dataset, self.collate, arrange(slots))


def features_of(slots: Sequence[RowAttempts]) -> list[Features]:
    return [dict(slot.sample.features) for slot in slots if slot.sample]  # copies, since collators pop keys


def checked_batch(dataset: LazyDataset, collate: Collate, rows: list[Any]) -> Any:
    with blaming_the_row(Reason.REJECTED_BY_COLLATOR):
        batch = collate(rows)
    dataset.encoder.verify(batch)
    return batch


def _reject_culprits(slots: Sequence[RowAttempts], collate: Callable[[Sequence[RowAttempts], int], Any]) -> bool:
    for slot in slots:
        try:
            collate([slot], slot.step)
        except BadRow as error:
            slot.reject(error)
    return not all(slot.sample for slot in slots)
