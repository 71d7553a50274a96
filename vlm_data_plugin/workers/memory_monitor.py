"""Reads the memory in use against the closest limit: the machine's, a cgroup's or `memory_limit`. It runs in the rank.

No collective is needed, so a rank can take a reading at any time and from any thread.

How much of a memory limit is kept free, for what the trainer allocates between two readings. It runs in the rank.
"""

import atexit
import contextlib
import os
import socket
import struct
import tempfile
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import psutil
import xxhash

from vlm_data_plugin.config import parse_memory_limit
from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.workers.cgroups import limited_cgroups, own_cgroups

_LAUNCHERS = {
    "accelerate", "deepspeed", "deepspeed.launcher.launch", "llamafactory-cli", "llamafactory.cli", "lmf",
    "swift", "swift.cli.main", "torch.distributed.run", "torchrun",
}  # fmt: skip
_PSS_INTERVAL_FACTOR = 200  # times the CPU time of a PSS reading, which keeps them to 0.5% of a core
_SHORTEST_PSS_INTERVAL = 2.0

_SLOT = struct.Struct("<QQ")  # process id, bytes used
_USUAL_SHARE = 0.1  # of the limit
_LARGEST = 16 * 2**30
_SMALLEST_NARROWED = 2 * 2**30
_NARROWED_SHARE = 1 / 3  # of what the trainer leaves at its peak
_KILLS_ALL_FACTOR = 1.5  # where a wrong guess costs the run, and not one worker

_WATCH_SECONDS = 10.0  # before the trainer's use counts as known
_REMEMBERED_SECONDS = 600.0


@dataclass(frozen=True)
class MemoryReading:
    """One limit and the bytes that count against it, at one moment."""

    origin: str  # whose limit it is, in words for the user
    limit: int
    used: int
    ranks: int = 1  # that share it
    kills_all: bool = False  # whether passing it ends the rank along with a worker
    narrowed_margin: int | None = None  # set by the guard
    others: tuple["MemoryReading", ...] = ()  # of the limits that leave more to spare

    @property
    def margin(self) -> int:
        return usual_margin(self.limit, self.kills_all) if self.narrowed_margin is None else self.narrowed_margin

    @property
    def spare(self) -> int:
        """This rank's share of what is free below the safety margin. Negative under pressure."""
        return (self.limit - self.margin - self.used) // self.ranks

    def __str__(self) -> str:
        return f"{format_bytes(self.used)} of {format_bytes(self.limit)} in use ({self.origin})"


class MemoryMonitor:
    """Finds the limits that apply to this rank, and reads them. `memory_limit` is the option of that name.

    The machine and a cgroup count whatever runs in them. `memory_limit` counts the job alone: its ranks on this node,
    their descendants and their launchers. `kills_all` tells whether a cgroup has `memory.oom.group` set.
    """

    def __init__(self, memory_limit: str, root: Path = Path("/")) -> None:
        self._cgroups = limited_cgroups(root)
        self.kills_all = any(group.kills_all for group in own_cgroups(root))
        if self.kills_all:
            logger.debug("memory.oom.group is set, so more memory is kept free.")
        total = psutil.virtual_memory().total
        logger.debug("This machine has %s of memory.", format_bytes(total))
        for group in self._cgroups:
            limit = group.limit()
            if limit:
                logger.debug("The cgroup %s limits memory to %s.", group.folder, format_bytes(limit))
                total = min(total, limit)
        self._job_limit = parse_memory_limit(memory_limit, total)
        if self._job_limit:
            logger.debug("memory_limit=%s limits the job to %s.", memory_limit, format_bytes(self._job_limit))
        self._tree = ProcessTree()
        self._node_usage = node_usage()

    def read(self) -> MemoryReading:
        """The reading of the limit that leaves the least to spare."""
        own = self._tree.used() if self._job_limit else 0
        used_by_rank = self._node_usage.exchange(own) if self._node_usage else [own]
        ranks = max(len(used_by_rank), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        machine = psutil.virtual_memory()
        used = machine.total - machine.available
        readings = [MemoryReading("this machine", machine.total, used, ranks, self.kills_all)]
        for group in self._cgroups:
            with contextlib.suppress(OSError):
                limit = group.limit()
                if limit:
                    readings.append(
                        MemoryReading(f"cgroup {group.folder}", limit, group.used(), ranks, group.kills_all)
                    )
        if self._job_limit:
            # A rank that has not written its use yet is taken to be like those that have.
            used_by_job = sum(used_by_rank) * ranks // len(used_by_rank) + self._tree.launcher_bytes
            readings.append(MemoryReading("memory_limit", self._job_limit, used_by_job, ranks))
        closest, *others = sorted(readings, key=lambda reading: reading.spare)
        return replace(closest, others=tuple(others))


class ProcessTree:
    """What this rank and its descendants use, counting the pages that they share once.

    PSS is the right measure, but reading it walks the page tables. So it is read now and then, and in between
    each process is followed by the change in its RSS, which is nearly free.
    """

    def __init__(self) -> None:
        self._rank = psutil.Process()
        self._launchers = _find_launchers(self._rank)
        self._shared: dict[psutil.Process, int] = {}  # the part of each RSS that is counted elsewhere
        self._next_refresh = 0.0
        self.launcher_bytes = 0  # kept apart, as the ranks of a node have their launchers in common

    def used(self) -> int:
        started = time.thread_time()
        refresh = time.monotonic() >= self._next_refresh
        total, shared = 0, {}
        for process in [self._rank, *self._rank.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                rss, shared[process] = self._rss_and_shared(process, refresh)
                total += max(rss - shared[process], 0)
        departed = self._shared.keys() - shared.keys()
        self._shared = shared
        if refresh:
            with contextlib.suppress(psutil.Error):
                self.launcher_bytes = sum(_measure(launcher, "pss")[1] for launcher in self._launchers)
            interval = _PSS_INTERVAL_FACTOR * (time.thread_time() - started)
            self._next_refresh = time.monotonic() + max(interval, _SHORTEST_PSS_INTERVAL)
        elif departed:  # their shares of common pages have passed to the rest
            self._next_refresh = 0
            return self.used()
        return total

    def _rss_and_shared(self, process: psutil.Process, refresh: bool) -> tuple[int, int]:
        if refresh:
            rss, own = _measure(process, "pss")
        elif process not in self._shared:
            rss, own = _measure(process, "uss")  # the pages that it got by forking are still counted in the others
        else:
            return process.memory_info().rss, self._shared[process]
        return rss, rss - own


def _measure(process: psutil.Process, measure: Literal["pss", "uss"]) -> tuple[int, int]:
    """Its RSS, and the part of that which is its own by this measure. USS stands in where there is no PSS."""
    info = process.memory_full_info()
    return info.rss, getattr(info, measure, info.uss)


def _find_launchers(rank: psutil.Process) -> list[psutil.Process]:
    """The rank's nearest ancestors, for as long as they are launchers such as torchrun."""
    launchers = []
    with contextlib.suppress(psutil.Error):
        for parent in rank.parents():
            command = [os.path.basename(word) for word in parent.cmdline()[:4]]  # as in `python -u -m NAME`
            if _LAUNCHERS.isdisjoint(command):
                break
            launchers.append(parent)
    return launchers


class NodeUsage:
    """Lets the ranks on one machine see each other's use, through a small file with a slot for each.

    It also counts the ranks, under launchers that do not say how many share a node.
    """

    def __init__(self, path: Path, rank: int) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._rank = rank

    def exchange(self, used: int) -> list[int]:
        """Writes this rank's use, and returns that of every live rank here, this one included."""
        os.pwrite(self._file, _SLOT.pack(os.getpid(), used), self._rank * _SLOT.size)
        slots = _SLOT.iter_unpack(os.pread(self._file, os.fstat(self._file).st_size, 0))
        return [size for pid, size in slots if pid and psutil.pid_exists(pid)]


@cache
def node_usage() -> NodeUsage | None:
    """The one that this job's ranks on this machine share. None for a job of one rank."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return None
    job = f"{socket.gethostname()} {os.environ.get('MASTER_ADDR')} {os.environ.get('MASTER_PORT')} {os.getuid()}"
    path = Path(tempfile.gettempdir(), f"vlm-stream-{xxhash.xxh3_64_hexdigest(job.encode())}.ranks")
    atexit.register(path.unlink, missing_ok=True)
    return NodeUsage(path, int(os.environ.get("RANK", "0")))


def usual_margin(limit: int, kills_all: bool) -> int:
    return _widened(min(limit * _USUAL_SHARE, _LARGEST), kills_all)


def _widened(margin: float, kills_all: bool) -> int:
    return int(margin * _KILLS_ALL_FACTOR if kills_all else margin)


class Margin:
    """Narrows the usual margin of one limit where the trainer alone comes close to it, and would leave workers nothing.

    It keeps room for the trainer to return to its recent peak, and a part of what that peak leaves. So a steady
    trainer gets a narrow margin, and one that swings gets up to the usual one. It reads no clock and no memory itself.
    """

    def __init__(self, now: float) -> None:
        self._known_from = now + _WATCH_SECONDS
        self._peaks: deque[tuple[float, int]] = deque()  # times and uses, each lower than the one before

    def update(self, now: float, limit: int, trainer_bytes: int, kills_all: bool) -> int:
        """`trainer_bytes` is all that counts against the limit but for the loaders. Returns the margin."""
        while self._peaks and self._peaks[-1][1] <= trainer_bytes:
            self._peaks.pop()
        self._peaks.append((now, trainer_bytes))
        while self._peaks[0][0] < now - _REMEMBERED_SECONDS:
            self._peaks.popleft()

        usual = usual_margin(limit, kills_all)
        if now < self._known_from:
            return usual
        _, peak = self._peaks[0]
        above_peak = _widened(max((limit - peak) * _NARROWED_SHARE, _SMALLEST_NARROWED), kills_all)
        return min(peak - trainer_bytes + above_peak, usual)
