"""The order of a whole run: from an epoch and a position to a source and a row.

`plan_phases` decides how many rows each source gives to an epoch, `Interleave` which source has each position, and
the source's `Subset` which of its rows that is. `MixtureSampler` joins the three.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.sampling.permutation import derive_key, permute, scramble
from vlm_data_plugin.sampling.subset import Subset

Strategy = Literal["concat", "under", "over", "once"]  # see `plan_phases`
Counts = tuple[int, ...]  # a number of rows for each source
_Node: TypeAlias = "_Branch | int"  # a leaf is the number of a source


class RowId(NamedTuple):
    """A row of a mixture: the number of its component, and that of its record in the component's source."""

    component: int
    row: int


class MixtureSampler:
    """Gives the row at any position of any epoch, without going through the earlier ones.

    Every epoch has `len` positions, and `rows_per_epoch[i]` of them go to `subsets[i]`. The same arguments give the
    same rows in every process. Raises StreamError if the strategy needs `weights` and they are impossible.
    """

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
        self._interleaves = [Interleave(counts) for counts in self.phases if any(counts)]

    def __len__(self) -> int:
        return sum(self.rows_per_epoch)

    def row_at(self, epoch: int, position: int) -> RowId:
        """Raises IndexError for a position outside the epoch."""
        source, earlier = self._locate(epoch, position)
        subset = self.subsets[source]
        # Draws are counted across epochs, so an under-sampled source carries on through its unseen rows.
        draws = epoch * self.rows_per_epoch[source] + earlier
        passes, index = divmod(draws, len(subset))
        if self.shuffle:
            return RowId(source, subset.shuffled(index, derive_key(self.seed, "rows", source, passes)))
        return RowId(source, subset[index])

    def substitutes(self, epoch: int, position: int) -> Iterator[RowId]:
        """What may replace an unusable row: every other row of its subset, in an order fixed by the position."""
        original = self.row_at(epoch, position)
        subset = self.subsets[original.component]
        key = derive_key(self.seed, "substitutes", epoch, position)
        for index in range(subset.distinct):
            row = subset[permute(index, subset.distinct, key)]
            if row != original.row:
                yield RowId(original.component, row)

    def _locate(self, epoch: int, position: int) -> tuple[int, int]:
        """The source at `position`, and how many earlier positions of the epoch it has."""
        offset = position
        for phase, interleave in enumerate(self._interleaves):
            if 0 <= offset < interleave.rows:
                key = derive_key(self.seed, "mix", epoch, phase) if self.shuffle else None
                source, in_this_phase = interleave.locate(offset, key)
                in_earlier_phases = sum(past.counts[source] for past in self._interleaves[:phase])
                return source, in_earlier_phases + in_this_phase
            offset -= interleave.rows
        raise IndexError(f"position {position} is outside an epoch of {len(self)} rows")


def plan_phases(sizes: Counts, strategy: Strategy, weights: Sequence[float] | None, shuffle: bool) -> list[Counts]:
    """An epoch as consecutive phases, each with its number of rows from every source.

    `concat` takes every row once. The others follow `weights`: `under` until a source runs out, `over` until
    all have, repeating the early ones, and `once` until all have, going on without the early ones.
    """
    if strategy == "concat" or len(sizes) == 1:
        return [sizes] if shuffle else _phases_in_turn(sizes)
    shares = _parse_weights(weights, len(sizes))
    if strategy == "once":
        return _phases_without_repeats(sizes, shares)
    lengths = _lengths_at_exhaustion(sizes, shares)
    length = math.floor(min(lengths)) if strategy == "under" else math.ceil(max(lengths))
    return [apportion(length, shares)]


def apportion(total: int, weights: Sequence[Fraction | int]) -> Counts:
    """Whole numbers that sum to `total`, each within one of its exact share. The largest remainders round up."""
    weight_sum = sum(weights)
    exact = [Fraction(total * weight, weight_sum) for weight in weights]
    counts = [math.floor(share) for share in exact]
    left_over = total - sum(counts)
    by_remainder = sorted(range(len(exact)), key=lambda i: exact[i] % 1, reverse=True)
    for i in by_remainder[:left_over]:
        counts[i] += 1
    return tuple(counts)


def _phases_in_turn(sizes: Counts) -> list[Counts]:
    """One phase for each source, with that source alone."""
    sources = range(len(sizes))
    return [tuple(sizes[source] if source == phase else 0 for source in sources) for phase in sources]


def _phases_without_repeats(sizes: Counts, shares: Sequence[Fraction]) -> list[Counts]:
    """A phase ends when a source runs out, and the next goes on by the shares of those that have rows left."""
    phases: list[Counts] = []
    left = sizes
    while True:
        shares = [share if rows > 0 else Fraction(0) for share, rows in zip(shares, left, strict=True)]
        if not any(shares):
            return phases
        length = math.floor(min(_lengths_at_exhaustion(left, shares)))
        phase = apportion(length, shares)
        phases.append(phase)
        left = tuple(rows - taken for rows, taken in zip(left, phase, strict=True))


def _lengths_at_exhaustion(sizes: Counts, shares: Sequence[Fraction]) -> list[Fraction]:
    """For each source that has a share, how long the mixture is when that source runs out."""
    share_sum = sum(shares)
    return [size * share_sum / share for size, share in zip(sizes, shares, strict=True) if share]


def _parse_weights(weights: Sequence[float] | None, sources: int) -> list[Fraction]:
    if weights is None:
        return [Fraction(1)] * sources
    if len(weights) != sources:
        raise StreamError(f"There are {len(weights)} mixing shares for {sources} datasets. Give one for each.")
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise StreamError(f"The mixing shares {list(weights)} must be 0 or more, and not all 0.")
    # Through the decimal text, so that 30 rows at 0.3 make 100 and not 99.
    return [Fraction(str(weight)) for weight in weights]


class Interleave:
    """Spreads several sources evenly over the positions of one phase, with random access.

    The sources are the leaves of a Huffman tree, and each branch deals its positions out to its two sides by
    rounding. A branch strays from the exact ratio by half a row, or by one at the root, which deals at random.
    Weights grow like Fibonacci numbers towards the root, so no source strays by two rows in any prefix.
    """

    def __init__(self, counts: Counts) -> None:
        self.counts = counts
        self.rows = sum(counts)
        self._present = [source for source, count in enumerate(counts) if count]
        self._all_equal = len({counts[source] for source in self._present}) == 1
        # The middle number breaks ties, so that nodes are never compared. A sorted list is a heap.
        heap: list[tuple[int, int, _Node]] = sorted((counts[source], source, source) for source in self._present)
        while len(heap) > 1:
            light_rows, tiebreak, light = heapq.heappop(heap)
            heavy_rows, _, heavy = heapq.heappop(heap)
            rows = light_rows + heavy_rows
            heapq.heappush(heap, (rows, tiebreak, _Branch(light, heavy, light_rows, rows)))
        _, _, self._root = heap[0]

    def locate(self, position: int, key: int | None) -> tuple[int, int]:
        """The source at `position`, and how many earlier positions it has. No key means no randomness."""
        if key is None and self._all_equal:  # round robin
            earlier, turn = divmod(position, len(self._present))
            return self._present[turn], earlier
        node = self._root
        if key is not None and isinstance(node, _Branch):
            node, position = node.deal_at_random(position, key)
        while isinstance(node, _Branch):
            node, position = node.deal_evenly(position)
        return node, position


@dataclass(frozen=True)
class _Branch:
    """Has `rows` positions. To deal one is to find the side that gets it, and its position within that side."""

    light: _Node
    heavy: _Node
    light_rows: int
    rows: int

    def deal_evenly(self, position: int) -> tuple[_Node, int]:
        light_before = self._light_among_first(position)
        if self._light_among_first(position + 1) > light_before:
            return self.light, light_before
        return self.heavy, position - light_before

    def deal_at_random(self, position: int, key: int) -> tuple[_Node, int]:
        """The light side gets one random position in each of `light_rows` equal stretches."""
        stretch = position * self.light_rows // self.rows
        start, stop = self._start_of(stretch), self._start_of(stretch + 1)
        chosen = start + scramble(key ^ stretch) % (stop - start)
        if position == chosen:
            return self.light, stretch
        light_before = stretch + 1 if position > chosen else stretch
        return self.heavy, position - light_before

    def _light_among_first(self, positions: int) -> int:
        """positions * light_rows / rows, rounded half up. Floats would not be exact."""
        return (2 * positions * self.light_rows + self.rows) // (2 * self.rows)

    def _start_of(self, stretch: int) -> int:
        """stretch * rows / light_rows, rounded up."""
        return (stretch * self.rows + self.light_rows - 1) // self.light_rows
