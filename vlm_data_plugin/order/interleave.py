"""Spreads several sources evenly over a stretch of positions, with random access.

The sources are the leaves of a Huffman tree, and each fork deals its positions out to its two sides by
rounding. A fork strays from the exact ratio by half a row, or by one at the root, which deals at random.
Weights grow like Fibonacci numbers towards the root, so no source strays by two rows in any prefix.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from vlm_data_plugin.order.permutation import scramble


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
