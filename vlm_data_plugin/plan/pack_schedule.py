"""Decides how many packs each micro-batch has and how full they are, so that a rank's rows end with the epoch.

Checkpoints depend on these exact choices. A change here needs a new data state version.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vlm_data_plugin.plan.packer import Packer, Window, count_packs


class Pace(NamedTuple):
    """An upper bound on the packs that rows will need, for use while the lengths of those rows are unknown.

    Checkpoints store the fields as a tuple, so the order of the fields must not change.
    """

    per_row: float  # an upper bound on the mean share of a pack that a row takes
    scatter: float  # the margin for random variation, which is multiplied by the square root of the number of rows

    def packs_for(self, rows: int) -> float:
        """Returns the upper bound on the packs that this many unmeasured rows need.

        The bound includes one extra pack, because any row may be as long as a pack. It is never more than one pack for
        each row.
        """
        return min(rows * self.per_row + math.sqrt(rows) * self.scatter + 1, rows)


@dataclass(frozen=True)
class PackSchedule:
    """Gives every rank `packs` packs in each epoch.

    The schedule's `len` is the number of micro-batches in an epoch. The last micro-batch may have fewer packs.

    Without a `pace`, every pack is full, and the rows continue across the ends of epochs. With a `pace`, `packs` is an
    upper bound, and a pack is left partly empty only if the rest of the epoch's rows still fit in the later packs. Rows
    that an epoch does not reach come first in the next epoch. A rank with fewer rows than packs takes some rows of the
    next epoch early.

    Micro-batches after the run's last epoch take the rows that are still left. Each step of `accumulation` such
    micro-batches spreads those rows over its packs in the same way as an epoch does.
    """

    packs: int
    batch_size: int
    pace: Pace | None = None
    epochs: int | None = None  # the run's epochs; None if the run does not end with an epoch, or is not yet known to
    accumulation: int = 1

    def __len__(self) -> int:
        return math.ceil(self.packs / self.batch_size)

    def window_for(self, number: int, window: Window, rows_per_epoch: int) -> Window:
        """Returns the window from which micro-batch `number` of the run starts.

        The result is `window`, unless whole epochs were skipped, for example by `set_epoch`.
        """
        epoch, batch = divmod(number, len(self))
        start, packed = epoch * rows_per_epoch, window.next - len(window.waiting)
        starts_epoch = self.pace and batch == 0 and not self._is_after_the_run(epoch)
        return Window(start) if starts_epoch and abs(packed - start) >= rows_per_epoch else window

    def batch(self, number: int, packer: Packer, window: Window) -> tuple[list[list[int]], Window]:
        """Returns the rows of each pack of micro-batch `number` of the run, and the window after that micro-batch."""
        epoch, batch = divmod(number, len(self))
        window, end = self.window_for(number, window, packer.rows_per_epoch), (epoch + 1) * packer.rows_per_epoch
        countdown = list(range(self.packs, 0, -1)[batch * self.batch_size :][: self.batch_size])
        if self.epochs and self._is_after_the_run(epoch):
            end, in_step = self.epochs * packer.rows_per_epoch, self.accumulation * self.batch_size
            countdown = [min(left, in_step - (self.packs - left) % in_step) for left in countdown]
        packs = []
        for packs_left in countdown:
            rows, window = _paced(packer, window, self.pace, end, packs_left) if self.pace else packer.pack(window)
            packs.append(rows)
        return packs, window

    def _is_after_the_run(self, epoch: int) -> bool:
        return self.epochs is not None and epoch >= self.epochs


def _paced(packer: Packer, window: Window, pace: Pace, end: int, packs_left: int) -> tuple[list[int], Window]:
    """Returns the rows of the next pack, and the window after that pack.

    The rows before `end` are spread evenly over the `packs_left` remaining packs, as far as the later packs can still
    be expected to hold the rest.
    """
    window = packer.refilled(window)
    unmeasured = end - window.next
    if unmeasured < 0:
        return packer.pack(window, most_rows=1)
    lengths = list(filter(None, map(packer.length_of, window.waiting)))
    most_rows = max(len(lengths) + unmeasured - (packs_left - 1), 1)  # leaves a row for each later pack
    reserved = pace.packs_for(unmeasured)
    even_share = math.ceil((sum(lengths) + reserved * packer.capacity) / packs_left)
    if even_share < packer.capacity:
        rows, after = packer.pack(window, even_share, most_rows)
        if count_packs(list(map(packer.length_of, after.waiting)), packer.capacity) + reserved <= packs_left - 1:
            return rows, after
    return packer.pack(window, most_rows=most_rows)
