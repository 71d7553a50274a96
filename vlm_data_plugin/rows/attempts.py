"""One position of an epoch, and the rows that are tried for it until one is usable."""

import itertools
from collections import Counter
from collections.abc import Iterable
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
        index: int = 0,
        has_peers: bool = False,
    ) -> None:
        """`index` tells it from the other positions of its task. With `has_peers`, other ranks load the same row."""
        self.epoch = epoch
        self.position = position
        self.row = dataset.sampler.row_at(epoch, position)  # the latest that was tried
        self.attempt_id = NO_ATTEMPT
        self.sample: Sample | None = None
        self._dataset = dataset
        self._options = options
        self._has_peers = has_peers
        self._candidates = itertools.chain([self.row], substitutes)
        self._attempt_ids = itertools.count(index * policy.MOST_ATTEMPTS)
        self._own_row = self.row
        self._faults: list[UnusableRow] = []  # that of its own row comes first
        self._reserved_bytes = 0

    def fill(self, progress: Progress, batch: Iterable["RowAttempts"] = ()) -> None:
        """`sample` stays None if no candidate is usable. The memory that it asks for includes what `batch` holds."""

        def reserve(size: int) -> None:
            self._reserved_bytes = size
            progress.reserve(size + sum(other._reserved_bytes for other in batch if other is not self))

        if self.sample:
            return
        for row in self._candidates:
            self.row, self.attempt_id = row, next(self._attempt_ids)
            try:
                begin_attempt(progress, self.attempt_id)
                self.sample = self._dataset.load(
                    row, self.epoch, self.position, replace(self._options, reserve=reserve)
                )
                return
            except UnusableRow as fault:
                self.reject(fault)

    def reject(self, fault: UnusableRow) -> None:
        """Gives up the row that was tried last."""
        config = self._dataset.configs[self.row.component]
        logger.debug("Epoch %d, position %d: %s is unusable: %s", self.epoch, self.position, self.row, fault)
        remedy = policy.why_row_stops_the_run(fault, config, self._has_peers)
        if remedy:
            raise StreamError(f"{self._dataset.locate(self.row)}: {fault}\n{remedy}")
        self.sample, self._reserved_bytes = None, 0
        self._faults.append(type(fault)(*fault.args))  # without the traceback, which holds pixels
        if policy.is_search_hopeless(self._faults, config.max_bad_fraction):
            self.give_up()

    def give_up(self) -> NoReturn:
        """For a position that must not stay empty, and has."""
        reasons = commonest(Counter(fault.reason for fault in self._faults))
        lengths = [fault.tokens for fault in self._faults if fault.tokens]
        remedy = "Repair the dataset."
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
        fitted = None
        if sample.changes:
            facts = _fitting_facts(sample)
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
        )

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
