"""Measures how much memory a rank has to spare under its tightest limit. Runs in the rank.

A limit is the machine's memory, a cgroup's limit, or the option `memory_limit`. A safety margin below each limit is
kept free for what the trainer allocates between two readings.

A reading needs no all-gather, so a rank can take a reading at any time and from any thread.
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
# The interval between PSS readings is this many times the CPU time of a reading, which keeps them to 0.5% of a core.
_PSS_INTERVAL_FACTOR = 200
_SHORTEST_PSS_INTERVAL = 2.0

_SLOT = struct.Struct("<QQ")  # process id, bytes used
_USUAL_SHARE = 0.1  # the usual margin, as a share of the limit
_LARGEST_MARGIN = 16 * 2**30
_SMALLEST_NARROWED = 2 * 2**30
_NARROWED_SHARE = 1 / 3  # the narrowed margin, as a share of what is free at the trainer's peak
_KILLS_ALL_FACTOR = 1.5  # widens the margin where running out of memory kills the run, and not just one worker

_WATCH_SECONDS = 10.0  # how long the trainer is watched before the margin may be narrowed
_REMEMBERED_SECONDS = 600.0  # how long a peak of the trainer's memory is remembered


@dataclass(frozen=True)
class MemoryReading:
    """One memory limit and the bytes that count against that limit, at one moment."""

    origin: str  # where the limit comes from, in words for the user
    limit: int
    used: int
    ranks: int = 1  # the number of ranks that share the limit
    kills_all: bool = False  # whether exceeding the limit kills the rank as well as a worker
    narrowed_margin: int | None = None  # replaces the usual margin; set by the memory guard
    others: tuple["MemoryReading", ...] = ()  # the readings of the limits with more spare memory

    @property
    def margin(self) -> int:
        """The safety margin: the bytes below the limit that are kept free."""
        return usual_margin(self.limit, self.kills_all) if self.narrowed_margin is None else self.narrowed_margin

    @property
    def spare(self) -> int:
        """This rank's share of the free memory, without the safety margin. It is negative under memory pressure."""
        return (self.limit - self.margin - self.used) // self.ranks

    def __str__(self) -> str:
        return f"{format_bytes(self.used)} of {format_bytes(self.limit)} in use ({self.origin})"


class MemoryMonitor:
    """Finds the memory limits that apply to this rank, and reads the memory in use under each limit.

    The limits of the machine and of a cgroup count every process that runs there. The option `memory_limit` counts only
    the job: the job's ranks on this node, their descendants and their launchers.

    Attributes:
        kills_all: Whether a cgroup of this process has `memory.oom.group` set, so that running out of memory kills the
            rank as well as a worker.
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
        """Returns the reading of the limit with the least spare memory. Its `others` holds the remaining readings."""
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
            # Ranks that have not yet reported their memory are assumed to use the average of the other ranks.
            used_by_job = sum(used_by_rank) * ranks // len(used_by_rank) + self._tree.launcher_bytes
            readings.append(MemoryReading("memory_limit", self._job_limit, used_by_job, ranks))
        closest, *others = sorted(readings, key=lambda reading: reading.spare)
        return replace(closest, others=tuple(others))


class ProcessTree:
    """Measures the memory of this rank and its descendants, and counts each shared page once.

    PSS (proportional set size) is the right measure, but reading it walks the page tables. So PSS is read only now and
    then. In between, each process is tracked by the change in its RSS, which costs almost nothing to read.
    """

    def __init__(self) -> None:
        self._rank = psutil.Process()
        self._launchers = _find_launchers(self._rank)
        self._shared: dict[psutil.Process, int] = {}  # the part of each RSS that is counted elsewhere
        self._next_refresh = 0.0
        self.launcher_bytes = 0  # not part of `used`, because the ranks of a node share their launchers

    def used(self) -> int:
        """Returns the bytes that this rank and its descendants use."""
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
        elif departed:  # an ended process's share of the shared pages now counts for the other processes
            self._next_refresh = 0
            return self.used()
        return total

    def _rss_and_shared(self, process: psutil.Process, refresh: bool) -> tuple[int, int]:
        if refresh:
            rss, own = _measure(process, "pss")
        elif process not in self._shared:
            # A new process's inherited pages are still counted in the other processes.
            rss, own = _measure(process, "uss")
        else:
            return process.memory_info().rss, self._shared[process]
        return rss, rss - own


def _measure(process: psutil.Process, measure: Literal["pss", "uss"]) -> tuple[int, int]:
    """Returns the process's RSS, and its PSS or USS. USS replaces PSS on systems that do not report PSS."""
    info = process.memory_full_info()
    return info.rss, getattr(info, measure, info.uss)


def _find_launchers(rank: psutil.Process) -> list[psutil.Process]:
    """Returns the rank's ancestors that are launchers such as torchrun, up to the first ancestor that is not."""
    launchers = []
    with contextlib.suppress(psutil.Error):
        for parent in rank.parents():
            command = [os.path.basename(word) for word in parent.cmdline()[:4]]  # as in `python -u -m NAME`
            if _LAUNCHERS.isdisjoint(command):
                break
            launchers.append(parent)
    return launchers


class NodeUsage:
    """Lets the ranks on one machine see each other's memory use, through a small file with a slot for each rank.

    The file also shows how many ranks share the node, which some launchers do not report.
    """

    def __init__(self, path: Path, rank: int) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._rank = rank

    def exchange(self, used: int) -> list[int]:
        """Writes this rank's used bytes. Returns the used bytes of every live rank on this machine, itself included."""
        os.pwrite(self._file, _SLOT.pack(os.getpid(), used), self._rank * _SLOT.size)
        slots = _SLOT.iter_unpack(os.pread(self._file, os.fstat(self._file).st_size, 0))
        return [size for pid, size in slots if pid and psutil.pid_exists(pid)]


@cache
def node_usage() -> NodeUsage | None:
    """Returns the `NodeUsage` that this job's ranks on this machine share, or None if the job has only one rank."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return None
    job = f"{socket.gethostname()} {os.environ.get('MASTER_ADDR')} {os.environ.get('MASTER_PORT')} {os.getuid()}"
    path = Path(tempfile.gettempdir(), f"vlm-stream-{xxhash.xxh3_64_hexdigest(job.encode())}.ranks")
    atexit.register(path.unlink, missing_ok=True)
    return NodeUsage(path, int(os.environ.get("RANK", "0")))


def usual_margin(limit: int, kills_all: bool) -> int:
    """Returns the bytes to keep free: 10% of `limit`, up to 16 GiB. The margin is 1.5 times that if `kills_all`."""
    return _widened(min(limit * _USUAL_SHARE, _LARGEST_MARGIN), kills_all)


def _widened(margin: float, kills_all: bool) -> int:
    return int(margin * _KILLS_ALL_FACTOR if kills_all else margin)


class Margin:
    """The safety margin of one limit, which is narrowed when the trainer alone comes close to the limit.

    The usual margin would then leave no memory for the workers. The narrowed margin lets the trainer return to its
    recent peak, and adds a part of the memory that is free at that peak. So a trainer with steady memory use gets a
    narrow margin, and a trainer whose use varies gets up to the usual margin. This class does not read the clock or the
    memory.
    """

    def __init__(self, now: float) -> None:
        self._known_from = now + _WATCH_SECONDS
        self._peaks: deque[tuple[float, int]] = deque()  # (time, bytes), with the bytes in decreasing order

    def update(self, now: float, limit: int, trainer_bytes: int, kills_all: bool) -> int:
        """Records the trainer's memory at the time `now`, and returns the margin in bytes.

        `trainer_bytes` is all the memory that counts against the limit, except the memory of the data loaders.
        """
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
