"""This process's place among the ranks, and the all-gathers that the loader needs."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from vlm_data_plugin.sampling.rank_slice import RankSlice

T = TypeVar("T")

_SHORTEST_DEFAULT_TIMEOUT = 600  # NCCL's, in seconds


@dataclass(frozen=True)
class Ranks:
    """This process among the ranks of a run.

    Attributes:
        rank: The number of this process.
        data_ranks: The data-parallel rank of every rank. Ranks with the same number are peers: they split one batch
            by tensor, by sequence or by pipeline stage, and so load the same rows.
    """

    rank: int = 0
    data_ranks: Sequence[int] = (0,)

    @classmethod
    def consecutive(cls, rank: int, size: int, peers: int = 1) -> "Ranks":
        """Returns the ranks of a run in which each `peers` ranks in turn share a batch."""
        return cls(rank, tuple(each // peers for each in range(size)))

    @property
    def size(self) -> int:
        return len(self.data_ranks)

    @property
    def data_rank(self) -> int:
        return self.data_ranks[self.rank]

    @cached_property
    def leaders(self) -> Sequence[int]:
        """The first rank of each data-parallel rank. It speaks for its peers, so that their rows count once."""
        first = {data_rank: rank for rank, data_rank in reversed(list(enumerate(self.data_ranks)))}
        return [first[data_rank] for data_rank in range(len(first))]

    @property
    def data_size(self) -> int:
        return len(self.leaders)

    @property
    def leads(self) -> bool:
        return self.leaders[self.data_rank] == self.rank

    @property
    def sees_all(self) -> bool:
        """Whether `gather` hears from every rank. With several, that takes a process group of just these."""
        return self.size in (1, process_group_size())

    def gather(self, value: T) -> list[T]:
        """The value of each rank, in order, or else this one's alone. All ranks must call it."""
        if self._is_alone:
            return [value]
        values = [value] * self.size
        _distributed().all_gather_object(values, value)
        return values

    def of_leaders(self, gathered: Sequence[T]) -> Sequence[T]:
        """Returns the values of the leaders among the result of `gather`."""
        return gathered if self._is_alone else [gathered[rank] for rank in self.leaders]

    def gather_from_leaders(self, value: T) -> Sequence[T]:
        """Returns the value of each data-parallel rank. All ranks must call it."""
        return self.of_leaders(self.gather(value))

    def share_of(self, items: range) -> range:
        """This rank's part of some work, such that `gather` brings all the parts together."""
        return items if self._is_alone else items[self.rank :: self.size]

    @property
    def _is_alone(self) -> bool:
        return self.size == 1 or not self.sees_all


@dataclass(frozen=True)
class Layout:
    """How the rows of a step are divided between ranks and micro-batches."""

    ranks: Ranks
    batch_size: int
    accumulation: int = 1
    drop_last: bool = False

    @property
    def rank_slice(self) -> RankSlice:
        return RankSlice(self.batch_size, self.ranks.data_rank, self.ranks.data_size, self.drop_last)


def process_group_size() -> int:
    """0 if there is none."""
    dist = _distributed()
    return int(dist.get_world_size()) if dist else 0


def process_group_timeout() -> float:
    """The seconds for which other ranks will wait for this one in a collective."""
    if process_group_size() < 2:
        return math.inf
    group = _distributed().group.WORLD
    try:  # torch has no public way to tell
        return float(min(group._get_backend(device).options._timeout.total_seconds() for device in group._device_types))
    except (AttributeError, RuntimeError, ValueError):
        return _SHORTEST_DEFAULT_TIMEOUT


def _distributed() -> Any:
    """`torch.distributed`, if it has a process group."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None
