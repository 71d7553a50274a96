"""Makes one batch: the work of a worker. A row that fails is replaced in training, and left out in evaluation."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vlm_data_plugin.errors import BadRow, OverlongRow, StreamError, UnusableRow
from vlm_data_plugin.order.schedule import RowId
from vlm_data_plugin.pipeline.dataset import LazyDataset
from vlm_data_plugin.pipeline.encoder import Features, blaming_the_row
from vlm_data_plugin.pipeline.ledger import Note, Outcome
from vlm_data_plugin.pipeline.sample import Sample
from vlm_data_plugin.pipeline.tally import commonest, is_too_many
from vlm_data_plugin.pool.worker import NO_STEP, DeadlyStep, Progress
from vlm_data_plugin.storage.retries import UNREADABLE

Collate = Callable[[list[Features]], Any]

_MOST_TRIES = 1000
_FEWEST_TRIES = 20
_COLLATING = NO_STEP - 1


class Order(NamedTuple):
    epoch: int
    positions: range  # those past the end of the epoch are padding, and wrap round
    ahead: "Order | None" = None  # a later one, whose downloads can start now


def looking_ahead(orders: Iterable[Order], workers: int) -> Iterator[Order]:
    """Each order names one that lies beyond those that the other workers are on."""
    now, later = itertools.tee(orders)
    pairs = itertools.zip_longest(now, itertools.islice(later, 2 * workers + 4, None))
    return (order._replace(ahead=ahead) for order, ahead in pairs)


class Delivery(NamedTuple):
    batch: Any
    outcomes: list[Outcome]  # of the positions that are not padding


@dataclass
class _Slot:
    """A place in a batch, and the rows that are tried for it."""

    epoch: int
    position: int
    steps: Iterator[int]
    candidates: Iterator[RowId]
    row: RowId | None = None
    step: int = NO_STEP
    sample: Sample | None = None
    reserved: int = 0
    faults: list[tuple[RowId, UnusableRow]] = field(default_factory=list)


@dataclass(frozen=True)
class BatchMaker:
    dataset: LazyDataset
    collate: Collate
    training: bool
    has_peers: bool = False  # other ranks must get the very same batch

    def __call__(self, order: Order, progress: Progress) -> Delivery:
        if order.ahead:
            self.dataset.prefetch(order.ahead.epoch, order.ahead.positions)
        with self.dataset.encoder.shortcuts():
            return self._make(order, progress)

    def _make(self, order: Order, progress: Progress) -> Delivery:
        slots = [self._open(order.epoch, position, number) for number, position in enumerate(order.positions)]
        batch = self._assemble(slots, progress)
        if batch is None:
            # Every rank must run the model on something. The caller gives this batch no weight.
            rows = (self.dataset.schedule.row_at(0, position) for position in range(len(self.dataset)))
            batch = self._assemble([_Slot(0, 0, itertools.count(len(slots) * _MOST_TRIES), rows)], progress)
        if batch is None:
            self._give_up(slots[0].faults if slots else [])
        real = [slot for slot, position in zip(slots, order.positions, strict=True) if position < len(self.dataset)]
        return Delivery(batch, [self._outcome(slot) for slot in real])

    def _open(self, epoch: int, position: int, number: int) -> _Slot:
        schedule = self.dataset.schedule
        position %= len(schedule)
        substitutes = schedule.substitutes(epoch, position) if self.training else ()
        candidates = itertools.chain([schedule.row_at(epoch, position)], substitutes)
        return _Slot(epoch, position, itertools.count(number * _MOST_TRIES), candidates)

    def _assemble(self, slots: Sequence[_Slot], progress: Progress) -> Any:
        """None if no slot has a usable row."""
        step = _COLLATING
        while True:
            for slot in slots:
                self._fill(slot, progress, sum(other.reserved for other in slots if other is not slot))
            if not (filled := [slot for slot in slots if slot.sample]):
                return None
            try:
                return self._collate(filled, progress, step)
            except BadRow as error:
                if not self._reject_culprits(filled, progress) and step == NO_STEP:
                    rows = "; ".join(str(self.dataset.locate(slot.row)) for slot in filled if slot.row)
                    raise StreamError(
                        f"These rows are each usable, but the trainer cannot put them in one batch: {rows}.\n"
                        f"{error}\nA batch size of 1 avoids this."
                    ) from error
                step = NO_STEP if all(slot.sample for slot in filled) else step

    def _fill(self, slot: _Slot, progress: Progress, reserved_by_others: int) -> None:
        def reserve(size: int) -> None:
            slot.reserved = size
            progress.reserve(reserved_by_others + size)

        while not slot.sample and (row := next(slot.candidates, None)):
            slot.row, slot.step = row, next(slot.steps)
            try:
                _begin(progress, slot.step)
                slot.sample = self.dataset.load(row, slot.epoch, slot.position, reserve)
            except UnusableRow as error:
                self._reject(slot, error)
        if self.training and not slot.sample:
            self._give_up(slot.faults)

    def _collate(self, slots: Sequence[_Slot], progress: Progress, step: int) -> Any:
        _begin(progress, step)
        with blaming_the_row("rejected by the collator"):
            batch = self.collate([dict(slot.sample.features) for slot in slots if slot.sample])  # collators pop keys
        self.dataset.encoder.verify(batch)
        return batch

    def _reject_culprits(self, slots: Sequence[_Slot], progress: Progress) -> bool:
        for slot in slots:
            try:
                self._collate([slot], progress, slot.step)
            except BadRow as error:
                self._reject(slot, error)
        return not all(slot.sample for slot in slots)

    def _reject(self, slot: _Slot, error: UnusableRow) -> None:
        assert slot.row
        config = self.dataset.config
        if isinstance(error, OverlongRow) and config.overflow == "error":
            raise StreamError(
                f"{self.dataset.locate(slot.row)}: {error}\nRaise the length limit, or set overflow to fit or skip."
            )
        if error.reason == UNREADABLE and self.has_peers:
            raise StreamError(
                f"{self.dataset.locate(slot.row)}: {error}\nRanks that share a batch cannot replace a row that only "
                "one of them failed to read. Resume once the storage is healthy."
            )
        slot.sample, slot.reserved = None, 0
        slot.faults.append((slot.row, type(error)(*error.args)))  # without the traceback, which holds pixels
        bad = sum(fault.reason != "too long" for _, fault in slot.faults)
        hopeless = bad >= _FEWEST_TRIES and is_too_many(bad, len(slot.faults), config.max_bad_fraction)
        if hopeless or len(slot.faults) >= _MOST_TRIES:
            self._give_up(slot.faults)

    def _give_up(self, faults: Sequence[tuple[RowId, UnusableRow]]) -> None:
        first = "".join(f"{self.dataset.locate(row)}: {error}\n" for row, error in faults[:1])
        reasons = commonest(Counter(error.reason for _, error in faults))
        raise StreamError(f"{first}No usable row was found to take its place. Reasons: {reasons}. Repair the dataset.")

    def _outcome(self, slot: _Slot) -> Outcome:
        sample, locate = slot.sample, self.dataset.locate
        note = None
        if slot.faults:
            row, error = slot.faults[0]
            note = Note(locate(row), "skipped", error.reason, {"detail": error.detail, "media": error.media})
            if sample and slot.row:
                substitute = locate(slot.row)
                note.facts["substitute"] = {"source": substitute.source, "row": substitute.row}
        elif sample and sample.changes and slot.row:
            facts = {"tokens_before": sample.tokens_before, "tokens_after": sample.tokens}
            note = Note(locate(slot.row), "fitted", ", ".join(sample.changes), facts)
        prompt = sample.features.get("input_ids") if sample and self.dataset.encoder.keeps_prompts else None
        return Outcome(slot.position, sample.tokens if sample else 0, note, prompt)


def _begin(progress: Progress, step: int) -> None:
    try:
        progress.begin(step)
    except DeadlyStep as cause:
        raise BadRow("kills workers", f"workers keep ending while they load it. The last {cause}.") from None
