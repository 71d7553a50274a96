"""Tries rows for one position of an epoch until a row is usable."""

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
from vlm_data_plugin.types import IGNORED_LABEL, BatchRow, Draw, LedgerEntry, Location, Outcome
from vlm_data_plugin.workers.task import NO_ATTEMPT, FatalAttempt, Progress

if TYPE_CHECKING:
    from vlm_data_plugin.rows.dataset import LazyDataset

_FOR_FEATURES = LoadOptions()


class RowAttempts:
    """Tries the row at a position, and then its substitutes, following the dataset's `Policy`.

    `fill` stores the first usable row in `sample`. If a later stage such as the collator fails on that row, call
    `reject` and then `fill` again. Both methods raise StreamError when the run has to stop. `outcome` returns the
    report for the rank.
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
        """Prepares the attempts. No row is read yet.

        Args:
            dataset: The dataset that holds the rows.
            epoch: The epoch, which together with `position` selects the row and seeds its loading.
            position: The position in the epoch.
            options: How each row is loaded.
            row: The row to try first, instead of the row that the sampler puts at this position.
            substitutes: The rows to try next, in order.
            index: The number of this position within its task, which keeps the task's attempt ids distinct.
        """
        self.epoch = epoch
        self.position = position
        self.row = row or dataset.sampler.row_at(epoch, position)  # the row that was tried last
        self.attempt_id = NO_ATTEMPT
        self.sample: Sample | None = None
        self._dataset = dataset
        self._options = options
        self._candidates: Iterator[RowId] = itertools.chain([self.row], substitutes)
        self._attempt_ids = itertools.count(index * MOST_ATTEMPTS)
        self._own_row = self.row
        self._faults: list[tuple[RowId, UnusableRow]] = []  # the error of the original row comes first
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
        """Returns the attempts for a draw. With `substitutes`, other rows of the same component are tried if needed."""
        epoch, position = draw.epoch, draw.position % len(dataset)
        others = dataset.sampler.substitutes(epoch, position) if substitutes else ()
        return cls(dataset, epoch, position, options, substitutes=others, index=index)

    @property
    def is_substitute(self) -> bool:
        """Whether the position's own row has been found unusable."""
        return bool(self._faults)

    def start_with(self, sample: Sample) -> None:
        """Takes `sample` as the result of loading the position's own row. Call this method before `fill`."""
        self.row, self.attempt_id, self.sample = next(self._candidates), next(self._attempt_ids), sample

    def fill(self, progress: Progress, batch: Iterable["RowAttempts"] = ()) -> None:
        """Loads candidate rows until one is usable, and stores it in `sample`, which stays None if none is usable.

        Args:
            progress: Reports each attempt to the pool, and reserves memory.
            batch: The attempts of the whole micro-batch. The memory that they hold is added to each reservation.

        Raises:
            StreamError: If the policy stops the run.
        """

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
        """Marks the row that was tried last as unusable. Raises StreamError if the policy stops the run."""
        policy = self._dataset.policies[self.row.component]
        self._trace(f"is unusable: {fault}")
        if policy.stops_at(fault):
            raise StreamError(policy.describe_long_row(self._dataset.locate(self.row), fault))
        self.sample, self._reserved_bytes = None, 0
        self._faults.append((self.row, type(fault)(*fault.args)))  # a copy, since the traceback holds pixels
        if policy.is_search_hopeless([fault for _, fault in self._faults]):
            self.give_up()

    def give_up(self) -> NoReturn:
        """Raises the StreamError for a position that needs a row, when no usable row was found."""
        policy, faults = self._dataset.policies[self._own_row.component], [fault for _, fault in self._faults]
        raise StreamError(policy.describe_failed_search(self._dataset.locate(self._own_row), faults))

    def outcome(self) -> Outcome:
        """Returns what happened at this position, with the ledger entries of any skipped or fitted rows."""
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
            labels=sample.labels,
        )

    def batch_row(self, origin: int | None = None, follows_a_row: bool = False) -> BatchRow:
        """Describes the usable row. If it follows another row in a pack, even its first token can be in the loss."""
        sample = self.sample
        assert sample
        labels = sample.sequences[0].labels if follows_a_row and sample.sequences else None
        count = sample.labels + bool(labels and labels[0] != IGNORED_LABEL)
        return BatchRow(*self.row, sample.tokens + sample.other_tokens, len(sample.row.media), count, origin)

    def _trace(self, what: str) -> None:
        if logger.isEnabledFor(logging.DEBUG):  # locating a row reads its file
            logger.debug(
                "Epoch %d, position %d: %s %s", self.epoch, self.position, self._dataset.locate(self.row), what
            )


def begin_attempt(progress: Progress, attempt_id: int) -> None:
    """Tells the pool that an attempt starts. Raises BadRow if workers keep dying during this attempt."""
    try:
        progress.begin(attempt_id)
    except FatalAttempt as cause:
        raise BadRow(
            Reason.KILLS_WORKERS, f"workers keep ending while loading this row. The last one {cause}."
        ) from None


def _skipped_entry(where: Location, fault: UnusableRow) -> LedgerEntry:
    facts = {"detail": fault.detail, "media": fault.media, "tokens_before": fault.tokens}
    return LedgerEntry(where, "skipped", fault.reason, facts)


def _pointer(where: Location) -> dict[str, Any]:
    return {"source": where.source, "row": where.row}


def _fitting_facts(sample: Sample) -> dict[str, Any]:
    """Returns the ledger keys that describe how a row was fitted. The ledger omits the values that are None."""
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
