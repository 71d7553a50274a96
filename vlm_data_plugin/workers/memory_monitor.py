"""Reads the memory in use against the closest limit: the machine's, a cgroup's or `memory_limit`. It runs in the rank.

No collective is needed, so a rank can take a reading at any time and from any thread.
"""

import atexit
import contextlib
import os
import socket
import struct
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

import psutil
import xxhash

from vlm_data_plugin.config import parse_memory_limit
from vlm_data_plugin.log import format_bytes, logger

_MARGIN_SHARE = 0.1  # for what the trainer allocates between two readings
_LARGEST_MARGIN = 16 * 2**30

_UNLIMITED = 2**60  # v1 has no word for it, and writes a number near 2**63

_LAUNCHERS = {
    "accelerate", "deepspeed", "deepspeed.launcher.launch", "llamafactory-cli", "llamafactory.cli", "lmf",
    "swift", "swift.cli.main", "torch.distributed.run", "torchrun",
}  # fmt: skip
_PSS_INTERVAL_FACTOR = 200  # times the CPU time of a PSS reading, which keeps them to 0.5% of a core
_SHORTEST_PSS_INTERVAL = 2.0

_SLOT = struct.Struct("<QQ")  # process id, bytes used


@dataclass(frozen=True)
class MemoryReading:
    """One limit and the bytes that count against it, at one moment."""

    origin: str  # whose limit it is, in words for the user
    limit: int
    used: int
    ranks: int = 1  # that share it

    @property
    def spare(self) -> int:
        """This rank's share of what is free below the safety margin. Negative under pressure."""
        margin = min(int(self.limit * _MARGIN_SHARE), _LARGEST_MARGIN)
        return (self.limit - margin - self.used) // self.ranks

    def __str__(self) -> str:
        return f"{format_bytes(self.used)} of {format_bytes(self.limit)} in use ({self.origin})"


class MemoryMonitor:
    """Finds the limits that apply to this rank, and reads them. `memory_limit` is the option of that name.

    The machine and a cgroup count whatever runs in them. `memory_limit` counts the job alone: its ranks on this node,
    their descendants and their launchers.
    """

    def __init__(self, memory_limit: str) -> None:
        self._cgroups = limited_cgroups()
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
        readings = [MemoryReading("this machine", machine.total, machine.total - machine.available, ranks)]
        for group in self._cgroups:
            with contextlib.suppress(OSError):
                limit = group.limit()
                if limit:
                    readings.append(MemoryReading(f"cgroup {group.folder}", limit, group.used(), ranks))
        if self._job_limit:
            # A rank that has not written its use yet is taken to be like those that have.
            used_by_job = sum(used_by_rank) * ranks // len(used_by_rank) + self._tree.launcher_bytes
            readings.append(MemoryReading("memory_limit", self._job_limit, used_by_job, ranks))
        return min(readings, key=lambda reading: reading.spare)


class _Files(NamedTuple):
    """The names under which one version of cgroups gives its figures."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # keys of memory.stat; shared memory is on the anonymous lists, and not among them


_V1 = _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = _Files(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file", "slab_reclaimable"))


@dataclass(frozen=True)
class Cgroup:
    """One control group, v1 or v2. Its figures are read afresh each time, since even the limit can change."""

    folder: Path
    files: _Files

    def limit(self) -> int | None:
        """The lowest of its own limits. None if it has none."""
        limits = []
        for name in self.files.limits:
            with contextlib.suppress(OSError, ValueError):  # absent at the root, and "max" when unset
                limits.append(int((self.folder / name).read_text()))
        return min((limit for limit in limits if limit < _UNLIMITED), default=None)

    def used(self) -> int:
        """Without the page cache, which the kernel gives back before it kills."""
        usage = int((self.folder / self.files.usage).read_text())
        with contextlib.suppress(FileNotFoundError):  # sandboxed kernels leave it out
            stat = dict(line.split() for line in (self.folder / "memory.stat").read_text().splitlines())
            usage -= sum(int(stat.get(key, 0)) for key in self.files.reclaimable)
        return max(usage, 0)


def limited_cgroups(root: Path = Path("/")) -> list[Cgroup]:
    """The control groups that hold this process and have a memory limit, parents included."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (root / "proc/self/mountinfo").read_text().splitlines()]
    except OSError:
        return []
    groups = []
    for mount in mounts:
        mounted_group, mount_point = mount[3], root / mount[4].lstrip("/")
        filesystem, options = mount[mount.index("-") + 1], mount[-1].split(",")
        for _, controllers, path in memberships:
            if filesystem == "cgroup2" and not controllers:
                files = _V2
            elif filesystem == "cgroup" and "memory" in options and "memory" in controllers.split(","):
                files = _V1
            else:
                continue
            # A container may have only its own group mounted, while its path is still the host's.
            own = PurePosixPath(path)
            inside = own.relative_to(mounted_group) if own.is_relative_to(mounted_group) else PurePosixPath()
            groups += [Cgroup(mount_point / level, files) for level in (inside, *inside.parents)]
    return [group for group in groups if group.limit() is not None]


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
