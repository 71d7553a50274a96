"""Counts the rows of a run, and writes its ledger, its summary and its record of what trained."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.advice import Advice
from vlm_data_plugin.loader.ledger import FORMAT, Ledger, Line
from vlm_data_plugin.loader.outages import WITNESS_FILE, waiting_out_outages, witnesses_to_json
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.step_record import StepRecord
from vlm_data_plugin.log import counted, logger
from vlm_data_plugin.plan.cost import Usage
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.policy import RecentRows
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.storage.outages import require_readable
from vlm_data_plugin.types import BatchRow, LedgerEntry, Outcome, Split

FOLDER = "vlm_stream"
_SKIPS_LOGGED = 5


class RunStats:
    """Records what happened to the rows of a run, for each split. With no `output_dir`, no file is written.

    Each rank calls `record` for its own batches. Before the model sees those batches, `agreement.review` passes the
    counts of all ranks to `add` on every rank. This class itself never communicates. Once the run has started, a
    failure to write a file is logged, and is never raised.

    Attributes:
        folder: The folder of the ledger and the summary, or None.
        totals: The counts of each split at the latest review, including the counts from before a resume.
        since_repair: The counts of the training rows that are compared with `max_bad_fraction`.
        recent: The training rows of the latest steps.
        usage: The real and padded training tokens of all ranks, since the run started or resumed.
        is_started: Whether `start_training` or `start_without_training` has been called.
        has_stopped_together: Whether a review stopped all ranks at once, in which case they can still save.
        ranks: The ranks of the run.
    """

    def __init__(self, output_dir: str | os.PathLike[str] | None, ranks: Ranks) -> None:
        self.folder = None if output_dir is None else Path(output_dir, FOLDER)
        self.totals: dict[Split, RowStats] = {}
        self.since_repair = RowStats()
        self.recent = RecentRows()
        self.usage = Usage()
        self.is_started = False
        self.has_stopped_together = False
        self.ranks = ranks
        self._ledger = Ledger(self.folder, ranks.rank, ranks.size) if self.folder else None
        self._steps = StepRecord(self.folder, ranks.rank, ranks.size) if self.folder else None
        self._unreviewed: dict[Split, RowStats] = {}  # this rank's rows since the last review
        self._reviewed: dict[LazyDataset, Split] = {}
        self._earlier_summary: dict[str, Any] = {}
        self._advice = Advice()
        self._usage_logged = Usage()
        self._skips_logged = 0
        self._has_warned_of_writing = self._has_given_up_waiting = False
        self._explained: set[str] = set()  # the datasets for which a fitted row has been logged

    def start_training(self, step: int, resumed: RowStats, since_repair: RowStats, earlier: Path | None) -> None:
        """Resets the counts and the ledger to the step at which training starts or resumes.

        Args:
            step: The number of finished steps. The ledger keeps only the training lines of those steps.
            resumed: The training counts of those steps.
            since_repair: The part of those counts that is compared with `max_bad_fraction`.
            earlier: The output folder of the resumed run, if known, from which the ledger is copied. It may be the same
                as this run's folder.
        """
        if self._ledger and self._steps and earlier:
            self._ledger.copy_from(earlier / FOLDER)
            self._steps.copy_from(earlier / FOLDER)
        if self._steps:
            self._steps.start_after(step)
        self._start(keep=lambda line: line.get("split") == "train" and line.get("step", 0) <= step)
        self._unreviewed, self.totals, self.since_repair = {}, {"train": resumed}, since_repair
        self.recent = RecentRows()

    def start_without_training(self) -> None:
        """Starts a run that only evaluates. Any training lines and training summary in the folder are kept."""
        assert self.folder
        self._start(keep=lambda line: line.get("split") == "train")
        try:
            self._earlier_summary = {"train": json.loads((self.folder / "summary.json").read_text())["train"]}
        except (OSError, ValueError, KeyError):
            self._earlier_summary = {}

    def record(self, split: Split, outcomes: Sequence[Outcome], **when: int) -> None:
        """Counts outcomes of this rank. The leader of a group of peers also logs them and writes them to the ledger.

        `when` holds extra keys for each ledger line, such as the epoch and the step.
        """
        own = self._unreviewed.setdefault(split, RowStats())
        for outcome in outcomes:
            own.count(outcome)
        if not self.ranks.leads:
            return
        entries = [entry for outcome in outcomes for entry in outcome.entries]
        if self._ledger:
            with self._writing():
                self._ledger.write(entries, split=split, **when)
        for entry in entries:
            if entry.action == "skipped":
                self._log_skip(entry)
        for outcome in outcomes:
            self._explain_fitting(outcome)

    def record_step(
        self, step: int, dataset: LazyDataset, rows: Sequence[BatchRow], losses: Sequence[float | None] = ()
    ) -> None:
        """Adds this rank's rows of a step to the record of what trained. `losses` has the mean loss of each row."""
        if self._steps and self.ranks.leads:
            self._steps.add_rows(step, dataset.components, rows, losses or [None] * len(rows))
            with self._writing():
                self._steps.flush()

    def take_figures(self) -> dict[str, float]:
        """Returns the metrics to log: the useful share since the last call, and the fitted and skipped rows so far."""
        total, before, self._usage_logged = self.totals["train"], self._usage_logged, self.usage
        useful = Usage(self.usage.real - before.real, self.usage.padded - before.padded).useful_share
        return {
            "data_useful": round(useful, 3),
            "data_fitted": total.fitted.total(),
            "data_skipped": total.skipped.total(),
        }

    def record_figures(self, step: int, logs: Mapping[str, Any]) -> None:
        """Adds the figures of a log entry to the record of what trained."""
        if self._steps and self.ranks.leads:
            self._steps.add_figures(step, logs)
            with self._writing():
                self._steps.flush()

    def take_unreviewed(self, split: Split) -> RowStats:
        """Returns the counts of this rank's rows since the last review, and resets those counts."""
        return self._unreviewed.pop(split, RowStats())

    def add(self, split: Split, dataset: LazyDataset, shares: Sequence[RowStats]) -> RowStats:
        """Adds the new counts of each data-parallel rank, and returns the counts to compare with `max_bad_fraction`."""
        self._reviewed[dataset] = split
        self.totals[split] = RowStats.merge([self.totals.get(split, RowStats()), *shares])
        if split != "train":
            return self.totals[split]
        step = RowStats.merge(shares)
        self.recent.add(step)
        self.since_repair = RowStats.merge([self.since_repair, step])
        return self.since_repair

    def advise(self, split: Split, dataset: LazyDataset) -> None:
        """Logs any new warnings about how much of `dataset` is being fitted or skipped."""
        self._advice.give(split, dataset, self.totals[split])

    @property
    def ledger_files(self) -> Path | None:
        """The pattern that matches the ledger files of all ranks."""
        return self._ledger.pattern if self._ledger else None

    def summarise(self) -> None:
        """Logs the final warnings, and writes and logs the summary, using the counts of the latest reviews."""
        for dataset, split in self._reviewed.items():
            if split in self.totals:
                self._advice.give(split, dataset, self.totals[split], is_final=True)
        self._log_summary()

    def finish(self) -> None:
        """Writes any ledger lines that are due, or logs those lines if they still cannot be written."""
        if self._steps and self._steps.unwritten:
            with self._writing():
                self._steps.create()
                self._steps.flush()
        if self._ledger and self._ledger.unwritten:
            with self._writing():
                self._ledger.create()
                self._ledger.write([])
                return
            lines = self._ledger.unwritten.decode(errors="replace")
            logger.warning(f"These lines could not be added to {self._ledger.path}:\n{lines}")
            self._ledger.unwritten.clear()

    def summarise_after_crash(self) -> None:
        """Writes and logs the summary after an error, unless a review stopped the run and has already done so."""
        if self.is_started and not self.has_stopped_together:
            self._log_summary()

    def wait_for_folder(self, outage_timeout: float) -> None:
        """Waits while the output folder is unavailable, and then writes any ledger lines that are due.

        Call this method before the trainer writes to that folder. If the folder stays unavailable, the run goes on, and
        later calls do not wait until the folder has been back.
        """
        if not self._ledger or not self.is_started:
            return
        is_there = partial(require_readable, [str(self._ledger.path)])
        try:
            if self._has_given_up_waiting:
                is_there()
            else:
                waiting_out_outages(is_there, outage_timeout)
            self._has_given_up_waiting = False
        except StreamError:
            self._has_given_up_waiting = True
            with self._writing():  # the user may have deleted the folder
                self._ledger.create()
                if self._steps:
                    self._steps.create()
        with self._writing():
            self._ledger.write([])

    def write_summary(self, **overrides: RowStats) -> None:
        """Writes the summary and the witnesses on rank 0. `overrides` has counts that replace a split's totals."""
        if self.ranks.rank != 0 or not self.folder:
            return
        summary: dict[str, Any] = {"format": FORMAT} | ({} if self.ranks.sees_all else {"first_rank_only": True})
        summary |= self._earlier_summary
        summary |= {split: stats.to_json() for split, stats in (*self.totals.items(), *overrides.items())}
        training = summary.get("train", {}) if "train" in self.totals else {}
        for name, counts in training.get("datasets", {}).items():
            size = self._training_sizes().get(name)
            counts |= {"share": round(counts["rows"] / max(training["rows"], 1), 4), "size": size}
            counts["passes"] = round(counts["rows"] / size, 4) if size else None
        with self._writing():
            witnesses = witnesses_to_json(each for dataset in self._reviewed for each in dataset.components)
            for name, text in ("summary.json", json.dumps(summary, indent=2)), (WITNESS_FILE, witnesses):
                draft = (self.folder / name).with_suffix(".part")
                draft.write_text(text + "\n")
                draft.replace(self.folder / name)

    def _training_sizes(self) -> dict[str, int]:
        """Returns the number of training rows in each dataset, by name."""
        datasets = [dataset for dataset, split in self._reviewed.items() if split == "train"]
        return {policy.name: policy.size for dataset in datasets for policy in dataset.policies}

    def _describe_datasets(self) -> Iterator[str]:
        """Yields a line for each training dataset, if there are several."""
        total, sizes = self.totals.get("train", RowStats()), self._training_sizes()
        for name in {**sizes, **total.datasets} if len({*sizes, *total.datasets}) > 1 else ():
            own = total.datasets.get(name, RowStats())
            passes = f", {own.rows / sizes[name]:.2f} passes" if sizes.get(name) else ""
            yield (
                f"  {name}: {counted(own.rows, 'row')}, {own.rows / max(total.rows, 1):.1%} of the mix{passes}, "
                f"{own.tokens:,} tokens, {own.labels:,} in the loss, {own.fitted.total():,} fitted, "
                f"{own.skipped.total():,} skipped"
            )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned_of_writing:
                logger.warning(
                    f"{self.folder} cannot be written ({error.strerror}). The run goes on, and the ledger and the "
                    "summary will be written once that is possible."
                )
            self._has_warned_of_writing = True

    def _start(self, keep: Callable[[Line], bool]) -> None:
        if self._ledger:
            self._ledger.start(keep)
        self.is_started, self.has_stopped_together = True, False

    def _log_skip(self, entry: LedgerEntry) -> None:
        """Logs the first few skipped rows, or every skipped row if there is no ledger."""
        self._skips_logged += 1
        if self._ledger is None or self._skips_logged < _SKIPS_LOGGED:
            logger.warning(f"Skipped {entry}")
        elif self._skips_logged == _SKIPS_LOGGED:
            logger.warning(f"Skipped {entry} Further skipped rows are listed only in {self._ledger.path}.")

    def _explain_fitting(self, outcome: Outcome) -> None:
        """Logs the first row of each dataset that lost text because its media had to stay large."""
        for entry in outcome.entries:
            if entry.action == "fitted" and entry.facts.get("detail") and outcome.dataset not in self._explained:
                self._explained.add(outcome.dataset)
                logger.warning(f"Fitted ({entry.reason}) {entry}")

    def _log_summary(self) -> None:
        if self._ledger:
            with self._writing():
                self._ledger.write([])
        self.write_summary()
        if self.ranks.rank != 0:
            return
        sentences = ["Summary." if self.ranks.sees_all else "Summary of the first rank."]
        sentences += [f"{split}: {stats}." for split, stats in self.totals.items()]
        if self.folder:
            sentences.append(f"Details are in {self.folder}.")
        logger.info("\n".join([" ".join(sentences), *self._describe_datasets()]), extra={"headline": "summary"})
