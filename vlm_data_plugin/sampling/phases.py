"""Decides how many rows each source contributes to an epoch, and which source fills each position.

`plan_phases` divides an epoch into phases, in each of which the sources have fixed shares. `Phases` then finds the
source of any position.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, TypeAlias

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.sampling.permutation import scramble

Strategy = Literal["concat", "under", "over", "once"]  # see `plan_phases`
Counts = tuple[int, ...]  # a number of rows for each source
KeyOf = Callable[[int], int | None]  # returns the key that interleaves a phase at random, or None for a regular pattern
_Node: TypeAlias = "_Branch | int"  # a leaf is the number of a source

_ENDLESS = 2**50


def plan_phases(sizes: Counts, strategy: Strategy, weights: Sequence[float] | None, shuffle: bool) -> list[Counts]:
    """Divides an epoch into consecutive phases, and returns each phase's number of rows from every source.

    Args:
        sizes: The number of rows in each source.
        strategy: `concat` takes every row once. The other strategies mix the sources by `weights`. `under` stops when
            the first source runs out. `over` continues until all sources have run out, and repeats the sources that run
            out early. `once` also continues until all have run out, but without repeating any source.
        weights: The relative share of each source. None means equal shares.
        shuffle: Whether concatenated sources are mixed in one phase. If False, each source has its own phase.

    Raises:
        StreamError: If the strategy uses weights, and they are negative, not finite, all 0, or not one per source.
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
    """Splits `total` into whole numbers in proportion to `weights`.

    The numbers sum to `total`, and each differs from its exact share by less than 1. The shares with the largest
    remainders are rounded up.
    """
    weight_sum = sum(weights)
    exact = [Fraction(total * weight, weight_sum) for weight in weights]
    counts = [math.floor(share) for share in exact]
    left_over = total - sum(counts)
    by_remainder = sorted(range(len(exact)), key=lambda i: exact[i] % 1, reverse=True)
    for i in by_remainder[:left_over]:
        counts[i] += 1
    return tuple(counts)


def endless_phase(weights: Sequence[float]) -> Counts:
    """Returns a phase with these shares that is longer than any run. Raises StreamError as `plan_phases` does."""
    return apportion(_ENDLESS, _parse_weights(weights, len(weights)))


def total_counts(terms: Iterable[Sequence[int]]) -> Counts:
    """Returns the sum of the rows of each source."""
    return tuple(map(sum, zip(*terms, strict=True)))


def _phases_in_turn(sizes: Counts) -> list[Counts]:
    """Returns one phase for each source, which contains only that source."""
    sources = range(len(sizes))
    return [tuple(sizes[source] if source == phase else 0 for source in sources) for phase in sources]


def _phases_without_repeats(sizes: Counts, shares: Sequence[Fraction]) -> list[Counts]:
    """Returns phases that each end when a source runs out. The next phase mixes the sources that have rows left."""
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
    """Returns, for each source with a share above 0, the length of the mixture at which that source runs out."""
    share_sum = sum(shares)
    return [size * share_sum / share for size, share in zip(sizes, shares, strict=True) if share]


def _parse_weights(weights: Sequence[float] | None, sources: int) -> list[Fraction]:
    if weights is None:
        return [Fraction(1)] * sources
    if len(weights) != sources:
        raise StreamError(f"There are {len(weights)} mixing shares for {sources} datasets. Give one for each.")
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise StreamError(f"The mixing shares {list(weights)} must be 0 or more, and not all 0.")
    # Convert from the decimal text to avoid float error, so that 30 rows at 0.3 make a mixture of 100 rows, not 99.
    return [Fraction(str(weight)) for weight in weights]


class Phases:
    """Consecutive phases, with random access to the source of each position.

    Attributes:
        counts: The rows of each source in all the phases.
        rows: The number of positions.
    """

    def __init__(self, phases: Sequence[Counts], sources: int) -> None:
        self._nothing = (0,) * sources
        self._interleaves = [Interleave(counts) for counts in phases if any(counts)]
        self.counts = total_counts([self._nothing, *phases])
        self.rows = sum(self.counts)

    def locate(self, position: int, key_of: KeyOf) -> tuple[int, int]:
        """Returns the source at `position`, and the number of earlier positions that have that source."""
        for phase, interleave in enumerate(self._interleaves):
            if position < interleave.rows:
                source, in_this_phase = interleave.locate(position, key_of(phase))
                return source, sum(past.counts[source] for past in self._interleaves[:phase]) + in_this_phase
            position -= interleave.rows
        raise IndexError("the position is after the last phase")

    def counts_before(self, position: int, key_of: KeyOf) -> Counts:
        """Returns how many of the positions before `position` each source has."""
        terms = [self._nothing]
        for phase, interleave in enumerate(self._interleaves):
            terms.append(interleave.counts_before(max(position, 0), key_of(phase)))
            position -= interleave.rows
        return total_counts(terms)


class Interleave:
    """Spreads several sources evenly over the positions of one phase, with random access.

    The sources are the leaves of a Huffman tree. Each branch divides its positions between its two children by
    rounding. A branch deviates from the exact ratio by at most half a row, or by one row at the root, which assigns
    positions at random. Row counts grow at least like Fibonacci numbers toward the root, so in any prefix of the phase,
    every source is less than two rows from its exact share.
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
        """Returns the source at `position`, and the number of earlier positions in the phase that have that source.

        `key` selects a random interleaving. If `key` is None, the sources follow a regular pattern.
        """
        if key is None and self._all_equal:  # round robin
            earlier, turn = divmod(position, len(self._present))
            return self._present[turn], earlier
        node = self._root
        if key is not None and isinstance(node, _Branch):
            node, position = node.deal_at_random(position, key)
        while isinstance(node, _Branch):
            node, position = node.deal_evenly(position)
        return node, position

    def counts_before(self, position: int, key: int | None) -> Counts:
        """Returns how many of the positions before `position` each source has. `key` is as in `locate`."""
        if position >= self.rows:
            return self.counts
        counts = [0] * len(self.counts)
        if key is None and self._all_equal:
            for turn, source in enumerate(self._present):
                counts[source] = len(range(turn, position, len(self._present)))
            return tuple(counts)
        shares = [(self._root, position)]
        for node, rows in shares:
            if isinstance(node, _Branch):
                light = node.light_before(rows, key if node is self._root else None)
                shares += [(node.light, light), (node.heavy, rows - light)]
            else:
                counts[node] = rows
        return tuple(counts)


@dataclass(frozen=True)
class _Branch:
    """An inner node of the Huffman tree, which divides `rows` positions between two children.

    The `light` child has no more rows than the `heavy` child. Both `deal_` methods return the child that gets a
    position, and the position's index within that child.
    """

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
        """Splits the positions into `light_rows` equal ranges, and assigns one random position of each to `light`."""
        stretch = position * self.light_rows // self.rows
        start, stop = self._start_of(stretch), self._start_of(stretch + 1)
        chosen = start + scramble(key ^ stretch) % (stop - start)
        if position == chosen:
            return self.light, stretch
        light_before = stretch + 1 if position > chosen else stretch
        return self.heavy, position - light_before

    def light_before(self, position: int, key: int | None) -> int:
        """Returns how many earlier positions `light` has, if they are dealt at random with `key` or else evenly."""
        if key is None:
            return self._light_among_first(position)
        child, index = self.deal_at_random(position, key)
        return index if child is self.light else position - index

    def _light_among_first(self, positions: int) -> int:
        """Returns positions * light_rows / rows, rounded half up. Uses integers, because floats would not be exact."""
        return (2 * positions * self.light_rows + self.rows) // (2 * self.rows)

    def _start_of(self, stretch: int) -> int:
        """Returns the first position of a range, which is stretch * rows / light_rows, rounded up."""
        return (stretch * self.rows + self.light_rows - 1) // self.light_rows
