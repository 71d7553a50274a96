"""This process's place among the ranks, and the one collective that the loader needs."""

from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """`peers` consecutive ranks split one batch between them, by tensor or by sequence, and so load the same rows."""

    rank: int
    size: int
    peers: int = 1

    @property
    def data_rank(self) -> int:
        return self.rank // self.peers

    @property
    def data_size(self) -> int:
        return self.size // self.peers

    @property
    def leads(self) -> bool:
        """Whether this rank speaks for its peers, so that their rows count once."""
        return self.rank % self.peers == 0

    @property
    def sees_all(self) -> bool:
        """Whether `gather` hears from every rank. With several, that takes a process group of just these."""
        return self.size in (1, process_group_size())

    def gather(self, value: T) -> list[T]:
        """The value of each rank, in order, or else this one's alone. All ranks must call it."""
        if self.size == 1 or not self.sees_all:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values


def process_group_size() -> int:
    """0 if there is none."""
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 0
