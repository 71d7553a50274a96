"""Reads whichever limit is closest: the machine's, a control group's, or `memory_limit`."""

import contextlib
import os
from dataclasses import dataclass

import psutil

from vlm_data_plugin.config import parse_memory_limit
from vlm_data_plugin.log import format_bytes
from vlm_data_plugin.memory.cgroup import limited_cgroups
from vlm_data_plugin.memory.node import node_board
from vlm_data_plugin.memory.processes import ProcessTree

_MARGIN_SHARE = 0.1  # for what the trainer allocates between two readings
_LARGEST_MARGIN = 16 * 2**30


@dataclass(frozen=True)
class Reading:
    origin: str
    limit: int
    used: int
    ranks: int = 1

    @property
    def spare(self) -> int:
        """This rank's share of what is free below the safety margin. Negative under pressure."""
        margin = min(int(self.limit * _MARGIN_SHARE), _LARGEST_MARGIN)
        return (self.limit - margin - self.used) // self.ranks

    def __str__(self) -> str:
        return f"{format_bytes(self.used)} of {format_bytes(self.limit)} in use ({self.origin})"


class Gauge:
    def __init__(self, memory_limit: str) -> None:
        self._cgroups = limited_cgroups()
        total = min([psutil.virtual_memory().total, *filter(None, (group.limit() for group in self._cgroups))])
        self._job_limit = parse_memory_limit(memory_limit, total)
        self._tree = ProcessTree()
        self._board = node_board()

    def read(self) -> Reading:
        own = self._tree.used() if self._job_limit else 0
        peers = self._board.exchange(own) if self._board else [own]
        ranks = max(len(peers), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        machine = psutil.virtual_memory()
        readings = [Reading("this machine", machine.total, machine.total - machine.available, ranks)]
        for group in self._cgroups:
            with contextlib.suppress(OSError):
                if limit := group.limit():
                    readings.append(Reading(f"cgroup {group.folder}", limit, group.used(), ranks))
        if self._job_limit:
            # A rank that has not posted yet is taken to be like those that have.
            job = sum(peers) * ranks // len(peers) + self._tree.launcher_bytes
            readings.append(Reading("memory_limit", self._job_limit, job, ranks))
        return min(readings, key=lambda reading: reading.spare)
