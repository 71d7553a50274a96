"""The packs of each batch: how many there are, and how full, so that a rank's rows end with the trainer's epoch.

Checkpoints depend on these exact choices. A change here needs a new data state version.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vlm_data_plugin.plan.packer import Packer, Window, count_packs


class Pace(NamedTuple):
    """An upper bound on the packs that rows will need, while their lengths are not known.

    Checkpoints store the fields as a tuple, so their order must not change.
    """

    per_row: float
    scatter: float  # the margin for chance, which grows as the root of the rows

    def packs_for(self, rows: int) -> float:
        """One more than their share, since any of them may be as long as a pack. None needs more than its own."""
        return min(rows * self.per_row + math.sqrt(rows) * self.scatter + 1, rows)


@dataclass(frozen=True)
class PackSchedule:
    """Gives every rank `packs` packs in each epoch. Its length is the batches of one, of which the last may be short.

    With no `pace` every pack is full, and the rows run on without regard to epochs. With one, `packs` is an upper
    bound, and a pack leaves room only if the rest of the epoch's rows still fit in the packs after it. Rows that an
    epoch does not reach come first in the next. A rank with fewer rows than packs takes some of the next epoch's early.

    Batches after the last of the run's `epochs` take the rows that are still left. Each step of `accumulation` such
    batches shares those rows out as an epoch does.
    """

    packs: int
    batch_size: int
    pace: Pace | None = None
    epochs: int | None = None  # None if the run does not end with an epoch, or if that is not known yet
    accumulation: int = 1

    def __len__(self) -> int:
        return math.ceil(self.packs / self.batch_size)

    def window_for(self, number: int, window: Window, rows_per_epoch: int) -> Window:
        """Where that batch of the run starts: at `window`, unless whole epochs were passed over, as by `set_epoch`."""
        epoch, batch = divmod(number, len(self))
        start, packed = epoch * rows_per_epoch, window.next - len(window.waiting)
        starts_epoch = self.pace and batch == 0 and not self._is_after_the_run(epoch)
        return Window(start) if starts_epoch and abs(packed - start) >= rows_per_epoch else window

    def batch(self, number: int, packer: Packer, window: Window) -> tuple[list[list[int]], Window]:
        """The rows of each pack of that batch of the run, and the window after it."""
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
    """The next of `packs_left` packs, which share the rows before `end` evenly as far as that is safe."""
    window = packer.refilled(window)
    unmeasured = end - window.next
    if unmeasured < 0:
        return packer.pack(window, most_rows=1)
    lengths = list(filter(None, map(packer.length_of, window.waiting)))
    most_rows = max(len(lengths) + unmeasured - (packs_left - 1), 1)  # which leaves one for each later pack
    reserved = pace.packs_for(unmeasured)
    even_share = math.ceil((sum(lengths) + reserved * packer.capacity) / packs_left)
    if even_share < packer.capacity:
        rows, after = packer.pack(window, even_share, most_rows)
        if count_packs(list(map(packer.length_of, after.waiting)), packer.capacity) + reserved <= packs_left - 1:
            return rows, after
    return packer.pack(window, most_rows=most_rows)
