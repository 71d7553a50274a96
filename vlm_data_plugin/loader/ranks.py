"""This process's place among the ranks, and the few collectives that accounting needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: Any
    peers: int = 1  # consecutive ranks that split one batch between them, by tensor or by sequence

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

    def add_up(self, counts: Sequence[int]) -> list[int]:
        if self.size == 1:
            return list(counts)
        totals = torch.tensor(counts, device=self.device)
        dist.all_reduce(totals)
        return list(totals.tolist())

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
