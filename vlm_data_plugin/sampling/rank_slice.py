"""Decides which positions of an epoch each rank loads.

The ranks take consecutive slices. An optimizer step therefore covers the same positions for any division of its global
batch into ranks, batch size and gradient accumulation. This is what lets a run resume on different hardware.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankSlice:
    """One rank's share of each batch of an epoch. In every method, `rows` is the number of positions in the epoch.

    All ranks have the same number of batches, so no rank waits for a rank that has finished. No position belongs to
    more than one rank.

    `full_step` is for a trainer that cannot take a short step. It is the number of rows or packs that this rank has in
    every step, and the length of an epoch is then rounded up to whole steps. For any other trainer it is 0.
    """

    batch_size: int
    rank: int = 0
    ranks: int = 1
    drop_last: bool = False
    full_step: int = 0

    def rounded_up(self, count: int, ranks: int = 1) -> int:
        """Returns the rows or packs that `ranks` ranks must have in an epoch, if they need at least `count`."""
        return count + -count % (self.full_step * ranks or 1)

    def batch_count(self, rows: int) -> int:
        """Returns the number of batches that each rank has in an epoch."""
        whole, rest = divmod(rows, self.batch_size * self.ranks)
        return whole + 1 if rest and not self.drop_last else whole

    def training_positions(self, batch: int, rows: int) -> range:
        """Returns the positions that this rank loads for a training batch.

        The epoch's last batch is divided evenly among the ranks. To make that possible, fewer than `ranks` padding
        positions are added, which are numbered from `rows` upward.
        """
        start = batch * self.batch_size * self.ranks
        left_per_rank = (rows - start + self.ranks - 1) // self.ranks  # rounded up
        size = min(self.batch_size, left_per_rank)
        return range(start + self.rank * size, start + (self.rank + 1) * size)

    def evaluation_positions(self, batch: int, rows: int) -> range:
        """Returns the positions that this rank loads for an evaluation batch. The last batch may be short or empty.

        The batches are the same as in a run with one rank, so the metrics do not depend on the number of ranks.
        """
        start = (batch * self.ranks + self.rank) * self.batch_size
        return range(start, min(start + self.batch_size, rows))
