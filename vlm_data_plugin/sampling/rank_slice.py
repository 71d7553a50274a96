"""Which positions of an epoch each rank loads.

Ranks take consecutive slices. An optimizer step therefore covers the same positions however its
global batch is divided into ranks, batch size and accumulation, which is what lets a run resume on other hardware.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankSlice:
    """One rank's share of an epoch of `rows` positions, batch by batch.

    All ranks have the same number of batches, so none waits for another that has finished, and no two share a position.
    """

    batch_size: int
    rank: int = 0
    ranks: int = 1
    drop_last: bool = False

    def batch_count(self, rows: int) -> int:
        whole, rest = divmod(rows, self.batch_size * self.ranks)
        return whole + 1 if rest and not self.drop_last else whole

    def training_positions(self, batch: int, rows: int) -> range:
        """The last batch is shared out evenly. Fewer than `ranks` of its positions are padding, from `rows` up."""
        start = batch * self.batch_size * self.ranks
        left_per_rank = (rows - start + self.ranks - 1) // self.ranks  # rounded up
        size = min(self.batch_size, left_per_rank)
        return range(start + self.rank * size, start + (self.rank + 1) * size)

    def evaluation_positions(self, batch: int, rows: int) -> range:
        """The batches that a single rank would make, so that metrics agree. The last may be short or empty."""
        start = (batch * self.ranks + self.rank) * self.batch_size
        return range(start, min(start + self.batch_size, rows))
