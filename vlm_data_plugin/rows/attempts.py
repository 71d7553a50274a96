"""One position of an epoch, and the rows that are tried for it until one is usable."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from vlm_data_plugin.errors import BadRow, Reason, StreamError, UnusableRow
from vlm_data_plugin.log import logger
from vlm_data_plugin.rows.policy import MOST_ATTEMPTS
from vlm_data_plugin.rows.row_loader import LoadOptions, Sample
from vlm_data_plugin.sampling.mixture import RowId
from vlm_data_plugin.types import Draw, LedgerEntry, Location, Outcome
from vlm_data_plugin.workers.task import NO_ATTEMPT, FatalAttempt, Progress

if TYPE_CHECKING:
    from vlm_data_plugin.rows.dataset import LazyDataset

_FOR_FEATURES = LoadOptions()


class RowAttempts:
    """Tries the row at a position, and then any `substitutes`, under its dataset's `Policy`.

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
        row: RowId | None = None,
        substitutes: Iterable[RowId] = (),
        index: int = 0,
    ) -> None:
        """`row` takes the place of the one that the position has. `index` is its number among those of its task."""
        self.epoch = epoch
        self.position = position
        self.row = row or dataset.sampler.row_at(epoch, position)  # the latest that was tried
        self.attempt_id = NO_ATTEMPT
        self.sample: Sample | None = None
        self._dataset = dataset
        self._options = options
        self._candidates: Iterator[RowId] = itertools.chain([self.row], substitutes)
        self._attempt_ids = itertools.count(index * MOST_ATTEMPTS)
        self._own_row = self.row
        self._faults: list[tuple[RowId, UnusableRow]] = []  # that of its own row comes first
        self._reserved_bytes = 0

    @classmethod
    def at(
        cls,
        dataset: "LazyDataset",
        draw: Draw,
        options: LoadOptions = _FOR_FEATURES,
        substitutes: bool = False,
        index: int = 0,
    ) -> "RowAttempts":
        """Returns the attempts for a draw. Any substitutes come from the row's own dataset."""
        epoch, position = draw.epoch, draw.position % len(dataset)
        others = dataset.sampler.substitutes(epoch, position) if substitutes else ()
        return cls(dataset, epoch, position, options, substitutes=others, index=index)

    def fill(self, progress: Progress, batch: Iterable["RowAttempts"] = ()) -> None:
        """`sample` stays None if no candidate is usable. The memory that it asks for includes what `batch` holds."""

        def reserve(size: int) -> None:
            self._reserved_bytes = size
            progress.reserve(size + sum(other._reserved_bytes for other in batch if other is not self))

        while self.sample is None:
            row = next(self._candidates, None)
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
        policy = self._dataset.policies[self.row.component]
        self._trace(f"is unusable: {fault}")
        if policy.stops_at(fault):
            raise StreamError(policy.describe_long_row(self._dataset.locate(self.row), fault))
        self.sample, self._reserved_bytes = None, 0
        self._faults.append((self.row, type(fault)(*fault.args)))  # without the traceback, which holds pixels
        if policy.is_search_hopeless([fault for _, fault in self._faults]):
            self.give_up()

    def give_up(self) -> NoReturn:
        """For a position that must not stay empty, and has."""
        policy, faults = self._dataset.policies[self._own_row.component], [fault for _, fault in self._faults]
        raise StreamError(policy.describe_failed_search(self._dataset.locate(self._own_row), faults))

    def outcome(self) -> Outcome:
        name = self._dataset.components[self._own_row.component].name
        skips = [_skipped_entry(self._dataset.locate(row), fault) for row, fault in self._faults]
        sample, skipped, fitted = self.sample, next(iter(skips), None), None
        if sample is None:
            return Outcome(name, self.position, 0, skipped, failed_substitutes=skips[1:])
        if skipped:
            skipped.facts["substitute"] = _pointer(self._dataset.locate(self.row))
        if sample.changes:
            facts = _fitting_facts(sample)
            self._trace(f"went from {sample.tokens_before:,} to {sample.tokens:,} tokens: {', '.join(sample.changes)}.")
            if skipped:
                facts["substitute_for"] = _pointer(skipped.where)
            fitted = LedgerEntry(self._dataset.locate(self.row), "fitted", ", ".join(sample.changes), facts)
        return Outcome(
            name,
            self.position,
            sample.tokens,
            entry=skipped or fitted,
            prompt=sample.features.get("input_ids") if self._dataset.encoder.keeps_prompts else None,
            other_tokens=sample.other_tokens,
            text_tokens=sample.text_tokens,
            kinds=frozenset(media.kind for media in sample.row.media),
            substitute_entry=fitted if skipped else None,
            image_scales=[media.scale for media in sample.row.media if media.shape],
            failed_substitutes=skips[1:],
        )

    def _trace(self, what: str) -> None:
        if logger.isEnabledFor(logging.DEBUG):  # locating a row reads its file
            logger.debug(
                "Epoch %d, position %d: %s %s", self.epoch, self.position, self._dataset.locate(self.row), what
            )


def begin_attempt(progress: Progress, attempt_id: int) -> None:
    """Raises BadRow if this attempt has ended workers before."""
    try:
        progress.begin(attempt_id)
    except FatalAttempt as cause:
        raise BadRow(Reason.KILLS_WORKERS, f"workers keep ending while they load it. The last {cause}.") from None


def _skipped_entry(where: Location, fault: UnusableRow) -> LedgerEntry:
    facts = {"detail": fault.detail, "media": fault.media, "tokens_before": fault.tokens}
    return LedgerEntry(where, "skipped", fault.reason, facts)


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
        "answer_cut": Reason.ANSWER_CUT in sample.changes or None,
        "detail": sample.explanation,
        "media_dropped": sample.media_dropped or None,
    }
