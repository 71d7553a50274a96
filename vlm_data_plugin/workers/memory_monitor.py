"""Reads whichever limit is closest: the machine's, a control group's, or `memory_limit`.

Memory limits of the control groups that hold this process, v1 and v2, parents included.

What this rank and its descendants use, counting pages that they share once.

PSS is the right measure, but reading it walks the page tables. So it is read now and then, and in between
each process is followed by the change in its RSS, which is nearly free.

Lets the ranks on one machine see each other's use, through a small file with a slot for each.

No collective is needed, so a rank can read it at any time from any thread. It also finds the ranks under
launchers that do not say how many share a node.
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
from typing import NamedTuple

import psutil
import xxhash

from vlm_data_plugin.config import parse_memory_limit
from vlm_data_plugin.log import format_bytes

_MARGIN_SHARE = 0.1  # for what the trainer allocates between two readings
_LARGEST_MARGIN = 16 * 2**30

_UNLIMITED = 2**60  # v1 has no word for it, and writes a number near 2**63

_LAUNCHERS = {
    "accelerate", "deepspeed", "deepspeed.launcher.launch", "llamafactory-cli", "llamafactory.cli", "lmf",
    "swift", "swift.cli.main", "torch.distributed.run", "torchrun",
}  # fmt: skip
_PSS_PAUSE_FACTOR = 200  # keeps PSS readings to 0.5% of a core
_SHORTEST_PSS_PAUSE = 2.0

_SLOT = struct.Struct("<QQ")  # process id, bytes used


@dataclass(frozen=True)
class MemoryReading:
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


class MemoryMonitor:
    def __init__(self, memory_limit: str) -> None:
        self._cgroups = limited_cgroups()
        total = min([psutil.virtual_memory().total, *filter(None, (group.limit() for group in self._cgroups))])
        self._job_limit = parse_memory_limit(memory_limit, total)
        self._tree = ProcessTree()
        self._board = node_board()

    def read(self) -> MemoryReading:
        own = self._tree.used() if self._job_limit else 0
        peers = self._board.exchange(own) if self._board else [own]
        ranks = max(len(peers), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        machine = psutil.virtual_memory()
        readings = [MemoryReading("this machine", machine.total, machine.total - machine.available, ranks)]
        for group in self._cgroups:
            with contextlib.suppress(OSError):
                if limit := group.limit():
                    readings.append(MemoryReading(f"cgroup {group.folder}", limit, group.used(), ranks))
        if self._job_limit:
            # A rank that has not posted yet is taken to be like those that have.
            job = sum(peers) * ranks // len(peers) + self._tree.launcher_bytes
            readings.append(MemoryReading("memory_limit", self._job_limit, job, ranks))
        return min(readings, key=lambda reading: reading.spare)


class _Files(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # keys of memory.stat; shared memory is on the anonymous lists, and not among them


_V1 = _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = _Files(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file", "slab_reclaimable"))


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    files: _Files

    def limit(self) -> int | None:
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
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (root / "proc/self/mountinfo").read_text().splitlines()]
    except OSError:
        return []
    groups = []
    for mount in mounts:
        kind, options = mount[mount.index("-") + 1], mount[-1].split(",")
        for _, controllers, path in memberships:
            if kind == "cgroup2" and not controllers:
                files = _V2
            elif kind == "cgroup" and "memory" in options and "memory" in controllers.split(","):
                files = _V1
            else:
                continue
            # A container may have only its own group mounted, while its path is still the host's.
            own = PurePosixPath(path)
            inside = own.relative_to(mount[3]) if own.is_relative_to(mount[3]) else PurePosixPath()
            groups += [Cgroup(root / mount[4].lstrip("/") / level, files) for level in (inside, *inside.parents)]
    return [group for group in groups if group.limit() is not None]


class ProcessTree:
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
                if refresh or process not in self._shared:
                    # The others' shares of a newcomer's forked pages have not been lowered yet.
                    rss, own = _measure(process, "pss" if refresh else "uss")
                    shared[process] = rss - own
                else:
                    rss, shared[process] = process.memory_info().rss, self._shared[process]
                total += max(rss - shared[process], 0)
        departed = self._shared.keys() - shared.keys()
        self._shared = shared
        if refresh:
            with contextlib.suppress(psutil.Error):
                self.launcher_bytes = sum(_measure(launcher, "pss")[1] for launcher in self._launchers)
            pause = _PSS_PAUSE_FACTOR * (time.thread_time() - started)
            self._next_refresh = time.monotonic() + max(pause, _SHORTEST_PSS_PAUSE)
        elif departed:  # their shares of common pages have passed to the rest
            self._next_refresh = 0
            return self.used()
        return total


def _measure(process: psutil.Process, field: str) -> tuple[int, int]:
    info = process.memory_full_info()
    return info.rss, getattr(info, field, info.uss)


def _find_launchers(rank: psutil.Process) -> list[psutil.Process]:
    launchers = []
    with contextlib.suppress(psutil.Error):
        for parent in rank.parents():
            if _LAUNCHERS.isdisjoint(map(os.path.basename, parent.cmdline()[:4])):
                break
            launchers.append(parent)
    return launchers


class NodeBoard:
    def __init__(self, path: Path, rank: int) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._rank = rank

    def exchange(self, used: int) -> list[int]:
        """Posts this rank's use, and returns that of every live rank here, this one included."""
        os.pwrite(self._file, _SLOT.pack(os.getpid(), used), self._rank * _SLOT.size)
        slots = _SLOT.iter_unpack(os.pread(self._file, os.fstat(self._file).st_size, 0))
        return [size for pid, size in slots if pid and psutil.pid_exists(pid)]


@cache
def node_board() -> NodeBoard | None:
    """None for a job of one rank."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return None
    job = f"{socket.gethostname()} {os.environ.get('MASTER_ADDR')} {os.environ.get('MASTER_PORT')} {os.getuid()}"
    path = Path(tempfile.gettempdir(), f"vlm-stream-{xxhash.xxh3_64_hexdigest(job.encode())}.ranks")
    atexit.register(path.unlink, missing_ok=True)
    return NodeBoard(path, int(os.environ.get("RANK", "0")))
