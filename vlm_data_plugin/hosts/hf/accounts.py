"""Keeps the ledger and the summary of a run, and stops it on every rank when too many rows are bad."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.hf.advice import Advice, Counts
from vlm_data_plugin.hosts.hf.ranks import Ranks
from vlm_data_plugin.log import logger
from vlm_data_plugin.pipeline.dataset import LazyDataset
from vlm_data_plugin.pipeline.ledger import FORMAT, Ledger, Line, Outcome
from vlm_data_plugin.pipeline.tally import Tally, commonest, is_too_many

_SKIPS_LOGGED = 5


class Accounts:
    def __init__(self, output_dir: str, ranks: Ranks) -> None:
        self._folder = Path(output_dir, "vlm_stream")
        self._ranks = ranks
        self._ledger = Ledger(self._folder, ranks.rank, ranks.size)
        self._tallies: dict[str, Tally] = {}
        self._earlier: dict[str, Any] = {}
        self._skips_logged = 0
        self._advice = Advice()
        self._limits: dict[str, int] = {}
        self._stopped_together = False
        self.started = False
        self.evaluated: list[LazyDataset] = []
        self.fitted = self.skipped = 0  # on all ranks, in training

    def start_training(self, step: int, so_far: Tally) -> None:
        self._start(lambda line: line.get("split") == "train" and line.get("step", 0) <= step)
        self._tallies = {"train": so_far if self._ranks.rank == 0 else Tally()}
        self.evaluated.clear()

    def start_without_training(self) -> None:
        """An evaluation that writes to the folder of a finished run leaves the record of its training."""
        self._start(lambda line: line.get("split") == "train")
        try:
            self._earlier = {"train": json.loads((self._folder / "summary.json").read_text())["train"]}
        except (OSError, ValueError, KeyError):
            self._earlier = {}

    def _start(self, keep: Callable[[Line], bool]) -> None:
        self._ledger.start(keep)
        self.started = True

    def record(self, split: str, dataset: LazyDataset, outcomes: Sequence[Outcome], **when: int) -> None:
        tally = self._tallies.setdefault(split, Tally())
        if not self._ranks.leads:
            return
        notes = [note for outcome in outcomes for note in outcome.notes]
        self._ledger.write(notes, split=split, **when)
        for outcome in outcomes:
            tally.count(outcome)
        if tally.bad and dataset.config.max_bad_fraction == 0:
            raise StreamError(
                f"{tally.example}\nThe run stops at the first bad row, as strict mode or max_bad_fraction=0 asks. "
                "Repair the row, or allow some."
            )
        for note in notes:
            if note.action == "skipped" and self._skips_logged < _SKIPS_LOGGED:
                self._skips_logged += 1
                more = f" Further ones go only to {self._ledger.path}." * (self._skips_logged == _SKIPS_LOGGED)
                logger.warning(f"Skipped {note}{more}")

    def total(self, split: str) -> Tally:
        """A collective, as are the methods below."""
        return Tally.merge(self._ranks.gather(self._tallies.get(split, Tally())))

    def review(self, split: str, dataset: LazyDataset) -> None:
        own = self._tallies.get(split, Tally())
        self._limits[split] = dataset.encoder.limit
        bad, fitted, skipped, *more = self._ranks.add_up(
            [own.bad, own.fitted.total(), own.skipped.total(), *Counts.of(own)]
        )
        counts = Counts(*more)
        if split == "train":
            self.fitted, self.skipped = fitted, skipped
        if is_too_many(bad, counts.rows, dataset.config.max_bad_fraction):
            total = self.total(split)
            self.summarise()
            self._stopped_together = True
            raise StreamError(
                f"{total.example}\n{bad:,} of the first {counts.rows:,} rows were unusable, over max_bad_fraction="
                f"{dataset.config.max_bad_fraction:g}. Reasons: {commonest(total.bad_reasons)}. "
                f"See {self._ledger.path}, then repair the rows or raise max_bad_fraction."
            )
        if self._advice.due(counts):
            self._advice.give(self.total(split), dataset.encoder.limit)

    def summarise(self) -> None:
        totals = {split: self.total(split) for split in self._tallies}
        for split, total in totals.items():
            if split in self._limits:
                self._advice.give(total, self._limits[split], is_final=True)
        self._write_summary(totals)

    def summarise_alone(self) -> None:
        """After a failure, when the other ranks cannot be counted on to answer."""
        if not self._stopped_together:
            self._write_summary(self._tallies, is_partial=self._ranks.size > 1)

    def _write_summary(self, totals: dict[str, Tally], is_partial: bool = False) -> None:
        if self._ranks.rank == 0:
            marks = {"first_rank_only": True} if is_partial else {}
            summary = {"format": FORMAT, **marks, **self._earlier, **{k: v.to_json() for k, v in totals.items()}}
            (self._folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
            splits = " ".join(f"{split}: {tally}." for split, tally in totals.items())
            logger.info(f"Summary{' of the first rank' * is_partial}. {splits} Details are in {self._folder}.")
