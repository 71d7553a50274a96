"""One position of an epoch, and the rows that are tried for it until one is usable."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from vlm_data_plugin.errors import BadRow, Reason, StreamError, UnusableRow
from vlm_data_plugin.log import logger
from vlm_data_plugin.rows import policy
from vlm_data_plugin.rows.row_loader import LoadOptions, Sample
from vlm_data_plugin.rows.stats import commonest
from vlm_data_plugin.sampling.mixture import RowId
from vlm_data_plugin.types import LedgerEntry, Location, Outcome
from vlm_data_plugin.workers.task import NO_ATTEMPT, FatalAttempt, Progress

if TYPE_CHECKING:
    from vlm_data_plugin.rows.dataset import LazyDataset

_FOR_FEATURES = LoadOptions()


class RowAttempts:
    """Tries the row at a position, and then any `substitutes`, under the rules of `policy`.

    `fill` leaves the first usable row in `sample`. If a later stage finds fault with it, `reject` it and fill again.
    Both raise StreamError when the run has to stop. `outcome` is what the rank is told.
    """

    def __init__(
        self,
        dataset: "LazyDataset",
        epoch: int,
        position: int,
        options: LoadOptions = _FOR_FEATURES,
        *,
        substitutes: Iterable[RowId] = (),
        last_resort: Iterable[RowId] = (),
        index: int = 0,
    ) -> None:
        """`last_resort` is searched if `substitutes` are hopeless. `index` is its place among those of its task."""
        self.epoch = epoch
        self.position = position
        self.row = dataset.sampler.row_at(epoch, position)  # the latest that was tried
        self.attempt_id = NO_ATTEMPT
        self.sample: Sample | None = None
        self._dataset = dataset
        self._options = options
        self._candidates: Iterator[RowId] = itertools.chain([self.row], substitutes)
        self._last_resort = iter(last_resort)
        self._attempt_ids = itertools.count(index * 2 * policy.MOST_ATTEMPTS)
        self._own_row = self.row
        self._faults: list[UnusableRow] = []  # that of its own row comes first
        self._search_start = 0  # in `_faults`
        self._reserved_bytes = 0

    @classmethod
    def in_training(
        cls, dataset: "LazyDataset", epoch: int, position: int, options: LoadOptions = _FOR_FEATURES, index: int = 0
    ) -> "RowAttempts":
        """With substitutes from its own dataset, and for a small dataset from the others too."""
        substitutes = dataset.sampler.substitutes(epoch, position)
        last_resort = _rows_to_borrow(dataset, epoch, position)
        return cls(dataset, epoch, position, options, substitutes=substitutes, last_resort=last_resort, index=index)

    def fill(self, progress: Progress, batch: Iterable["RowAttempts"] = ()) -> None:
        """`sample` stays None if no candidate is usable. The memory that it asks for includes what `batch` holds."""

        def reserve(size: int) -> None:
            self._reserved_bytes = size
            progress.reserve(size + sum(other._reserved_bytes for other in batch if other is not self))

        while self.sample is None:
            row = self._next_candidate()
            if row is None:
                return
            self.row, self.attempt_id = row, next(self._attempt_ids)
            try:
                begin_attempt(progress, self.attempt_id)
                self.sample = self._dataset.load(
                    row, self.epoch, self.position, replace(self._options, reserve=reserve)
                )
            except UnusableRow as fault:
                self.reject(fault)

    def reject(self, fault: UnusableRow) -> None:
        """Gives up the row that was tried last."""
        config = self._dataset.configs[self.row.component]
        self._trace(f"is unusable: {fault}")
        remedy = policy.why_row_stops_the_run(fault, config)
        if remedy:
            raise StreamError(f"{self._dataset.locate(self.row)}: {fault}\n{remedy}")
        self.sample, self._reserved_bytes = None, 0
        self._faults.append(type(fault)(*fault.args))  # without the traceback, which holds pixels
        is_hopeless = policy.is_search_hopeless(self._faults[self._search_start :], config.max_bad_fraction)
        if is_hopeless and not self._turn_to_last_resort():
            self.give_up()

    def give_up(self) -> NoReturn:
        """For a position that must not stay empty, and has."""
        reasons = commonest(Counter(fault.reason for fault in self._faults))
        lengths = [fault.tokens for fault in self._faults if fault.tokens]
        remedy = "Repair the dataset."
        if all(fault.reason == Reason.REJECTED_BY_COLLATOR for fault in self._faults):
            remedy = "The collator fails on every row, so look for the fault there."
        if lengths:
            remedy = f"A length limit of {max(lengths):,} would keep the long ones whole."
        raise StreamError(
            f"{self._dataset.locate(self._own_row)}: {self._faults[0]}\n"
            f"No usable row was found to take its place. Reasons: {reasons}. {remedy}"
        )

    def outcome(self) -> Outcome:
        sample, skipped = self.sample, self._skipped_entry()
        if sample is None:
            return Outcome(self.position, 0, skipped)
        own, fitted = self._dataset.components[self._own_row.component], None
        if sample.changes:
            facts = _fitting_facts(sample)
            self._trace(f"went from {sample.tokens_before:,} to {sample.tokens:,} tokens: {', '.join(sample.changes)}.")
            if skipped:
                facts["substitute_for"] = _pointer(skipped.where)
            fitted = LedgerEntry(self._dataset.locate(self.row), "fitted", ", ".join(sample.changes), facts)
        return Outcome(
            self.position,
            sample.tokens,
            entry=skipped or fitted,
            prompt=sample.features.get("input_ids") if self._dataset.encoder.keeps_prompts else None,
            paired_tokens=sample.paired_tokens,
            text_tokens=sample.text_tokens,
            has_video_or_audio=any(media.kind != "image" for media in sample.row.media),
            substitute_entry=fitted if skipped else None,
            image_scales=[media.scale for media in sample.row.media if media.shape],
            unusable_dataset=own.name if self._search_start else None,
        )

    def _trace(self, what: str) -> None:
        if logger.isEnabledFor(logging.DEBUG):  # locating a row reads its file
            logger.debug(
                "Epoch %d, position %d: %s %s", self.epoch, self.position, self._dataset.locate(self.row), what
            )

    def _next_candidate(self) -> RowId | None:
        row = next(self._candidates, None)
        if row is None and self._turn_to_last_resort():
            row = next(self._candidates)
        return row

    def _turn_to_last_resort(self) -> bool:
        """False if there is none, or if it has been tried."""
        first = None if self._search_start else next(self._last_resort, None)
        if first is None:
            return False
        self._candidates = itertools.chain([first], self._last_resort)
        self._search_start = len(self._faults)
        return True

    def _skipped_entry(self) -> LedgerEntry | None:
        """Only for the position's own row. A bad substitute gets its line when its own turn comes."""
        if not self._faults:
            return None
        fault = self._faults[0]
        facts: dict[str, Any] = {"detail": fault.detail, "media": fault.media, "tokens_before": fault.tokens}
        if self.sample:
            facts["substitute"] = _pointer(self._dataset.locate(self.row))
        return LedgerEntry(self._dataset.locate(self._own_row), "skipped", fault.reason, facts)


def begin_attempt(progress: Progress, attempt_id: int) -> None:
    """Raises BadRow if this attempt has ended workers before."""
    try:
        progress.begin(attempt_id)
    except FatalAttempt as cause:
        raise BadRow(Reason.KILLS_WORKERS, f"workers keep ending while they load it. The last {cause}.") from None


def _rows_to_borrow(dataset: "LazyDataset", epoch: int, position: int) -> Iterator[RowId]:
    sampler = dataset.sampler
    share = sampler.rows_per_epoch[sampler.row_at(epoch, position).component] / len(sampler)
    if policy.may_borrow_substitutes(share, dataset.config.max_bad_fraction):
        yield from sampler.rows_of_others(epoch, position)


def _pointer(where: Location) -> dict[str, Any]:
    return {"source": where.source, "row": where.row}


def _fitting_facts(sample: Sample) -> dict[str, Any]:
    """The ledger leaves out those that are None."""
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
