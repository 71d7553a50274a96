"""Hashes of a sample of each dataset's records, which show whether a row number still means the same record.

The order and the validation split are functions of row numbers. So a resumed run needs its records at the numbers that
they had, and every rank needs the same record at each number. docs/order.md gives the bounds of this check.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import xxhash

from vlm_data_plugin.protocols import Source
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.permutation import scramble
from vlm_data_plugin.sources.files import Files, record_hashes

Hashes = Sequence[Sequence[int]]  # pairs of a row number and the hash of its record

_SAMPLED_ROWS = 512  # of a whole dataset, and again of its held-out rows
_MOST_CHANGED = 0.1  # twice the share that a repair may have, so that chance does not refuse a repair
_SEARCHED_ROWS = 100_000


class Change(NamedTuple):
    """Why the rows of a dataset cannot be trusted."""

    evidence: str
    harmless_if: str  # what only the user can know


class RecordSample(NamedTuple):
    """The sample of one dataset. Broken records are left out. Checkpoints store the fields by name."""

    spread: Hashes  # evenly over the dataset, so they also tell what share of it has changed
    watched: Hashes = ()  # held-out rows, and the last row of each file, which any insertion or deletion moves

    @classmethod
    def of(cls, component: MixtureComponent) -> "RecordSample":
        source, subset = component.source, component.subset
        held = subset.population - subset.stop
        held_out = replace(subset, start=subset.stop, stop=subset.population, count=held)
        watched = {held_out[index] for index in _spread_over(held)} | set(_last_rows(source))
        spread = _spread_over(len(source))
        return cls(_hashes_of(source, spread), _hashes_of(source, sorted(watched.difference(spread))))

    def find_change(self, source: Source, kept: Sequence[range]) -> Change | None:
        """Returns the evidence that the records are not where they were, or None if the dataset was only repaired.

        Args:
            source: The dataset as it is now.
            kept: The rows of `source` that the sampled dataset had, as one range for each file.
        """
        starts = list(itertools.accumulate(map(len, kept), initial=0))

        def row_now(row: int) -> int:
            file = bisect.bisect_right(starts, row) - 1
            return kept[file][row - starts[file]]

        spread = {row_now(row): record_hash for row, record_hash in self.spread}
        watched = {row_now(row): record_hash for row, record_hash in self.watched}
        changed = _changed_rows(source, spread)
        move = _find_move(source, kept, spread | watched, changed + _changed_rows(source, watched))
        if move:
            before, now = map(source.locate, move)
            return Change(
                f"the record that was at {before} is now at {now}", "that is only a copy of a repaired record"
            )
        if len(changed) > math.ceil(_MOST_CHANGED * len(spread)):
            evidence = f"{len(changed):,} of {len(spread):,} sampled records have changed, and may have moved"
            return Change(evidence, "you only edited records, and every row has kept its position")
        return None


def digest_records(datasets: Iterable[LazyDataset]) -> list[tuple[str, str]]:
    """Returns the name of each dataset with a digest that is equal on all ranks whose copies have the same order."""
    digests = []
    for dataset in datasets:
        for component, config in zip(dataset.components, dataset.configs, strict=True):
            rows = len(component.source)
            hashes = [] if config.trust_row_order else _hashes_of(component.source, _spread_over(rows))
            digests.append((component.name, xxhash.xxh3_64_hexdigest(repr((rows, hashes)).encode())))
    return digests


def _spread_over(rows: int) -> list[int]:
    """One row from each of many equal stretches. A fixed stride could fall in step with a pattern in the data."""
    stretches = min(rows, _SAMPLED_ROWS)
    bounds = [rows * number // stretches for number in range(1, stretches + 1)]
    return [start + scramble(start) % (stop - start) for start, stop in itertools.pairwise([0, *bounds])]


def _hashes_of(source: Source, rows: Sequence[int]) -> list[list[int]]:
    hashes = record_hashes(source, rows)
    return [[row, record_hash] for row, record_hash in zip(rows, hashes, strict=True) if record_hash is not None]


def _changed_rows(source: Source, stored: dict[int, int]) -> list[int]:
    rows = sorted(stored)
    return [row for row, now in zip(rows, record_hashes(source, rows), strict=True) if now != stored[row]]


def _find_move(
    source: Source, kept: Sequence[range], stored: dict[int, int], changed: Sequence[int]
) -> tuple[int, int] | None:
    """Looks for the records of the `changed` rows, and returns the old and the new row of the first that is found.

    A record that has copies is no evidence, since one copy may have been repaired without the others.
    """
    copies = Counter(stored.values())
    missing = {stored[row]: row for row in changed if copies[stored[row]] == 1}
    if not missing:
        return None
    ends_of_grown_files = set(_last_rows(source)) - {file.stop - 1 for file in kept}
    found = _hashes_of(source, _rows_near([*missing.values(), *ends_of_grown_files], len(source)))
    copies = Counter(record_hash for _, record_hash in found)
    moves = ((missing[each], row) for row, each in found if each in missing and copies[each] == 1)
    return next(moves, None)


def _last_rows(source: Source) -> list[int]:
    """Returns the last row of each file, or of the whole source if it is a table or a slice."""
    counts = [rows for _, rows in source.file_rows] if isinstance(source, Files) else [len(source)]
    return [end - 1 for end in itertools.accumulate(counts) if end]


def _rows_near(centres: Sequence[int], rows: int) -> Sequence[int]:
    if rows <= _SEARCHED_ROWS:
        return range(rows)
    reach = math.ceil(_SEARCHED_ROWS / (2 * len(centres)))
    return sorted({row for centre in centres for row in range(max(centre - reach, 0), min(centre + reach + 1, rows))})
