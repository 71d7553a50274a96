"""A place in a batch, and the rows that are tried for it until one is usable."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NoReturn

from vlm_data_plugin.errors import BadRow, OverlongRow, StreamError, UnusableRow
from vlm_data_plugin.order.schedule import RowId
from vlm_data_plugin.pipeline.dataset import LazyDataset
from vlm_data_plugin.pipeline.ledger import Note, Outcome
from vlm_data_plugin.pipeline.sample import Sample
from vlm_data_plugin.pipeline.tally import commonest, is_too_many
from vlm_data_plugin.pool.worker import NO_STEP, DeadlyStep, Progress
from vlm_data_plugin.storage.retries import UNREADABLE

_MOST_TRIES = 1000
_FEWEST_TRIES = 20


class Slot:
    def __init__(
        self,
        dataset: LazyDataset,
        epoch: int,
        position: int,
        number: int,
        *,
        substitutes: Iterable[RowId] = (),
        has_peers: bool = False,
    ) -> None:
        """`number` tells it from the other slots of its task. With `has_peers`, other ranks must get the same row."""
        self.epoch, self.position = epoch, position
        self.row = dataset.schedule.row_at(epoch, position)
        self.sample: Sample | None = None
        self.step = NO_STEP
        self.reserved = 0
        self._dataset = dataset
        self._candidates = itertools.chain([self.row], substitutes)
        self._steps = itertools.count(number * _MOST_TRIES)
        self._has_peers = has_peers
        self._faults: list[tuple[RowId, UnusableRow]] = []

    def fill(self, progress: Progress, load: Callable[..., Sample], batch: Iterable["Slot"] = ()) -> None:
        """`load` has the signature of `LazyDataset.load`. The slot stays empty if no candidate is usable.

        The memory that it asks for includes what the other slots of `batch` hold.
        """

        def reserve(size: int) -> None:
            self.reserved = size
            progress.reserve(size + sum(other.reserved for other in batch if other is not self))

        while not self.sample and (row := next(self._candidates, None)):
            self.row, self.step = row, next(self._steps)
            try:
                begin(progress, self.step)
                self.sample = load(row, self.epoch, self.position, reserve)
            except UnusableRow as error:
                self.reject(error)

    def reject(self, error: UnusableRow) -> None:
        config = self._dataset.config
        if isinstance(error, OverlongRow) and config.overflow == "error":
            raise StreamError(
                f"{self._dataset.locate(self.row)}: {error}\nRaise the length limit, or set overflow to fit or skip."
            )
        if error.reason == UNREADABLE and self._has_peers:
            raise StreamError(
                f"{self._dataset.locate(self.row)}: {error}\nRanks that share a batch cannot replace a row that only "
                "one of them failed to read. Resume once the storage is healthy."
            )
        self.sample, self.reserved = None, 0
        self._faults.append((self.row, type(error)(*error.args)))  # without the traceback, which holds pixels
        bad = sum(fault.reason != "too long" for _, fault in self._faults)
        hopeless = bad >= _FEWEST_TRIES and is_too_many(bad, len(self._faults), config.max_bad_fraction)
        if hopeless or len(self._faults) >= _MOST_TRIES:
            self.give_up()

    def give_up(self) -> NoReturn:
        first = "".join(f"{self._dataset.locate(row)}: {error}\n" for row, error in self._faults[:1])
        reasons = commonest(Counter(error.reason for _, error in self._faults))
        raise StreamError(f"{first}No usable row was found to take its place. Reasons: {reasons}. Repair the dataset.")

    def outcome(self) -> Outcome:
        if not (sample := self.sample):
            return Outcome(self.position, 0, self._note())
        prompt = sample.features.get("input_ids") if self._dataset.encoder.keeps_prompts else None
        has_clips = any(media.kind != "image" for media in sample.row.media)
        return Outcome(
            self.position, sample.tokens, self._note(), prompt, sample.paired_tokens, sample.text_tokens, has_clips
        )

    def _note(self) -> Note | None:
        sample, locate = self.sample, self._dataset.locate
        if self._faults:
            row, error = self._faults[0]
            details = {"detail": error.detail, "media": error.media, "tokens_before": error.tokens}
            note = Note(locate(row), "skipped", error.reason, details)
            if sample:
                substitute = locate(self.row)
                note.facts["substitute"] = {"source": substitute.source, "row": substitute.row}
            return note
        if sample and sample.changes:
            facts = {"tokens_before": sample.tokens_before, "tokens_after": sample.tokens}
            return Note(locate(self.row), "fitted", ", ".join(sample.changes), facts)
        return None


def begin(progress: Progress, step: int) -> None:
    try:
        progress.begin(step)
    except DeadlyStep as cause:
        raise BadRow("kills workers", f"workers keep ending while they load it. The last {cause}.") from None
