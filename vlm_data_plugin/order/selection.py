"""The rows of a source that take part in a run, after sampling and the validation split."""

from dataclasses import dataclass, replace

from vlm_data_plugin.order.permutation import permute


@dataclass(frozen=True)
class Selection:
    """`count` rows from the window [start, stop) of a fixed arrangement of range(population).

    A count above the window's size goes round it again, so a repeated row never comes from outside it.
    """

    population: int
    start: int
    stop: int
    count: int
    key: int | None = None  # None keeps the order of the file

    @classmethod
    def of(cls, population: int, key: int | None = None) -> "Selection":
        return cls(population, 0, population, population, key)

    @property
    def distinct(self) -> int:
        return min(self.count, self.stop - self.start)

    def sample(self, count: int) -> "Selection":
        return replace(self, count=count if self.stop > self.start else 0)

    def split(self, held_out: int) -> tuple["Selection", "Selection"]:
        """Two selections with no row in common: the rest, and the last `held_out` rows of the window."""
        cut = self.stop - held_out
        return replace(self, stop=cut, count=cut - self.start), replace(self, start=cut, count=held_out)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self.count:
            raise IndexError(f"{index} is outside a selection of {self.count}")
        place = self.start + index % (self.stop - self.start)
        return place if self.key is None else permute(place, self.population, self.key)
