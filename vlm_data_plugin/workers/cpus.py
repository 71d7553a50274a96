"""A worker count for users who set none, from the CPUs that the rank may use."""

import contextlib
import math
import os
from pathlib import Path

import psutil

from vlm_data_plugin.log import logger

_FEWEST_WORKERS = 2  # so that one slow read stalls nothing
_MOST_WORKERS = 16

_V2_QUOTA_FILES = ("cpu.max",)
_V1_QUOTA_FILES = ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def default_workers() -> int:
    """This rank's share of the CPUs, less one for the trainer."""
    return min(max(math.ceil(cpu_share()) - 1, _FEWEST_WORKERS), _MOST_WORKERS)


def cpu_share() -> float:
    """An equal part of the CPUs that the node's ranks have between them, and at most those that this one may use.

    A rank's own affinity cannot tell whether it has those CPUs to itself, or shares them with some or all others.
    """
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if ranks == 1:
        return usable_cpus()
    own = _allowed_cpus()
    together, quota = len(own | _cpus_of_siblings()), container_quota()
    logger.debug(
        "This rank may use %d CPUs, and all %d ranks %d, with a quota of %g.", len(own), ranks, together, quota
    )
    return min(len(own), together / ranks, quota / ranks)


def usable_cpus() -> float:
    """Those that this process may run on, or its container's quota if that is less."""
    return min(len(_allowed_cpus()), container_quota())


def container_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """In CPUs, and infinite if there is none."""
    for names in (_V2_QUOTA_FILES, _V1_QUOTA_FILES):
        with contextlib.suppress(OSError, ValueError):  # an unset quota is "max" in v2, and -1 in v1
            text = " ".join((cgroup / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return quota / period
    return math.inf


def _cpus_of_siblings() -> set[int]:
    """Those that any child of the launcher may run on. An ancestor with one child is a wrapper, such as a shell."""
    with contextlib.suppress(psutil.Error, OSError):
        for ancestor in psutil.Process().parents():
            children = ancestor.children()
            if len(children) > 1:
                return {cpu for child in children for cpu in _allowed_cpus(child.pid)}
    return set()


def _allowed_cpus(pid: int = 0) -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))
