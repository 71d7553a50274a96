"""The order of a whole run: from epoch and position to source and row.

How many rows each source gives to an epoch.

Spreads several sources evenly over a stretch of positions, with random access.

The sources are the leaves of a Huffman tree, and each fork deals its positions out to its two sides by
rounding. A fork strays from the exact ratio by half a row, or by one at the root, which deals at random.
Weights grow like Fibonacci numbers towards the root, so no source strays by two rows in any prefix.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.sampling.permutation import derive_key, permute, scramble
from vlm_data_plugin.sampling.subset import Subset

Strategy = Literal["concat", "under", "over", "once"]
Counts = tuple[int, ...]


class RowId(NamedTuple):
    source: int
    row: int


class MixtureSampler:
    def __init__(
        self,
        subsets: Sequence[Subset],
        *,
        seed: int,
        shuffle: bool,
        strategy: Strategy = "concat",
        weights: Sequence[float] | None = None,
    ) -> None:
        self.subsets = subsets
        self.seed = seed
        self.shuffle = shuffle
        self.phases = plan_phases(tuple(map(len, subsets)), strategy, weights, shuffle)
        self.rows_per_epoch = [sum(counts) for counts in zip(*self.phases, strict=True)]
        self._interleaves = [(sum(counts), Interleave(counts)) for counts in self.phases if any(counts)]

    def __len__(self) -> int:
        return sum(self.rows_per_epoch)

    def row_at(self, epoch: int, position: int) -> RowId:
        source, earlier = self._locate(epoch, position)
        subset = self.subsets[source]
        # Draws are counted across epochs, so an under-sampled source carries on through its unseen rows.
        lap, index = divmod(epoch * self.rows_per_epoch[source] + earlier, len(subset))
        if self.shuffle:
            return RowId(source, subset.shuffled(index, derive_key(self.seed, "rows", source, lap)))
        return RowId(source, subset[index])

    def substitutes(self, epoch: int, position: int) -> Iterator[RowId]:
        """Every other row that the same source has in this schedule, in an order fixed by the position."""
        original = self.row_at(epoch, position)
        subset = self.subsets[original.source]
        key = derive_key(self.seed, "substitutes", epoch, position)
        for index in range(subset.distinct):
            if (row := subset[permute(index, subset.distinct, key)]) != original.row:
                yield RowId(original.source, row)

    def _locate(self, epoch: int, position: int) -> tuple[int, int]:
        offset = position
        for phase, (length, interleave) in enumerate(self._interleaves):
            if 0 <= offset < length:
                key = derive_key(self.seed, "mix", epoch, phase) if self.shuffle else None
                source, earlier = interleave.locate(offset, key)
                return source, earlier + sum(past.counts[source] for _, past in self._interleaves[:phase])
            offset -= length
        raise IndexError(f"position {position} is outside an epoch of {len(self)} rows")


def plan_phases(sizes: Counts, strategy: Strategy, weights: Sequence[float] | None, shuffle: bool) -> list[Counts]:
    """An epoch as consecutive phases, each with its number of rows from every source.

    `concat` takes every row once. The others follow `weights`: `under` until a source runs out, `over` until
    all have, repeating the early ones, and `once` until all have, going on without the early ones.
    """
    if strategy == "concat" or len(sizes) == 1:
        if shuffle:
            return [sizes]
        return [tuple(size * (i == only) for i, size in enumerate(sizes)) for only in range(len(sizes))]
    shares = _parse_weights(weights, len(sizes))
    if strategy != "once":
        lengths = _lengths_at_exhaustion(sizes, shares)
        return [apportion(math.floor(min(lengths)) if strategy == "under" else math.ceil(max(lengths)), shares)]
    phases = []
    while any(shares := [share * (size > 0) for share, size in zip(shares, sizes, strict=True)]):
        phases.append(apportion(math.floor(min(_lengths_at_exhaustion(sizes, shares))), shares))
        sizes = tuple(size - taken for size, taken in zip(sizes, phases[-1], strict=True))
    return phases


def apportion(total: int, weights: Sequence[Fraction | int]) -> Counts:
    """Whole numbers that sum to `total`, each within one of its exact share."""
    whole = sum(weights)
    exact = [Fraction(total * weight, whole) for weight in weights]
    by_remainder = sorted(range(len(exact)), key=lambda i: exact[i] % 1, reverse=True)
    rounded_up = set(by_remainder[: total - sum(map(math.floor, exact))])
    return tuple(math.floor(share) + (i in rounded_up) for i, share in enumerate(exact))


def _lengths_at_exhaustion(sizes: Counts, shares: Sequence[Fraction]) -> list[Fraction]:
    whole = sum(shares)
    return [size * whole / share for size, share in zip(sizes, shares, strict=True) if share]


def _parse_weights(weights: Sequence[float] | None, sources: int) -> list[Fraction]:
    if weights is None:
        return [Fraction(1)] * sources
    if len(weights) != sources:
        raise StreamError(f"There are {len(weights)} mixing shares for {sources} datasets. Give one for each.")
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise StreamError(f"The mixing shares {list(weights)} must be 0 or more, and not all 0.")
    # Through the decimal text, so that 30 rows at 0.3 make 100 and not 99.
    return [Fraction(str(weight)) for weight in weights]


@dataclass(frozen=True)
class _Fork:
    light: "_Fork | int"
    heavy: "_Fork | int"
    light_rows: int
    rows: int

    def deal_evenly(self, position: int) -> tuple["_Fork | int", int]:
        before, after = ((2 * p * self.light_rows + self.rows) // (2 * self.rows) for p in (position, position + 1))
        return (self.light, before) if after > before else (self.heavy, position - before)

    def deal_at_random(self, position: int, key: int) -> tuple["_Fork | int", int]:
        """The light side gets one random position in each of `light_rows` equal stretches."""
        stretch = position * self.light_rows // self.rows
        start, stop = (-(-s * self.rows // self.light_rows) for s in (stretch, stretch + 1))
        chosen = start + scramble(key ^ stretch) % (stop - start)
        return (self.light, stretch) if position == chosen else (self.heavy, position - stretch - (position > chosen))


class Interleave:
    def __init__(self, counts: Sequence[int]) -> None:
        self.counts = counts
        self._present = [source for source, count in enumerate(counts) if count]
        self._all_equal = len({counts[source] for source in self._present}) == 1
        heap: list[tuple[int, int, _Fork | int]] = sorted((counts[source], source, source) for source in self._present)
        while len(heap) > 1:
            (light_rows, tiebreak, light), (heavy_rows, _, heavy) = heapq.heappop(heap), heapq.heappop(heap)
            rows = light_rows + heavy_rows
            heapq.heappush(heap, (rows, tiebreak, _Fork(light, heavy, light_rows, rows)))
        self._root = heap[0][2]

    def locate(self, position: int, key: int | None) -> tuple[int, int]:
        """The source at `position`, and how many earlier positions it has. No key means no randomness."""
        if key is None and self._all_equal:
            earlier, turn = divmod(position, len(self._present))
            return self._present[turn], earlier
        node = self._root
        if key is not None and isinstance(node, _Fork):
            node, position = node.deal_at_random(position, key)
        while isinstance(node, _Fork):
            node, position = node.deal_evenly(position)
        return node, position
