"""Loads every row of a run with the code that training uses, and collects statistics for each source."""

import heapq
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from vlm_data_plugin.errors import LENGTH_REASONS, BadRow, OverlongRow, UnusableRow
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.loader.work import RowVisitor, collate_alone
from vlm_data_plugin.report.overlaps import Identities, RowIdentity
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import LoadOptions, Sample
from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.types import Collate, LedgerEntry, Outcome, Row, Split

ROWS_LISTED = 10


@dataclass
class SourceStats:
    """The statistics that `check` collects for one source of one split.

    Positions refer to the order of `all_rows`. Lengths are stored as counts per length, so memory use grows only with
    the unusable rows, and with `row_lengths`, `identities` and `entries`.

    Attributes:
        name: The name of the dataset.
        split: The split that the rows belong to.
        rows: The number of the source's rows in this split.
        rows_per_epoch: The number of rows that an epoch takes from the source, after mixing.
        row_lengths: The tokens that each row takes in a pack, by record number. It is empty without packing.
        checked: The number of rows that were loaded.
        images: The number of images and videos that reach the model.
        blurred: The number of those images and videos that lose over half of each side.
        tokens: The total number of tokens after fitting.
        labels: How many of those tokens are in the loss.
        identities: The hashes of the usable rows. They are left out if only a sample is checked.
        host_scales: The result of `host_scales` for this source.
        lengths: The number of rows of each length, before fitting.
        text_lengths: The same as `lengths`, but for the text tokens of the usable rows.
        media_lengths: The same as `lengths`, but for the media tokens of the usable rows.
        fitted: The number of fitted rows, by reason.
        skipped: The number of skipped rows, by reason.
        faults: The error of each unusable row, by record number.
        unusable_positions: The position of each unusable row.
        first_skipped: The positions and ledger entries of the first skipped rows.
        first_explained: The ledger entry of a row that lost text because its media had to stay large.
        longest: A heap with the length and the position of the longest usable rows.
        entries: All ledger entries, if the caller asked to keep them.
    """

    name: str
    split: Split
    rows: int
    rows_per_epoch: int
    row_lengths: NDArray[np.uint32]
    checked: int = 0
    images: int = 0
    blurred: int = 0
    tokens: int = 0
    labels: int = 0
    identities: Identities = field(default_factory=Identities)
    host_scales: Sequence[float] = ()
    lengths: Counter[int] = field(default_factory=Counter)
    text_lengths: Counter[int] = field(default_factory=Counter)
    media_lengths: Counter[int] = field(default_factory=Counter)
    fitted: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    faults: dict[int, UnusableRow] = field(default_factory=dict)
    unusable_positions: list[int] = field(default_factory=list)
    first_skipped: list[tuple[int, LedgerEntry]] = field(default_factory=list)
    first_explained: LedgerEntry | None = None
    longest: list[tuple[int, int]] = field(default_factory=list)
    entries: list[LedgerEntry] = field(default_factory=list)

    @property
    def scale(self) -> float:
        """The number of rows that each checked row represents. It is above 1 if only a sample was checked."""
        return self.rows / max(self.checked, 1)

    def count(self, record: int, outcome: Outcome, keeps_entry: bool) -> None:
        """Adds the outcome of the row with the number `record`. With `keeps_entry`, its ledger entry is stored too."""
        self.checked += 1
        self.tokens += outcome.tokens
        self.labels += outcome.labels
        self.images += len(outcome.image_scales)
        self.blurred += outcome.blurred
        self._count_length(outcome)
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
        """Adds the statistics of `other`, which must cover different rows of the same source."""
        self.checked += other.checked
        self.images += other.images
        self.blurred += other.blurred
        self.tokens += other.tokens
        self.labels += other.labels
        self.identities.extend(other.identities)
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
    """The settings with which `check` loads rows.

    Attributes:
        collate: If given, all media is decoded and each row is collated with this function.
        sample: The number of random rows to check in each source, or None to check all rows.
        workers: The maximum number of workers that load the rows.
        keeps_entries: Whether to keep every ledger entry in `SourceStats.entries`.
        process: The index of this process under torchrun.
        processes: The number of torchrun processes. Each process checks a part of the rows.
    """

    collate: Collate | None
    sample: int | None
    workers: int
    keeps_entries: bool = False
    process: int = 0
    processes: int = 1

    def of(self, dataset: LazyDataset, split: Split, keeps_lengths: bool = False) -> list[SourceStats]:
        """Loads this process's part of the rows, and returns the statistics of each component of `dataset`.

        With `keeps_lengths`, the length of every row is stored in `SourceStats.row_lengths`.
        """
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
        for outcome, identity in tqdm(
            visits, f"Checking {split} rows", len(positions), disable=self.process > 0, delay=1
        ):
            row = rows.sampler.row_at(0, outcome.position)
            found[row.component].count(row.row, outcome, self.keeps_entries)
            if keeps_lengths:
                found[row.component].row_lengths[row.row] = dataset.encoder.tokens_in_pack(outcome)
            if identity:
                found[row.component].identities.append(identity)
        return found

    def _visitor(self, rows: LazyDataset) -> RowVisitor:
        as_read: list[Row] = []  # the latest row that this process has read

        def note(row: Row) -> Row:
            as_read[:] = [row]
            return row

        def visit(sample: Sample) -> RowIdentity | None:
            if self.collate:
                collate_alone(rows, self.collate, sample)
            return None if self.sample else RowIdentity.of(as_read.pop())

        return RowVisitor(rows, visit, LoadOptions(decode=bool(self.collate), count_text=True, edit=note))


def sampled_positions(rows: LazyDataset, sample: int | None) -> Sequence[int]:
    """Returns the sorted positions of up to `sample` random rows of each source, or all positions if it is None."""
    sizes = rows.sampler.rows_per_epoch
    if not sample:
        return range(sum(sizes))
    key = derive_key(rows.sampler.seed, "check")
    spans = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return sorted(start + permute(i, size, key) for start, size in spans for i in range(min(sample, size)))


def never_stopping(dataset: LazyDataset) -> LazyDataset:
    """Returns a dataset with the same order that skips a long row where `overflow: error` would stop the run.

    A command can then still see the remaining rows.
    """
    components = [
        replace(component, options={**component.options, "overflow": "skip"})
        if config.overflow == "error"
        else component
        for component, config in zip(dataset.components, dataset.configs, strict=True)
    ]
    return dataset.with_components(components, dataset.sampler.stage)


def all_rows(dataset: LazyDataset) -> LazyDataset:
    """Returns a dataset that has each row exactly once, and in which no long row stops the pass."""
    return never_stopping(dataset).each_row_once()
