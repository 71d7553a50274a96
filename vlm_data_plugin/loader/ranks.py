"""This process's place among the ranks, and the collectives that the loader needs."""

import logging
import math
import sys
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

from vlm_data_plugin.log import announce

T = TypeVar("T")

_SHORTEST_DEFAULT_TIMEOUT = 600  # NCCL's, in seconds
_TIME_TO_CONNECT = timedelta(seconds=60)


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

    def gather(self, value: T, group: Any = None) -> list[T]:
        """The value of each rank, in order, or else this one's alone. All ranks must call it."""
        if self._is_alone:
            return [value]
        values = [value] * self.size
        _distributed().all_gather_object(values, value, group)
        return values

    def gather_on_cpu(self, value: T) -> list[T]:
        """The same, in a group of our own, so that it neither uses the GPUs nor waits for them."""
        return self.gather(value, None if self._is_alone else _cpu_group(self, _distributed().group.WORLD))

    def share_of(self, items: range) -> range:
        """This rank's part of some work, such that `gather` brings all the parts together."""
        return items if self._is_alone else items[self.rank :: self.size]

    @property
    def _is_alone(self) -> bool:
        return self.size == 1 or not self.sees_all


@lru_cache(maxsize=1)
def _cpu_group(ranks: Ranks, default_group: object) -> Any:
    """None if gloo cannot join the nodes, as on many clusters where only NCCL has been set up.

    Then some ranks fail at once, while others wait for as long as the group's timeout. So a short-lived one goes first.
    """
    dist, trial, failure = _distributed(), None, None
    ranks.gather(None)  # the time to connect counts from when all are here
    try:
        trial = dist.new_group(backend="gloo", timeout=_TIME_TO_CONNECT)
    except RuntimeError as error:
        failure = str(error)
    failures = [failure for failure in ranks.gather(failure) if failure]
    if trial:
        dist.destroy_process_group(trial)
    if not failures:
        return dist.new_group(backend="gloo", timeout=timedelta(seconds=process_group_timeout()))
    announce(
        f"The ranks cannot connect by gloo ({failures[0]}), so they exchange the lengths of rows in the trainer's own "
        "process group. Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes.",
        logging.WARNING,
    )
    return None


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
