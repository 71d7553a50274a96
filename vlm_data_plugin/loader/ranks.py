"""This process's place among the ranks, and the collectives that the loader needs."""

import math
import sys
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

_SHORTEST_DEFAULT_TIMEOUT = 600  # NCCL's, in seconds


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
        if self._is_alone:
            return [value]
        values = [value] * self.size
        _distributed().all_gather_object(values, value)
        return values

    def share_of(self, items: range) -> range:
        """This rank's part of some work, such that `gather` brings all the parts together."""
        return items if self._is_alone else items[self.rank :: self.size]

    @property
    def _is_alone(self) -> bool:
        return self.size == 1 or not self.sees_all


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
