"""Chooses the rows of each pack from a window that slides over one rank's rows.

Rows are numbered through the whole run. The oldest row in the window always goes into the next pack, so no row waits
for long. The window empties at the end of an epoch, so no row is repeated before every row has been packed once.

Checkpoints depend on these exact choices. A change here needs a new data state version.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

_PACKS_IN_WINDOW = 8  # a window is filled with enough tokens for this many packs
_FEWEST_ROWS = 48  # the fewest rows that a window is filled with, however long the rows are
_MOST_ROWS = 4096  # the most rows in a window, however short the rows are


@dataclass(frozen=True)
class Window:
    """The whole state of packing on one rank. Every row before `next` is either in a pack or in `waiting`.

    Checkpoints store the fields as a tuple, so the order of the fields must not change.
    """

    next: int = 0  # the first row that has not entered the window
    waiting: tuple[int, ...] = ()  # the rows that wait for a pack, oldest first


@dataclass(frozen=True)
class Packer:
    """Makes packs of at most `capacity` tokens. No row may be longer than `capacity`.

    A packer has no state. If `length_of` raises for a row that is not measured yet, the same window can be tried again
    later.

    Attributes:
        capacity: The token budget of a pack.
        rows_per_epoch: The number of rows that this rank has in an epoch.
        length_of: Returns the tokens of the row with a given number. An unusable row has length 0, and still joins a
            pack so that the row is counted.
    """

    capacity: int
    rows_per_epoch: int
    length_of: Callable[[int], int]

    def pack(
        self, window: Window, most_tokens: int | None = None, most_rows: int | None = None
    ) -> tuple[list[int], Window]:
        """Returns the rows of the next pack, and the window after that pack.

        The pack has the oldest usable row, and the rows that best fill the remaining token budget. `most_tokens` and
        `most_rows` make the pack smaller than it could be. The oldest row is taken even if it exceeds `most_tokens`.
        """
        window = self.refilled(window)
        usable = list(filter(self.length_of, window.waiting))
        chosen = self._choose(usable, most_tokens or self.capacity)[:most_rows]
        # Take the unusable rows too. Otherwise they might form a pack with no usable row.
        if len(chosen) == len(usable):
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
        indices = _best_fill(list(map(self.length_of, others)), token_budget)
        return [oldest, *(others[index] for index in indices)]

    def refilled(self, window: Window) -> Window:
        """Returns the window with enough rows added to choose a pack from. All rows of a window are of one epoch."""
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
    """Returns how many packs rows of these lengths make. The last pack counts as the fraction of it that is filled."""
    packs = _all_packs(lengths, capacity)
    return len(packs) - 1 + sum(lengths[row] for row in packs[-1]) / capacity if packs else 0


def pack_shares(lengths: Sequence[int], capacity: int) -> list[float]:
    """Returns the share of a pack that each row takes, including the row's part of the pack's unused space.

    The shares add up to `count_packs`.
    """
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
    """Returns the indices of the lengths whose sum is closest to the budget without exceeding it.

    Earlier lengths are preferred. This is the subset sum problem, with integers as bit sets: bit n of sums[i] is set if
    some of the first i lengths add up to n.
    """
    sums = [1]
    for length in lengths:
        reachable = sums[-1]
        if reachable >> token_budget:  # an exact fill needs no later row
            break
        within_budget = (2 << token_budget) - 1
        sums.append((reachable | (reachable << length)) & within_budget)

    # Work backward from the best sum. A length is taken only if the earlier lengths cannot make up the total.
    total = sums[-1].bit_length() - 1
    indices = []
    for index in reversed(range(len(sums) - 1)):
        is_reachable_without = (sums[index] >> total) & 1
        if not is_reachable_without:
            indices.append(index)
            total -= lengths[index]
    return indices[::-1]
