"""A worker count for users who set none."""

import contextlib
import math
import os
from pathlib import Path

_MOST_WORKERS = 16


def default_workers() -> int:
    """This rank's share of the CPUs, less one for the trainer."""
    share = usable_cpus() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(max(math.ceil(share) - 1, 2), _MOST_WORKERS)  # two at least, so that one slow read stalls nothing


def usable_cpus() -> float:
    return min(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, container_quota()
    )


def container_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            if quota > 0:
                return quota / period
    return math.inf
