"""A worker count for users who set none, from the CPUs that the rank may use."""

import contextlib
import math
import os
from pathlib import Path

_FEWEST_WORKERS = 2  # so that one slow read stalls nothing
_MOST_WORKERS = 16

_V2_QUOTA_FILES = ("cpu.max",)
_V1_QUOTA_FILES = ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def default_workers() -> int:
    """This rank's share of the CPUs, less one for the trainer."""
    share = usable_cpus() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(max(math.ceil(share) - 1, _FEWEST_WORKERS), _MOST_WORKERS)


def usable_cpus() -> float:
    """Those that this process may run on, or its container's quota if that is less."""
    return min(_allowed_cpus(), container_quota())


def container_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """In CPUs, and infinite if there is none."""
    for names in (_V2_QUOTA_FILES, _V1_QUOTA_FILES):
        with contextlib.suppress(OSError, ValueError):  # an unset quota is "max" in v2, and -1 in v1
            text = " ".join((cgroup / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return quota / period
    return math.inf


def _allowed_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
