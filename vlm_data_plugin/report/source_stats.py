"""Takes every row of a run through the code that training uses, and counts what becomes of it."""

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tqdm import tqdm

from vlm_data_plugin.loader.scanner import Surveyor
from vlm_data_plugin.rows.batch_builder import checked_batch
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import Sample
from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.types import Collate, LedgerEntry, Outcome

ROWS_LISTED = 10


@dataclass
class SourceStats:
    """Of one source. Lengths are counted by value, so its size does not grow with the rows."""

    name: str
    split: str
    rows: int
    rows_per_epoch: int
    overflow: str
    checked: int = 0
    images: int = 0  # and videos
    blurred: int = 0
    tokens: int = 0  # after fitting
    lengths: Counter[int] = field(default_factory=Counter)  # these three before fitting
    text_lengths: Counter[int] = field(default_factory=Counter)
    media_lengths: Counter[int] = field(default_factory=Counter)
    fitted: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: list[tuple[int, LedgerEntry]] = field(default_factory=list)  # with their positions
    longest: list[tuple[int, int]] = field(default_factory=list)  # tokens and position
    notes: list[LedgerEntry] = field(default_factory=list)

    def count(self, outcome: Outcome, keep_note: bool) -> None:
        note = outcome.entry
        self.checked += 1
        self.tokens += outcome.tokens
        self.images += len(outcome.image_scales)
        self.blurred += outcome.blurred
        if length := note.facts.get("tokens_before") if note else outcome.tokens:
            self.lengths[length] += 1
            if outcome.tokens:
                self.text_lengths[outcome.text_tokens] += 1
                self.media_lengths[length - outcome.text_tokens] += 1
                keep = heapq.heappush if len(self.longest) < ROWS_LISTED else heapq.heappushpop
                keep(self.longest, (length, outcome.position))
        if note:
            (self.fitted if note.action == "fitted" else self.skipped)[note.reason] += 1
            self.notes += [note] * keep_note
            if note.action == "skipped" and len(self.first_skipped) < ROWS_LISTED:
                self.first_skipped.append((outcome.position, note))

    def add(self, other: "SourceStats") -> None:
        """`other` is of other rows of the same source."""
        counts = "checked", "images", "blurred", "tokens", "fitted", "skipped", "notes"
        for name in *counts, "lengths", "text_lengths", "media_lengths":
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.first_skipped = sorted(self.first_skipped + other.first_skipped, key=lambda row: row[0])[:ROWS_LISTED]
        self.longest = heapq.nlargest(ROWS_LISTED, self.longest + other.longest)

    @property
    def scale(self) -> float:
        """The rows that each checked row stands for."""
        return self.rows / max(self.checked, 1)


@dataclass(frozen=True)
class Inspection:
    collate: Collate | None  # with it, media is decoded and each row is collated
    sample: int | None  # rows of each source
    workers: int
    keeps_notes: bool = False
    process: int = 0
    processes: int = 1

    def of(self, dataset: LazyDataset, split: str) -> list[SourceStats]:
        """This process's share. Positions are those of `all_rows(dataset)`."""
        rows = all_rows(dataset)
        sizes, per_epoch = rows.sampler.rows_per_epoch, dataset.sampler.rows_per_epoch
        found = [
            SourceStats(part.name, split, sizes[i], per_epoch[i], dataset.configs[i].overflow)
            for i, part in enumerate(rows.components)
        ]
        ends = list(itertools.accumulate(sizes))
        positions = sampled_positions(rows, self.sample)[self.process :: self.processes]
        findings = self._surveyor(rows).findings(positions, self.workers)
        for outcome, _ in tqdm(findings, f"Checking {split} rows", len(positions), disable=self.process > 0, delay=1):
            found[bisect.bisect_right(ends, outcome.position)].count(outcome, self.keeps_notes)
        return found

    def _surveyor(self, rows: LazyDataset) -> Surveyor:
        if not self.collate:
            return Surveyor(rows, rows.measure)

        def load(*place: Any) -> Sample:
            return replace(rows.load(*place), text_tokens=rows.measure(*place).text_tokens)

        return Surveyor(rows, load, partial(collate_alone, rows, self.collate))


def sampled_positions(rows: LazyDataset, sample: int | None) -> Sequence[int]:
    """`sample` of each source at random, or all."""
    sizes = rows.sampler.rows_per_epoch
    if not sample:
        return range(sum(sizes))
    starts, key = itertools.accumulate(sizes, initial=0), derive_key(rows.sampler.seed, "check")
    spans = zip(starts, sizes, strict=False)
    return sorted(start + permute(i, size, key) for start, size in spans for i in range(min(sample, size)))


def collate_alone(dataset: LazyDataset, collate: Collate, sample: Sample) -> None:
    """Raises BadRow for a row that only the collator finds fault with."""
    if "messages" not in sample.features:  # which ms-swift leaves unencoded for generation
        checked_batch(dataset, collate, [dict(sample.features)])


def all_rows(dataset: LazyDataset) -> LazyDataset:
    """Each row once. One that would stop training is counted as skipped, so that the rest are still seen."""
    parts = [
        replace(part, options={**part.options, "overflow": "skip"}) if config.overflow == "error" else part
        for part, config in zip(dataset.components, dataset.configs, strict=True)
    ]
    return LazyDataset(parts, dataset.encoder, dataset.config, seed=dataset.sampler.seed).each_row_once()
