"""Describes the ranks of a run, and provides the all-gathers that the loader needs."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from vlm_data_plugin.sampling.rank_slice import RankSlice

T = TypeVar("T")

_SHORTEST_DEFAULT_TIMEOUT = 600  # NCCL's default, in seconds


@dataclass(frozen=True)
class Ranks:
    """The ranks of a run, as seen from one process.

    Attributes:
        rank: The global rank of this process.
        data_ranks: The data-parallel rank of every global rank. Ranks with the same data-parallel rank are peers: they
            split one batch by tensor, by sequence or by pipeline stage, and so load the same rows.
    """

    rank: int = 0
    data_ranks: Sequence[int] = (0,)

    @classmethod
    def consecutive(cls, rank: int, size: int, peers: int = 1) -> "Ranks":
        """Returns the ranks of a run of `size` processes, where every `peers` consecutive ranks share a batch."""
        return cls(rank, tuple(each // peers for each in range(size)))

    @property
    def size(self) -> int:
        return len(self.data_ranks)

    @property
    def data_rank(self) -> int:
        return self.data_ranks[self.rank]

    @cached_property
    def leaders(self) -> Sequence[int]:
        """The lowest rank in each group of peers. Only these ranks report rows, so that each row is counted once."""
        first = {data_rank: rank for rank, data_rank in reversed(list(enumerate(self.data_ranks)))}
        return [first[data_rank] for data_rank in range(len(first))]

    @property
    def data_size(self) -> int:
        """The number of data-parallel ranks."""
        return len(self.leaders)

    @property
    def leads(self) -> bool:
        """Whether this process is the leader of its group of peers."""
        return self.leaders[self.data_rank] == self.rank

    @property
    def sees_all(self) -> bool:
        """Whether `gather` reaches every rank. With several ranks, that needs a process group of the same size."""
        return self.size in (1, process_group_size())

    def gather(self, value: T) -> list[T]:
        """Returns the `value` of every rank, in rank order. Every rank must call this method.

        Without a matching process group, the list holds only this rank's value.
        """
        if self._is_alone:
            return [value]
        values = [value] * self.size
        _distributed().all_gather_object(values, value)
        return values

    def of_leaders(self, gathered: Sequence[T]) -> Sequence[T]:
        """Selects the leaders' values from the result of `gather`."""
        return gathered if self._is_alone else [gathered[rank] for rank in self.leaders]

    def gather_from_leaders(self, value: T) -> Sequence[T]:
        """Returns the `value` of each data-parallel rank. Every rank must call this method."""
        return self.of_leaders(self.gather(value))

    def share_of(self, items: range) -> range:
        """Returns the items that this rank should process, so that a `gather` of the results covers all `items`."""
        return items if self._is_alone else items[self.rank :: self.size]

    @property
    def _is_alone(self) -> bool:
        return self.size == 1 or not self.sees_all


@dataclass(frozen=True)
class Layout:
    """How the rows of a step are divided between ranks and micro-batches.

    With `has_full_steps`, no step is short. A step then takes the last rows of one pass over the data together with the
    first rows of the next pass.
    """

    ranks: Ranks
    batch_size: int
    accumulation: int = 1
    drop_last: bool = False
    has_full_steps: bool = False

    @property
    def rank_slice(self) -> RankSlice:
        full_step = self.batch_size * self.accumulation * self.has_full_steps
        return RankSlice(self.batch_size, self.ranks.data_rank, self.ranks.data_size, self.drop_last, full_step)


def process_group_size() -> int:
    """Returns the world size of the default process group, or 0 if there is no process group."""
    dist = _distributed()
    return int(dist.get_world_size()) if dist else 0


def process_group_timeout() -> float:
    """Returns how many seconds the other ranks will wait for this rank in an operation such as an all-gather."""
    if process_group_size() < 2:
        return math.inf
    group = _distributed().group.WORLD
    try:  # torch has no public API for the timeout
        return float(min(group._get_backend(device).options._timeout.total_seconds() for device in group._device_types))
    except (AttributeError, RuntimeError, ValueError):
        return _SHORTEST_DEFAULT_TIMEOUT


def _distributed() -> Any:
    """Returns `torch.distributed` if a process group is initialized, and otherwise None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None
