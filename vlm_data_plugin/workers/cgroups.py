"""Finds the control groups (cgroups v1 or v2) of this process, and reads their memory figures. Runs in the rank."""

import contextlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_UNLIMITED = 2**60  # v1 has no word for "unlimited", and writes a number near 2**63


class _Files(NamedTuple):
    """The names of the files and keys in which one version of cgroups reports memory."""

    limits: tuple[str, ...]
    usage: str
    # Keys of memory.stat. They do not include shared memory, which the kernel keeps on its lists of anonymous pages.
    reclaimable: tuple[str, ...]


_V1 = _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = _Files(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file", "slab_reclaimable"))


@dataclass(frozen=True)
class Cgroup:
    """One control group, v1 or v2. Every call reads the files again, because even the limit can change."""

    folder: Path
    files: _Files
    meminfo: Path
    kills_all: bool  # whether running out of memory in this group kills the rank as well as a worker

    def limit(self) -> int | None:
        """Returns the lowest memory limit that is set on this group itself, in bytes, or None if no limit is set."""
        limits = []
        for name in self.files.limits:
            with contextlib.suppress(OSError, ValueError):  # the root has no such file, and an unset limit is "max"
                limits.append(int((self.folder / name).read_text()))
        return min((limit for limit in limits if limit < _UNLIMITED), default=None)

    def used(self) -> int:
        """Returns the bytes that this group uses.

        The page, inode and dentry caches are not counted, because the kernel reclaims them before it kills a process.
        """
        usage = int((self.folder / self.files.usage).read_text())
        stat = _read_table(self.folder / "memory.stat")
        usage -= sum(stat.get(key, 0) for key in self.files.reclaimable)
        if self.files is _V1:
            usage -= self._reclaimable_kernel_bytes()
        return max(usage, 0)

    def _reclaimable_kernel_bytes(self) -> int:
        """Estimates how much of a v1 group's kernel memory can be reclaimed.

        cgroups v1 reports only the total kernel memory of a group, so the machine's figures serve as bounds on the
        parts. Page tables are the most important part that cannot be reclaimed, because each worker has a copy of the
        rank's page tables.
        """
        try:
            kernel = int((self.folder / "memory.kmem.usage_in_bytes").read_text())
        except OSError:  # kernel memory accounting is off
            return 0
        machine = {key: kibibytes * 1024 for key, kibibytes in _read_table(self.meminfo).items()}
        slab = max(kernel - machine.get("PageTables", 0) - machine.get("KernelStack", 0), 0)
        return min(slab, machine.get("SReclaimable", slab))


def limited_cgroups(root: Path = Path("/")) -> list[Cgroup]:
    """Returns the control groups of this process that have a memory limit."""
    return [group for group in own_cgroups(root) if group.limit() is not None]


def own_cgroups(root: Path = Path("/")) -> list[Cgroup]:
    """Returns the control groups that contain this process, each before its parent.

    `root` is the folder that contains `proc` and the cgroup mounts. The list is empty if `proc` cannot be read.
    """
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
            # A container may mount only its own group, while /proc still shows the group's path on the whole machine.
            own = PurePosixPath(path)
            inside = own.relative_to(mounted_group) if own.is_relative_to(mounted_group) else PurePosixPath()
            kills_all = False
            for level in (inside, *inside.parents):
                # The kernel looks for memory.oom.group from the killed process's group up to the group that ran out of
                # memory, and no higher.
                kills_all = kills_all or _has_oom_group(mount_point / level)
                groups.append(Cgroup(mount_point / level, files, root / "proc/meminfo", kills_all))
    return groups


def _has_oom_group(folder: Path) -> bool:
    try:
        return (folder / "memory.oom.group").read_text().strip() == "1"
    except OSError:
        return False


def _read_table(path: Path) -> dict[str, int]:
    """Reads a file whose lines start with a name and a number. Returns an empty table if the file is missing."""
    try:
        lines = [line.split() for line in path.read_text().splitlines()]
    except FileNotFoundError:  # sandboxed kernels omit some of these files
        return {}
    return {words[0].rstrip(":"): int(words[1]) for words in lines}
