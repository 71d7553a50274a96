"""Selects the rows of a source that take part in a run, after sampling and the validation split."""

from dataclasses import dataclass, replace

import numpy as np

from vlm_data_plugin.sampling.permutation import Indices, derive_key, permute, permute_all


@dataclass(frozen=True)
class Subset:
    """A sequence of row numbers that is computed on demand: `subset[i]` is the number of a row of the source.

    The subset takes `count` rows from the window [start, stop) of a fixed ordering of range(population). If `count` is
    larger than the window, the window repeats, so a repeated row never comes from outside the window.

    Checkpoints store the fields as a tuple, so the order of the fields must not change.

    Attributes:
        population: The number of rows in the source.
        start: The first position of the window.
        stop: The position just after the window.
        count: The length of the subset, including repeats.
        key: Selects the ordering. None keeps the order of the file.
        block: The number of consecutive rows that stay near each other, for a source that is read in blocks.
        blocks_at_once: The number of blocks whose rows a shuffle mixes together. 0 means all blocks.
        has_near_substitutes: Whether the first substitutes for a row come from the blocks that are read with that row.
    """

    population: int
    start: int
    stop: int
    count: int
    key: int | None = None
    block: int = 1
    blocks_at_once: int = 0
    has_near_substitutes: bool = False

    @classmethod
    def of(cls, population: int, key: int | None = None) -> "Subset":
        """Returns the subset that has all the rows of a source."""
        return cls(population, 0, population, population, key)

    def in_blocks_of(self, other: "Subset") -> "Subset":
        """Returns this subset, shuffled by the same blocks as `other`."""
        return replace(
            self,
            block=other.block,
            blocks_at_once=other.blocks_at_once,
            has_near_substitutes=other.has_near_substitutes,
        )

    def read_with(self, index: int) -> range:
        """Returns the indices whose rows come from the same blocks as the row at `index`."""
        group_rows = self.block * self.blocks_at_once
        start = index - index % group_rows
        return range(start, min(start + group_rows, self.count))

    @property
    def distinct(self) -> int:
        """The number of different rows in the subset."""
        return min(self.count, self.stop - self.start)

    @property
    def held_out(self) -> "Subset":
        """The rows after the window. For a training subset, these are the rows that `split` held out."""
        return replace(self, start=self.stop, stop=self.population, count=self.population - self.stop)

    def sample(self, count: int) -> "Subset":
        """Returns a subset of the first `count` rows of the window, repeating the window if it has fewer rows.

        If the window is empty, the result is empty.
        """
        return replace(self, count=count if self.stop > self.start else 0)

    def split(self, held_out: int) -> tuple["Subset", "Subset"]:
        """Returns two disjoint subsets: the window without its last `held_out` rows, and those last rows."""
        cut = self.stop - held_out
        return replace(self, stop=cut, count=cut - self.start), replace(self, start=cut, count=held_out)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self.count:
            raise IndexError(f"{index} is outside a selection of {self.count}")
        position = self.start + index % (self.stop - self.start)
        return position if self.key is None else self._permute_blocks(position, self.population, self.key)

    def shuffled(self, index: int, key: int) -> int:
        """Returns the row at `index` after the shuffle that `key` selects.

        For a source that is read in blocks, the order of the blocks is shuffled, and then the rows are shuffled within
        each group of `blocks_at_once` blocks.
        """
        if not self.blocks_at_once:
            return self[permute(index, self.count, key)]
        group = self.read_with(index)
        index = group[permute(index - group.start, len(group), derive_key(key, group.start))]
        return self[self._permute_blocks(index, self.count, key)]

    def all_rows(self, key: int | None = None) -> Indices:
        """Returns `shuffled(index, key)` for every index at once, or `self[index]` if `key` is None."""
        indices = np.arange(self.count)
        if key is not None and self.blocks_at_once:
            for start in range(0, self.count, self.block * self.blocks_at_once):
                size = len(self.read_with(start))
                indices[start : start + size] = start + permute_all(np.arange(size), size, derive_key(key, start))
            indices = self._permute_all_blocks(indices, self.count, key)
        elif key is not None:
            indices = permute_all(indices, self.count, key)
        positions = self.start + indices % max(self.stop - self.start, 1)
        return positions if self.key is None else self._permute_all_blocks(positions, self.population, self.key)

    def _permute_all_blocks(self, indices: Indices, size: int, key: int) -> Indices:
        numbers, offsets = np.divmod(indices, self.block)
        is_whole = numbers < size // self.block
        numbers[is_whole] = permute_all(numbers[is_whole], size // self.block, key)
        rows: Indices = numbers * self.block + offsets
        return rows

    def _permute_blocks(self, index: int, size: int, key: int) -> int:
        """Maps `index` through a shuffle of the whole blocks of range(size). A short last block stays last."""
        number, offset = divmod(index, self.block)
        whole_blocks = size // self.block
        if number >= whole_blocks:
            return index
        return permute(number, whole_blocks, key) * self.block + offset
