"""Keeps the ledger and the summary of a run, and stops it on every rank when too many rows are bad."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.advice import Advice
from vlm_data_plugin.loader.ledger import FORMAT, Ledger, Line
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.log import logger
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.rows import policy
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.types import LedgerEntry, Outcome, Split

_SKIPS_LOGGED = 5


class _Report(NamedTuple):
    """What a rank tells the others at a review."""

    stats: RowStats
    window: Window | None = None
    failure: str | None = None


class RunStats:
    """What became of the rows of a run, split by split. With no `output_dir`, nothing is written.

    Each rank calls `record` for its own batches. All ranks then call `review` together, which is the only
    collective, and leaves the same `totals` on each. A rank that cannot hear the others judges its own rows.
    """

    def __init__(self, output_dir: str | os.PathLike[str] | None, ranks: Ranks) -> None:
        self.folder = None if output_dir is None else Path(output_dir, "vlm_stream")
        self.totals: dict[Split, RowStats] = {}  # as of the latest review, with what a resumed run had counted
        self.is_started = False
        self._ranks = ranks
        self._ledger = Ledger(self.folder, ranks.rank, ranks.size) if self.folder else None
        self._own: dict[Split, RowStats] = {}  # this rank's, since the run started or resumed
        self._resumed = RowStats()
        self._limits: dict[Split, int] = {}
        self._earlier_summary: dict[str, Any] = {}
        self._advice = Advice()
        self._skips_logged = 0
        self._stopped_together = False

    def start_training(self, step: int, resumed: RowStats) -> None:
        """The ledger keeps its lines up to `step`, whose counts are `resumed`."""
        self._start(keep=lambda line: line.get("split") == "train" and line.get("step", 0) <= step)
        self._own, self._resumed = {"train": RowStats()}, resumed
        self.totals = {"train": resumed}

    def start_without_training(self) -> None:
        """An evaluation that writes to the folder of a finished run leaves the record of its training."""
        assert self.folder
        self._start(keep=lambda line: line.get("split") == "train")
        try:
            self._earlier_summary = {"train": json.loads((self.folder / "summary.json").read_text())["train"]}
        except (OSError, ValueError, KeyError):
            self._earlier_summary = {}

    def record(self, split: Split, dataset: LazyDataset, outcomes: Sequence[Outcome], **when: int) -> None:
        """Raises StreamError for a bad row in strict mode, before the model can see its substitute."""
        own = self._own.setdefault(split, RowStats())
        for outcome in outcomes:
            own.count(outcome)
        entries = [entry for outcome in outcomes for entry in outcome.entries] if self._ranks.leads else []
        if self._ledger:
            self._ledger.write(entries, split=split, **when)
        max_bad_fraction = dataset.config.max_bad_fraction
        if policy.is_strict(max_bad_fraction) and own.bad:
            raise StreamError(policy.why_split_stops_the_run(own, max_bad_fraction))
        for entry in entries:
            if entry.action == "skipped":
                self._log_skip(entry)

    def review(self, split: Split, dataset: LazyDataset, window: Window | None = None) -> list[Window]:
        """Raises StreamError on all ranks if the run has to stop. Each may give its `window`, and gets everyone's."""
        reports = self._ranks.gather(_Report(self._own.get(split, RowStats()), window))
        for rank, report in enumerate(reports):
            if report.failure:
                raise StreamError(f"Loading failed on rank {rank}. {report.failure}")
        reports = reports[:: self._ranks.peers]
        total = self.totals[split] = self._with_resumed(split, [report.stats for report in reports])
        self._limits[split] = dataset.encoder.limit
        ledger = self._ledger.path if self._ledger else None
        problem = policy.why_split_stops_the_run(total, dataset.config.max_bad_fraction, ledger)
        if problem:
            self.summarise()
            self._stopped_together = True
            raise StreamError(problem)
        self._advice.give(total, dataset.encoder.limit)
        return [report.window for report in reports if report.window]

    def report_failure(self, error: Exception) -> None:
        """In place of a `review` that the other ranks are waiting in, so that they stop with the cause."""
        self._ranks.gather(_Report(RowStats(), failure=str(error) or repr(error)))

    def summarise(self) -> None:
        """As of the latest reviews."""
        for split, limit in self._limits.items():
            if split in self.totals:
                self._advice.give(self.totals[split], limit, is_final=True)
        self._write_summary(self.totals, is_partial=not self._ranks.sees_all)

    def summarise_alone(self) -> None:
        """After a failure, when the other ranks cannot be counted on to answer."""
        if self.is_started and not self._stopped_together:
            own = {split: self._with_resumed(split, [stats]) for split, stats in self._own.items()}
            self._write_summary(own, is_partial=self._ranks.size > 1)

    def _start(self, keep: Callable[[Line], bool]) -> None:
        if self._ledger:
            self._ledger.start(keep)
        self.is_started, self._stopped_together = True, False

    def _with_resumed(self, split: Split, shares: list[RowStats]) -> RowStats:
        return RowStats.merge([*shares, self._resumed] if split == "train" else shares)

    def _log_skip(self, entry: LedgerEntry) -> None:
        """Only the first few, unless there is no ledger to hold the rest."""
        self._skips_logged += 1
        if self._ledger is None or self._skips_logged < _SKIPS_LOGGED:
            logger.warning(f"Skipped {entry}")
        elif self._skips_logged == _SKIPS_LOGGED:
            logger.warning(f"Skipped {entry} Further ones go only to {self._ledger.path}.")

    def _write_summary(self, totals: Mapping[Split, RowStats], is_partial: bool) -> None:
        if self._ranks.rank != 0:
            return
        sentences = ["Summary of the first rank." if is_partial else "Summary."]
        sentences += [f"{split}: {stats}." for split, stats in totals.items()]
        if self.folder:
            summary: dict[str, Any] = {"format": FORMAT, "first_rank_only": True} if is_partial else {"format": FORMAT}
            summary |= self._earlier_summary | {split: stats.to_json() for split, stats in totals.items()}
            (self.folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
            sentences.append(f"Details are in {self.folder}.")
        logger.info(" ".join(sentences))
