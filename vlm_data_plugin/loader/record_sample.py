"""Hashes a sample of each dataset's records, to show whether a row number still refers to the same record.

The order and the validation split are functions of row numbers. So a resumed run needs every record at its old row
number, and all ranks need the same record at each row number. docs/order.md describes the limits of this check.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from vlm_data_plugin.hashing import RecordHash
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.permutation import scramble
from vlm_data_plugin.sources.files import Files, Grown, record_hashes

StoredHashes = Sequence[Sequence[Any]]  # each item is a row number, followed by the fields of a `RecordHash`

_SAMPLED_ROWS = 512  # the sample size for a whole dataset, and again for its held-out rows
_MOST_CHANGED = 0.1  # twice the share that a repair may change, so that sampling error does not reject a repair
_SEARCHED_ROWS = 100_000
_LEAST_OVERLAP = 0.05  # unrelated datasets can have a few records in common

# Embedded media is expensive to read, because it is read in whole row groups. So it is hashed only if the other fields
# do not tell the records apart, as in a classification dataset, and only for a few ranges of consecutive rows.
_LEAST_DISTINCT = 0.98
_RUNS_WITH_MEDIA = 32
_SEARCHED_ROWS_WITH_MEDIA = 2_000


class Change(NamedTuple):
    """Evidence that the records of a dataset are no longer at their old row numbers."""

    evidence: str
    harmless_if: str | None = None  # a condition that makes the change harmless, which only the user can check


class RecordSample(NamedTuple):
    """The sampled record hashes of one dataset, without broken records. Checkpoints store the fields by name.

    Attributes:
        spread: Rows spread evenly over the dataset, which also show what share of the dataset has changed.
        watched: Held-out rows, and the last row of each file. Any insertion or deletion moves a file's last row.
        with_media: Rows hashed together with their embedded media, if the other fields do not tell records apart.
    """

    spread: StoredHashes
    watched: StoredHashes = ()
    with_media: StoredHashes = ()

    @classmethod
    def of(cls, component: MixtureComponent) -> "RecordSample":
        """Reads and returns the full sample of a component, including the `watched` rows."""
        source, held_out = component.source, component.subset.held_out
        sample = cls.of_source(source)
        watched = {held_out[index] for index in _spread_over(len(held_out))} | set(_last_rows(source))
        return sample._replace(watched=_sample(source, watched - {row for row, *_ in sample.spread}))

    @classmethod
    def of_source(cls, source: Source) -> "RecordSample":
        """Returns the part of the sample that does not depend on the split or on the files."""
        spread = _sample(source, _spread_over(len(source)))
        if len({whole for _, whole, _ in spread}) >= _LEAST_DISTINCT * len(spread):
            return cls(spread)
        ends = [len(source) * number // _RUNS_WITH_MEDIA for number in range(1, _RUNS_WITH_MEDIA + 1)]
        rows = {row for end in ends for row in range(max(end - _SAMPLED_ROWS // _RUNS_WITH_MEDIA, 0), end)}
        return cls(spread, with_media=_sample(source, rows, with_media=True))

    def find_change(self, source: Source, kept: Sequence[range]) -> Change | None:
        """Returns evidence that records may have moved, or None if the dataset is unchanged or was only repaired.

        Args:
            source: The dataset as it is now.
            kept: The rows of `source` that the dataset already had when it was sampled, as ranges in their old order.
        """
        starts = list(itertools.accumulate(map(len, kept), initial=0))

        def by_row_now(stored: StoredHashes) -> dict[int, RecordHash]:
            files = [bisect.bisect_right(starts, row) - 1 for row, *_ in stored]
            pairs = zip(files, stored, strict=True)
            return {kept[file][row - starts[file]]: RecordHash(*hashes) for file, (row, *hashes) in pairs}

        ends_of_grown_files = set(_last_rows(source)) - {file.stop - 1 for file in kept}
        spread, watched, with_media = map(by_row_now, self)
        return _compare(source, spread, watched, ends_of_grown_files, with_media=False) or _compare(
            source, with_media, {}, ends_of_grown_files, with_media=True
        )

    def overlaps(self, source: Source, rows_then: int) -> bool:
        """Returns whether more than about 5% of `source` was in the sampled dataset, in any order.

        `rows_then` is the number of rows that the dataset had when it was sampled.
        """
        stored, with_media = self.with_media or self.spread, bool(self.with_media)
        searched = range(min(len(source), _SEARCHED_ROWS_WITH_MEDIA if with_media else _SEARCHED_ROWS))
        hashes = _hashes_of(source, searched, with_media)
        # A record may have a new id or path, so a match of its text also counts, if no other record has that text.
        found, texts = {each.whole for each in hashes.values()}, _rows_by_unique_hash(hashes, "text")
        shared = sum(whole in found or text in texts for _, whole, text in stored)
        return shared * rows_then > _LEAST_OVERLAP * len(searched) * len(stored)


def hash_held_out(components: Iterable[MixtureComponent]) -> dict[int, tuple[Source, int]]:
    """Returns the source and the row number of each held-out record of the training components, by its hash.

    Rows of one component that share a hash are left out, and at most `_SEARCHED_ROWS` rows of each component are read.
    """
    found: dict[int, tuple[Source, int]] = {}
    for component in components:
        source, held_out = component.source, component.subset.held_out
        rows = [held_out[index] for index in range(min(len(held_out), _SEARCHED_ROWS))]
        unique = _rows_by_unique_hash(_hashes_of(source, rows, with_media=False), "whole")
        found |= {whole: (source, row) for whole, row in unique.items()}
    return found


def digest_records(datasets: Iterable[LazyDataset]) -> list[tuple[str, str]]:
    """Returns the name and a digest of each component. Copies with the same records in order have equal digests."""
    digests = []
    for dataset in datasets:
        for component, config in zip(dataset.components, dataset.configs, strict=True):
            sample = None if config.trust_row_order else RecordSample.of_source(component.source)
            digests.append((component.name, xxhash.xxh3_64_hexdigest(repr((len(component.source), sample)).encode())))
    return digests


def _compare(
    source: Source,
    spread: dict[int, RecordHash],
    watched: dict[int, RecordHash],
    also_search_at: Iterable[int],
    with_media: bool,
) -> Change | None:
    """Hashes the sampled rows again, and returns a `Change` if a record has moved or too many records differ."""
    stored = spread | watched
    now = _hashes_of(source, stored, with_media)
    changed = [row for row in stored if row not in now or now[row].whole != stored[row].whole]
    if not changed:
        return None
    in_spread = sum(row in spread for row in changed)
    is_too_many = in_spread > math.ceil(_MOST_CHANGED * len(spread))

    most_rows = _SEARCHED_ROWS_WITH_MEDIA if with_media else _SEARCHED_ROWS
    found = _hashes_of(source, _rows_near([*changed, *also_search_at], len(source), most_rows), with_media)
    moves = _moves(stored, found, changed, "whole")
    if not moves:
        # Two rows can have the same text by chance, so the text is evidence only if it explains most of the changes.
        moves = _moves(stored, found, changed, "text")
        moves = moves if len(moves) > len(changed) / 2 else []
    if moves:
        before, after = map(source.locate, moves[0])
        harmless_if = None if is_too_many or len(moves) > 1 else "that is only a copy of a repaired record"
        return Change(f"the record that was at {before} is now at {after}", harmless_if)
    if is_too_many:
        evidence = f"{in_spread:,} of {len(spread):,} sampled records have changed, and may have moved"
        return Change(evidence, "you only edited records, and every row has kept its position")
    return None


def _moves(
    stored: Mapping[int, RecordHash], found: Mapping[int, RecordHash], changed: Iterable[int], field: str
) -> list[tuple[int, int]]:
    """Returns the old and the new row number of each changed record whose `field` hash is found at another row.

    A record that has duplicates is not evidence of a move, because one duplicate alone may have been repaired.
    """
    before, after, suspects = _rows_by_unique_hash(stored, field), _rows_by_unique_hash(found, field), set(changed)
    return [(row, after[each]) for each, row in before.items() if row in suspects and after.get(each, row) != row]


def _rows_by_unique_hash(hashes: Mapping[int, RecordHash], field: str) -> dict[int, int]:
    copies = Counter(getattr(each, field) for each in hashes.values())
    return {getattr(each, field): row for row, each in hashes.items() if copies[getattr(each, field)] == 1}


def _spread_over(rows: int) -> list[int]:
    """Returns one pseudo-random row from each of up to `_SAMPLED_ROWS` equal parts of a dataset.

    A fixed stride is avoided because it could line up with a repeating pattern in the data.
    """
    stretches = min(rows, _SAMPLED_ROWS)
    bounds = [rows * number // stretches for number in range(1, stretches + 1)]
    return [start + scramble(start) % (stop - start) for start, stop in itertools.pairwise([0, *bounds])]


def _last_rows(source: Source) -> list[int]:
    """Returns the last row of each file, or of the whole source if it is a table or a slice."""
    counts = [rows for _, rows in source.file_rows] if isinstance(source, Files) else [len(source)]
    if isinstance(source, Grown):
        counts = [stop - start for _, start, stop in source.spans]
    return [end - 1 for end in itertools.accumulate(counts) if end]


def _rows_near(centres: Sequence[int], rows: int, most_rows: int) -> Iterable[int]:
    if rows <= most_rows:
        return range(rows)
    reach = math.ceil(most_rows / (2 * len(centres)))
    return {row for centre in centres for row in range(max(centre - reach, 0), min(centre + reach + 1, rows))}


def _sample(source: Source, rows: Iterable[int], with_media: bool = False) -> StoredHashes:
    return [[row, *hashes] for row, hashes in _hashes_of(source, rows, with_media).items()]


def _hashes_of(source: Source, rows: Iterable[int], with_media: bool) -> dict[int, RecordHash]:
    in_order = sorted(rows)
    hashes = record_hashes(source, in_order, with_media) if in_order else []
    return {row: each for row, each in zip(in_order, hashes, strict=True) if each}
