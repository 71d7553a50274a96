"""Finds the control groups that hold this process, v1 or v2, and reads their memory figures. It runs in the rank."""

import contextlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_UNLIMITED = 2**60  # v1 has no word for it, and writes a number near 2**63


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
    meminfo: Path
    kills_all: bool  # whether running out of memory here ends the rank along with a worker

    def limit(self) -> int | None:
        """The lowest of its own limits. None if it has none."""
        limits = []
        for name in self.files.limits:
            with contextlib.suppress(OSError, ValueError):  # absent at the root, and "max" when unset
                limits.append(int((self.folder / name).read_text()))
        return min((limit for limit in limits if limit < _UNLIMITED), default=None)

    def used(self) -> int:
        """Without the caches of pages, inodes and names, which the kernel gives back before it kills."""
        usage = int((self.folder / self.files.usage).read_text())
        stat = _read_table(self.folder / "memory.stat")
        usage -= sum(stat.get(key, 0) for key in self.files.reclaimable)
        if self.files is _V1:
            usage -= self._reclaimable_kernel_bytes()
        return max(usage, 0)

    def _reclaimable_kernel_bytes(self) -> int:
        """An estimate, since v1 gives only the sum of a group's kernel memory. The machine's figures bound its parts.

        Page tables matter most among the rest: each worker has a copy of the rank's.
        """
        try:
            kernel = int((self.folder / "memory.kmem.usage_in_bytes").read_text())
        except OSError:  # it is not accounted
            return 0
        machine = {key: kibibytes * 1024 for key, kibibytes in _read_table(self.meminfo).items()}
        slab = max(kernel - machine.get("PageTables", 0) - machine.get("KernelStack", 0), 0)
        return min(slab, machine.get("SReclaimable", slab))


def limited_cgroups(root: Path = Path("/")) -> list[Cgroup]:
    """Those of `own_cgroups` that have a memory limit."""
    return [group for group in own_cgroups(root) if group.limit() is not None]


def own_cgroups(root: Path = Path("/")) -> list[Cgroup]:
    """The control groups that hold this process, each before its parent."""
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
            kills_all = False
            for level in (inside, *inside.parents):
                # The kernel looks for the flag from the victim's group up to the one that ran out, and no higher.
                kills_all = kills_all or _has_oom_group(mount_point / level)
                groups.append(Cgroup(mount_point / level, files, root / "proc/meminfo", kills_all))
    return groups


def _has_oom_group(folder: Path) -> bool:
    try:
        return (folder / "memory.oom.group").read_text().strip() == "1"
    except OSError:
        return False


def _read_table(path: Path) -> dict[str, int]:
    """Of lines that start with a name and a number."""
    try:
        lines = [line.split() for line in path.read_text().splitlines()]
    except FileNotFoundError:  # sandboxed kernels leave some out
        return {}
    return {words[0].rstrip(":"): int(words[1]) for words in lines}
