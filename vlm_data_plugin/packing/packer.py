"""Chooses the rows of each pack from a window that slides over one rank's rows.

Rows are numbered through the whole run. The oldest in the window always goes next, so none waits for long, and
the window empties at the end of an epoch, so no row comes again before all have come once.

Checkpoints depend on these exact choices. A change here needs a new data state version.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

_PACKS_IN_WINDOW = 8
_FEWEST_ROWS, _MOST_ROWS = 48, 4096


@dataclass(frozen=True)
class Window:
    next: int = 0  # the first row that has not entered
    waiting: tuple[int, ...] = ()


@dataclass(frozen=True)
class Packer:
    capacity: int
    rows_per_epoch: int
    length_of: Callable[[int], int]  # 0 for an unusable row, which rides along so that it is accounted for

    def pack(self, window: Window) -> tuple[list[int], Window]:
        """The rows of the next pack, and the window after it."""
        window = self._refilled(window)
        unusable = list(takewhile(lambda row: not self.length_of(row), window.waiting))
        usable = list(filter(self.length_of, window.waiting))
        chosen = usable[:1]
        if chosen:
            others = _fullest(list(map(self.length_of, usable[1:])), self.capacity - self.length_of(chosen[0]))
            chosen += [usable[1 + place] for place in others]
        if len(chosen) == len(usable):
            return list(window.waiting), Window(window.next)
        return unusable + chosen, Window(window.next, tuple(sorted(set(window.waiting) - {*unusable, *chosen})))

    def _refilled(self, window: Window) -> Window:
        rows, row = list(window.waiting), window.next
        tokens = sum(map(self.length_of, rows))
        end = ((rows[0] if rows else row) // self.rows_per_epoch + 1) * self.rows_per_epoch
        while row < end and len(rows) < (_MOST_ROWS if tokens < _PACKS_IN_WINDOW * self.capacity else _FEWEST_ROWS):
            tokens += self.length_of(row)
            rows.append(row)
            row += 1
        return Window(row, tuple(rows))


def count_packs(lengths: Sequence[int], capacity: int) -> float:
    """The packs that these rows make, with the last counted by how full it is."""
    packer, window, packs = Packer(capacity, len(lengths), lengths.__getitem__), Window(), 0
    while True:
        rows, window = packer.pack(window)
        if window == Window(len(lengths)):
            return packs + sum(lengths[row] for row in rows) / capacity
        packs += 1


def _fullest(lengths: Sequence[int], room: int) -> list[int]:
    """The places of the lengths whose sum comes closest to `room`, taken from as early in the list as can be."""
    sums = [1]  # bit n of sums[i] is set if some of the first i lengths add up to n
    for length in lengths:
        if sums[-1] >> room:
            break
        sums.append((sums[-1] | sums[-1] << length) & ((2 << room) - 1))
    total, places = sums[-1].bit_length() - 1, []
    for place in reversed(range(len(sums) - 1)):
        if not sums[place] >> total & 1:
            places.append(place)
            total -= lengths[place]
    return places[::-1]
