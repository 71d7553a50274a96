"""Takes every row of a run through the code that training uses, and counts what becomes of it."""

import heapq
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from vlm_data_plugin.errors import LENGTH_REASONS, BadRow, OverlongRow, UnusableRow
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.loader.work import RowVisitor, collate_alone
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import LoadOptions
from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.types import Collate, LedgerEntry, Outcome, Split

ROWS_LISTED = 10


@dataclass
class SourceStats:
    """What `check` found in one source of one split. Positions are those of `all_rows`.

    Lengths are counted by value, so its size grows only with the unusable rows and with `row_lengths`.
    """

    name: str
    split: Split
    rows: int
    rows_per_epoch: int
    row_lengths: NDArray[np.uint32]  # after fitting, by the number of the record; empty unless a planner needs them
    checked: int = 0
    images: int = 0  # and videos
    blurred: int = 0
    tokens: int = 0  # after fitting
    lengths: Counter[int] = field(default_factory=Counter)  # these three before fitting
    text_lengths: Counter[int] = field(default_factory=Counter)
    media_lengths: Counter[int] = field(default_factory=Counter)
    fitted: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    faults: dict[int, UnusableRow] = field(default_factory=dict)  # by the number of the record
    unusable_positions: list[int] = field(default_factory=list)
    first_skipped: list[tuple[int, LedgerEntry]] = field(default_factory=list)  # with their positions
    first_explained: LedgerEntry | None = None  # a row that lost text because its media had to stay large
    longest: list[tuple[int, int]] = field(default_factory=list)  # a heap of tokens and position
    entries: list[LedgerEntry] = field(default_factory=list)  # all of them, if they are kept

    @property
    def scale(self) -> float:
        """The rows that each checked row stands for."""
        return self.rows / max(self.checked, 1)

    def count(self, record: int, outcome: Outcome, keeps_entry: bool) -> None:
        self.checked += 1
        self.tokens += outcome.tokens
        self.images += len(outcome.image_scales)
        self.blurred += outcome.blurred
        self._count_length(outcome)
        if len(self.row_lengths):
            self.row_lengths[record] = outcome.tokens
        entry = outcome.entry
        if entry is None:
            return
        if keeps_entry:
            self.entries.append(entry)
        if entry.action == "fitted":
            self.fitted[entry.reason] += 1
            if entry.facts.get("detail"):
                self.first_explained = self.first_explained or entry
            return
        self.skipped[entry.reason] += 1
        kind = OverlongRow if entry.reason in LENGTH_REASONS else BadRow
        self.faults[record] = kind(entry.reason, entry.facts["detail"], tokens=entry.tokens_before or None)
        self.unusable_positions.append(outcome.position)
        if len(self.first_skipped) < ROWS_LISTED:
            self.first_skipped.append((outcome.position, entry))

    def add(self, other: "SourceStats") -> None:
        """`other` is of other rows of the same source."""
        self.checked += other.checked
        self.images += other.images
        self.blurred += other.blurred
        self.tokens += other.tokens
        self.row_lengths += other.row_lengths
        self.lengths += other.lengths
        self.text_lengths += other.text_lengths
        self.media_lengths += other.media_lengths
        self.fitted += other.fitted
        self.skipped += other.skipped
        self.faults |= other.faults
        self.unusable_positions += other.unusable_positions
        self.entries += other.entries
        self.first_skipped = sorted(self.first_skipped + other.first_skipped, key=lambda row: row[0])[:ROWS_LISTED]
        self.first_explained = self.first_explained or other.first_explained
        self.longest = heapq.nlargest(ROWS_LISTED, self.longest + other.longest)

    def _count_length(self, outcome: Outcome) -> None:
        length = outcome.entry.tokens_before if outcome.entry else outcome.tokens
        if not length:
            return
        self.lengths[length] += 1
        if outcome.tokens:
            self.text_lengths[outcome.text_tokens] += 1
            self.media_lengths[length - outcome.text_tokens] += 1
            keep = heapq.heappush if len(self.longest) < ROWS_LISTED else heapq.heappushpop
            keep(self.longest, (length, outcome.position))


@dataclass(frozen=True)
class Inspection:
    """How `check` looks at rows. Under torchrun, each of `processes` takes a share of them."""

    collate: Collate | None  # with it, media is decoded and each row is collated
    sample: int | None  # rows of each source
    workers: int
    keeps_entries: bool = False
    process: int = 0
    processes: int = 1

    def of(self, dataset: LazyDataset, split: Split, keeps_lengths: bool = False) -> list[SourceStats]:
        """Returns the counts of each component in this process's share, with each row's length if that is asked for."""
        rows = all_rows(dataset)
        found = [
            SourceStats(
                component.name,
                split,
                rows=rows.sampler.rows_per_epoch[number],
                rows_per_epoch=dataset.sampler.rows_per_epoch[number],
                row_lengths=np.zeros(len(component.source) if keeps_lengths else 0, np.uint32),
            )
            for number, component in enumerate(rows.components)
        ]
        positions = sampled_positions(rows, self.sample)[self.process :: self.processes]
        visits = scan_rows(self._visitor(rows), positions, self.workers)
        for outcome, _ in tqdm(visits, f"Checking {split} rows", len(positions), disable=self.process > 0, delay=1):
            row = rows.sampler.row_at(0, outcome.position)
            found[row.component].count(row.row, outcome, self.keeps_entries)
        return found

    def _visitor(self, rows: LazyDataset) -> RowVisitor:
        if self.collate:
            return RowVisitor(rows, partial(collate_alone, rows, self.collate), LoadOptions(count_text=True))
        return RowVisitor(rows, options=LoadOptions(decode=False, count_text=True))


def sampled_positions(rows: LazyDataset, sample: int | None) -> Sequence[int]:
    """`sample` of each source at random, or all."""
    sizes = rows.sampler.rows_per_epoch
    if not sample:
        return range(sum(sizes))
    key = derive_key(rows.sampler.seed, "check")
    spans = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return sorted(start + permute(i, size, key) for start, size in spans for i in range(min(sample, size)))


def never_stopping(dataset: LazyDataset) -> LazyDataset:
    """The same order. A long row that would stop training is skipped instead, so that the rest are still seen."""
    components = [
        replace(component, options={**component.options, "overflow": "skip"})
        if config.overflow == "error"
        else component
        for component, config in zip(dataset.components, dataset.configs, strict=True)
    ]
    return dataset.with_components(components)


def all_rows(dataset: LazyDataset) -> LazyDataset:
    """Each row once, and none stops the pass."""
    return never_stopping(dataset).each_row_once()
