"""A place in a batch, and the rows that are tried for it until one is usable."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from vlm_data_plugin.errors import LENGTH_REASONS, BadRow, OverlongRow, Reason, StreamError, UnusableRow
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import Sample
from vlm_data_plugin.rows.stats import commonest, is_too_many
from vlm_data_plugin.sampling.mixture import RowId
from vlm_data_plugin.types import LedgerEntry, Location, Outcome
from vlm_data_plugin.workers.worker import NO_ATTEMPT, FatalAttempt, Progress

_MOST_TRIES = 1000
_FEWEST_TRIES = 20


class RowAttempts:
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
        self.row = dataset.sampler.row_at(epoch, position)
        self.sample: Sample | None = None
        self.step = NO_ATTEMPT
        self.reserved = 0
        self._dataset = dataset
        self._candidates = itertools.chain([self.row], substitutes)
        self._steps = itertools.count(number * _MOST_TRIES)
        self._has_peers = has_peers
        self._faults: list[tuple[RowId, UnusableRow]] = []

    def fill(self, progress: Progress, load: Callable[..., Sample], batch: Iterable["RowAttempts"] = ()) -> None:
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
        config = self._dataset.configs[self.row.source]
        if isinstance(error, OverlongRow) and config.overflow == "error":
            raise StreamError(
                f"{self._dataset.locate(self.row)}: {error}\nRaise the length limit, or set overflow to fit or skip."
            )
        if error.reason == Reason.IO_ERROR and self._has_peers:
            raise StreamError(
                f"{self._dataset.locate(self.row)}: {error}\nRanks that share a batch cannot replace a row that only "
                "one of them failed to read. Resume once the storage is healthy."
            )
        self.sample, self.reserved = None, 0
        self._faults.append((self.row, type(error)(*error.args)))  # without the traceback, which holds pixels
        bad = sum(fault.reason not in LENGTH_REASONS for _, fault in self._faults)
        hopeless = bad >= _FEWEST_TRIES and is_too_many(bad, len(self._faults), config.max_bad_fraction)
        if hopeless or len(self._faults) >= _MOST_TRIES:
            self.give_up()

    def give_up(self) -> NoReturn:
        first = "".join(f"{self._dataset.locate(row)}: {error}\n" for row, error in self._faults[:1])
        reasons = commonest(Counter(error.reason for _, error in self._faults))
        remedy = "Repair the dataset."
        if lengths := [error.tokens for _, error in self._faults if error.tokens]:
            remedy = f"A length limit of {max(lengths):,} would keep the long ones whole."
        raise StreamError(f"{first}No usable row was found to take its place. Reasons: {reasons}. {remedy}")

    def outcome(self) -> Outcome:
        skipping = self._skipping()
        if not (sample := self.sample):
            return Outcome(self.position, 0, skipping)
        fitting = None
        if sample.changes:
            fitting = LedgerEntry(
                self._dataset.locate(self.row), "fitted", ", ".join(sample.changes), _facts_of(sample)
            )
        if fitting and skipping:
            fitting.facts["substitute_for"] = _pointer(skipping.where)
        return Outcome(
            self.position,
            sample.tokens,
            entry=skipping or fitting,
            prompt=sample.features.get("input_ids") if self._dataset.encoder.keeps_prompts else None,
            paired_tokens=sample.paired_tokens,
            text_tokens=sample.text_tokens,
            has_video_or_audio=any(media.kind != "image" for media in sample.row.media),
            substitute_entry=fitting if skipping else None,
            image_scales=[media.scale for media in sample.row.media if media.shape],
        )

    def _skipping(self) -> LedgerEntry | None:
        if not self._faults:
            return None
        row, error = self._faults[0]
        facts: dict[str, Any] = {"detail": error.detail, "media": error.media, "tokens_before": error.tokens}
        if self.sample:
            facts["substitute"] = _pointer(self._dataset.locate(self.row))
        return LedgerEntry(self._dataset.locate(row), "skipped", error.reason, facts)


def _pointer(where: Location) -> dict[str, Any]:
    return {"source": where.source, "row": where.row}


def _facts_of(sample: Sample) -> dict[str, Any]:
    sizes = []
    for media in sample.row.media:
        if media.shape and media.target:
            axes = 3 if media.kind == "video" else 2
            change = {"before": media.shape[:axes], "after": media.target[:axes], "scale": round(media.scale, 2)}
            sizes.append({media.kind: media.number, **change})
    return {
        "tokens_before": sample.tokens_before,
        "tokens_after": sample.tokens,
        "sizes": sizes or None,
        "answer_cut": sample.is_answer_cut or None,
        "media_dropped": sample.media_dropped or None,
    }


def begin(progress: Progress, step: int) -> None:
    try:
        progress.begin(step)
    except FatalAttempt as cause:
        raise BadRow(Reason.KILLS_WORKERS, f"workers keep ending while they load it. The last {cause}.") from None
