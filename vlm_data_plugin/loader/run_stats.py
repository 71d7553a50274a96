"""Keeps the ledger and the summary of a run, and stops it on every rank when too many rows are bad.

The warnings about what the length limit costs a run. Each is given at most once.
"""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vlm_data_plugin.errors import Reason, StreamError
from vlm_data_plugin.loader.ledger import FORMAT, Ledger, Line
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.log import announce, logger
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats, commonest, is_too_many
from vlm_data_plugin.types import Outcome

_SKIPS_LOGGED = 5

_FEWEST_EARLY = 8  # rows or images, before a share of them means anything
_LARGE_SHARE = 0.25
_LARGE_SKIPPED_SHARE = 0.05  # a smaller one is told when the run ends


class RunStats:
    def __init__(self, output_dir: str, ranks: Ranks) -> None:
        self._folder = Path(output_dir, "vlm_stream")
        self._ranks = ranks
        self._ledger = Ledger(self._folder, ranks.rank, ranks.size)
        self._tallies: dict[str, RowStats] = {}
        self._earlier: dict[str, Any] = {}
        self._skips_logged = 0
        self._advice = Advice()
        self._limits: dict[str, int] = {}
        self._stopped_together = False
        self.started = False
        self.evaluated: list[LazyDataset] = []
        self.fitted = self.skipped = 0  # on all ranks, in training

    def start_training(self, step: int, so_far: RowStats) -> None:
        self._start(lambda line: line.get("split") == "train" and line.get("step", 0) <= step)
        self._tallies = {"train": so_far if self._ranks.rank == 0 else RowStats()}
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
        tally = self._tallies.setdefault(split, RowStats())
        if not self._ranks.leads:
            return
        notes = [note for outcome in outcomes for note in outcome.entries]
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

    def total(self, split: str) -> RowStats:
        """A collective, as are the methods below."""
        return RowStats.merge(self._ranks.gather(self._tallies.get(split, RowStats())))

    def review(self, split: str, dataset: LazyDataset) -> None:
        own = self._tallies.get(split, RowStats())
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

    def _write_summary(self, totals: dict[str, RowStats], is_partial: bool = False) -> None:
        if self._ranks.rank == 0:
            marks = {"first_rank_only": True} if is_partial else {}
            summary = {"format": FORMAT, **marks, **self._earlier, **{k: v.to_json() for k, v in totals.items()}}
            (self._folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
            splits = " ".join(f"{split}: {tally}." for split, tally in totals.items())
            logger.info(f"Summary{' of the first rank' * is_partial}. {splits} Details are in {self._folder}.")


class Counts(NamedTuple):
    """What decides on a warning. The ranks add these up at every step."""

    rows: int
    fitted: int
    too_long: int
    images: int
    blurred: int

    @classmethod
    def of(cls, tally: RowStats) -> "Counts":
        fitted = tally.fitted.total() - tally.fitted[Reason.MEDIA_STRETCHED]  # which is not for length
        return cls(tally.rows, fitted, tally.too_long, tally.images, tally.blurred)


class Advice:
    """Every rank has one and shows it the same counts, so that all agree on when to gather a whole tally."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def due(self, counts: Counts, is_final: bool = False) -> list[str]:
        shares = {
            "fitted": (counts.fitted, counts.rows, _LARGE_SHARE),
            "skipped": (counts.too_long, counts.rows, 0 if is_final else _LARGE_SKIPPED_SHARE),
            "blurred": (counts.blurred, counts.images, _LARGE_SHARE),
        }
        return [
            kind
            for kind, (part, whole, large) in shares.items()
            if kind not in self._given and part and part >= whole * large and (is_final or whole >= _FEWEST_EARLY)
        ]

    def give(self, total: RowStats, limit: int, is_final: bool = False) -> None:
        counts, of = Counts.of(total), "of" if is_final else "of the first"
        messages = {
            "fitted": f"{counts.fitted:,} {of} {total.rows:,} rows were over the length limit of {limit:,} and have "
            f"been fitted. A limit of {total.longest:,} would have kept them whole.",
            "skipped": f"{total.too_long:,} {of} {total.rows:,} rows ({total.too_long / max(total.rows, 1):.1%}) were "
            f"skipped for their length, and do not count as bad. A limit of {total.longest_skipped:,}, not {limit:,}, "
            "would keep them.",
            "blurred": f"{total.blurred:,} {of} {total.images:,} images and videos lost over half of each side to "
            "fitting, so small print in them may be unreadable. Raise the length limit, or set min_image_scale.",
        }
        for kind in self.due(counts, is_final):
            self._given.add(kind)
            announce(messages[kind], logging.WARNING)
