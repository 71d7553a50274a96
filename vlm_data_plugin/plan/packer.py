"""Chooses the rows of each pack from a window that slides over one rank's rows.

Rows are numbered through the whole run. The oldest in the window always goes next, so none waits for long, and
the window empties at the end of an epoch, so no row comes again before all have come once.

Checkpoints depend on these exact choices. A change here needs a new data state version.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

_PACKS_IN_WINDOW = 8
_FEWEST_ROWS = 48  # in a window, however long they are
_MOST_ROWS = 4096  # however short


@dataclass(frozen=True)
class Window:
    """All the state of packing. Every row before `next` is either in a pack or `waiting`.

    Checkpoints store the fields as a tuple, so their order must not change.
    """

    next: int = 0  # the first row that has not entered
    waiting: tuple[int, ...] = ()  # oldest first


@dataclass(frozen=True)
class Packer:
    """Makes packs of at most `capacity` tokens, which no row may exceed.

    It has no state, so if `length_of` raises for a row that is not measured yet, the same window can be tried again.
    """

    capacity: int
    rows_per_epoch: int
    length_of: Callable[[int], int]  # 0 for an unusable row, which still joins a pack so that it is accounted for

    def pack(
        self, window: Window, most_tokens: int | None = None, most_rows: int | None = None
    ) -> tuple[list[int], Window]:
        """The next pack, which is the oldest usable row and those that best fill the rest, and the window after it.

        The limits make it smaller than it could be. The oldest row goes even if it is over `most_tokens`.
        """
        window = self.refilled(window)
        usable = list(filter(self.length_of, window.waiting))
        chosen = self._choose(usable, most_tokens or self.capacity)[:most_rows]
        if len(chosen) == len(usable):  # unusable rows go too, or they might make a pack of their own
            return list(window.waiting), Window(window.next)
        leading_unusable = takewhile(lambda row: not self.length_of(row), window.waiting)
        rows = [*leading_unusable, *chosen]
        still_waiting = sorted(set(window.waiting) - set(rows))
        return rows, Window(window.next, tuple(still_waiting))

    def _choose(self, usable: Sequence[int], most_tokens: int) -> list[int]:
        if not usable:
            return []
        oldest, *others = usable
        token_budget = max(most_tokens - self.length_of(oldest), 0)
        places = _best_fill(list(map(self.length_of, others)), token_budget)
        return [oldest, *(others[place] for place in places)]

    def refilled(self, window: Window) -> Window:
        """With enough rows to choose from, all of one epoch."""
        rows, next_row = list(window.waiting), window.next
        tokens = sum(map(self.length_of, rows))
        oldest = rows[0] if rows else next_row
        epoch_end = (oldest // self.rows_per_epoch + 1) * self.rows_per_epoch
        enough_tokens = _PACKS_IN_WINDOW * self.capacity
        while next_row < epoch_end and len(rows) < _MOST_ROWS:
            if tokens >= enough_tokens and len(rows) >= _FEWEST_ROWS:
                break
            tokens += self.length_of(next_row)
            rows.append(next_row)
            next_row += 1
        return Window(next_row, tuple(rows))


def count_packs(lengths: Sequence[int], capacity: int) -> float:
    """The packs that these rows make, with the last counted by how full it is."""
    packs = _all_packs(lengths, capacity)
    return len(packs) - 1 + sum(lengths[row] for row in packs[-1]) / capacity if packs else 0


def pack_shares(lengths: Sequence[int], capacity: int) -> list[float]:
    """How much of a pack each row takes, with its part of the room that stays empty. They add up to `count_packs`."""
    shares = [length / capacity for length in lengths]
    for rows in _all_packs(lengths, capacity)[:-1]:
        tokens = sum(lengths[row] for row in rows)
        for row in rows:
            shares[row] = lengths[row] / tokens if tokens else 1 / len(rows)
    return shares


def _all_packs(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    packer, window = Packer(capacity, len(lengths), lengths.__getitem__), Window()
    packs = []
    while window != Window(len(lengths)):
        rows, window = packer.pack(window)
        packs.append(rows)
    return packs


def _best_fill(lengths: Sequence[int], token_budget: int) -> list[int]:
    """The places of the lengths whose sum comes closest to the budget, taken from as early in the list as can be.

    This is subset sum, with integers as bit sets: bit n of sums[i] is set if some of the first i lengths add up to n.
    """
    sums = [1]
    for length in lengths:
        reachable = sums[-1]
        if reachable >> token_budget:  # an exact fill needs no later row
            break
        within_budget = (2 << token_budget) - 1
        sums.append((reachable | (reachable << length)) & within_budget)

    # Going back from the best sum, a length is taken only if the earlier ones cannot make up the total.
    total = sums[-1].bit_length() - 1
    places = []
    for place in reversed(range(len(sums) - 1)):
        is_reachable_without = (sums[place] >> total) & 1
        if not is_reachable_without:
            places.append(place)
            total -= lengths[place]
    return places[::-1]
