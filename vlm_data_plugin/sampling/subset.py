"""The rows of a source that take part in a run, after sampling and the validation split."""

from dataclasses import dataclass, replace

from vlm_data_plugin.sampling.permutation import derive_key, permute


@dataclass(frozen=True)
class Subset:
    """`count` rows from the window [start, stop) of a fixed arrangement of range(population).

    A count above the window's size goes round it again, so a repeated row never comes from outside it.
    """

    population: int
    start: int
    stop: int
    count: int
    key: int | None = None  # None keeps the order of the file
    block: int = 1  # rows that stay near each other, for sources that are read by blocks
    blocks_at_once: int = 0  # 0 is all

    @classmethod
    def of(cls, population: int, key: int | None = None, blocks: tuple[int, int] | None = None) -> "Subset":
        return cls(population, 0, population, population, key, *blocks or (1, 0))

    @property
    def distinct(self) -> int:
        return min(self.count, self.stop - self.start)

    def sample(self, count: int) -> "Subset":
        return replace(self, count=count if self.stop > self.start else 0)

    def split(self, held_out: int) -> tuple["Subset", "Subset"]:
        """Two selections with no row in common: the rest, and the last `held_out` rows of the window."""
        cut = self.stop - held_out
        return replace(self, stop=cut, count=cut - self.start), replace(self, start=cut, count=held_out)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self.count:
            raise IndexError(f"{index} is outside a selection of {self.count}")
        place = self.start + index % (self.stop - self.start)
        return place if self.key is None else self._move_blocks(place, self.population, self.key)

    def shuffled(self, index: int, key: int) -> int:
        """The row at `index` after a shuffle: of the blocks, and then of the rows in so many blocks at a time."""
        if not self.blocks_at_once:
            return self[permute(index, self.count, key)]
        start = index - index % (span := self.block * self.blocks_at_once)
        index = start + permute(index - start, min(span, self.count - start), derive_key(key, start))
        return self[self._move_blocks(index, self.count, key)]

    def _move_blocks(self, index: int, size: int, key: int) -> int:
        number, offset = divmod(index, self.block)
        return permute(number, size // self.block, key) * self.block + offset if number < size // self.block else index
