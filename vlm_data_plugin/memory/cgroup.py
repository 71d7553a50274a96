"""Memory limits of the control groups that hold this process, v1 and v2, parents included."""

import contextlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_UNLIMITED = 2**60  # v1 has no word for it, and writes a number near 2**63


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
