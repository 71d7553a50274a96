"""The rows of a source that take part in a run, after sampling and the validation split."""

from dataclasses import dataclass, replace

from vlm_data_plugin.sampling.permutation import derive_key, permute


@dataclass(frozen=True)
class Subset:
    """A sequence of row numbers, computed on demand: `subset[i]` is a row of the source.

    It takes `count` rows from the window [start, stop) of a fixed arrangement of range(population). A count above the
    window's size goes round it again, so a repeated row never comes from outside it.

    Checkpoints store the fields as a tuple, so their order must not change.
    """

    population: int
    start: int
    stop: int
    count: int
    key: int | None = None  # picks the arrangement; None keeps the order of the file
    block: int = 1  # rows that stay near each other, for sources that are read by blocks
    blocks_at_once: int = 0  # that a shuffle mixes together; 0 is all

    @classmethod
    def of(cls, population: int, key: int | None = None, blocks: tuple[int, int] | None = None) -> "Subset":
        """All the rows of a source. `blocks` is its `Blocks`, if it has any."""
        block, blocks_at_once = blocks or (1, 0)
        return cls(population, 0, population, population, key, block, blocks_at_once)

    @property
    def distinct(self) -> int:
        """The number of rows without repeats."""
        return min(self.count, self.stop - self.start)

    @property
    def held_out(self) -> "Subset":
        """The rows after the window, which for a training subset are those that `split` held out."""
        return replace(self, start=self.stop, stop=self.population, count=self.population - self.stop)

    def sample(self, count: int) -> "Subset":
        """The first `count` rows of the window, repeated if it has fewer. An empty window gives none."""
        return replace(self, count=count if self.stop > self.start else 0)

    def split(self, held_out: int) -> tuple["Subset", "Subset"]:
        """Two subsets with no row in common: the rest, and the last `held_out` rows of the window."""
        cut = self.stop - held_out
        return replace(self, stop=cut, count=cut - self.start), replace(self, start=cut, count=held_out)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self.count:
            raise IndexError(f"{index} is outside a selection of {self.count}")
        place = self.start + index % (self.stop - self.start)
        return place if self.key is None else self._permute_blocks(place, self.population, self.key)

    def shuffled(self, index: int, key: int) -> int:
        """The row at `index` after a shuffle: of the blocks, and then of the rows in `blocks_at_once` at a time."""
        if not self.blocks_at_once:
            return self[permute(index, self.count, key)]
        group_rows = self.block * self.blocks_at_once
        group_start = index - index % group_rows
        size = min(group_rows, self.count - group_start)
        index = group_start + permute(index - group_start, size, derive_key(key, group_start))
        return self[self._permute_blocks(index, self.count, key)]

    def _permute_blocks(self, index: int, size: int, key: int) -> int:
        """Where `index` goes when the whole blocks of range(size) are shuffled. A short last block stays last."""
        number, offset = divmod(index, self.block)
        whole_blocks = size // self.block
        if number >= whole_blocks:
            return index
        return permute(number, whole_blocks, key) * self.block + offset
