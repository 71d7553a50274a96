"""Chooses the default number of workers from the CPUs that the rank may use."""

import contextlib
import math
import os
from pathlib import Path

import psutil

from vlm_data_plugin.log import logger

_FEWEST_WORKERS = 2  # so that one slow read does not stall loading
_MOST_WORKERS = 16

_V2_QUOTA_FILES = ("cpu.max",)
_V1_QUOTA_FILES = ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def default_workers() -> int:
    """Returns this rank's share of the CPUs, minus one CPU for the trainer. The result is between 2 and 16."""
    return min(max(math.ceil(cpu_share()) - 1, _FEWEST_WORKERS), _MOST_WORKERS)


def cpu_share() -> float:
    """Returns how many CPUs this rank can count on.

    The CPUs that the node's ranks may use are divided equally among those ranks. The share is never more than the CPUs
    that this rank may use. The rank's own CPU affinity is not enough to decide, because the affinity does not show
    whether other ranks use the same CPUs.
    """
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if ranks == 1:
        return usable_cpus()
    own = _allowed_cpus()
    together, quota = len(own | _cpus_of_siblings()), container_quota()
    logger.debug(
        "This rank may use %d CPUs. The node's %d ranks may use %d CPUs together, and the container's quota is %g.",
        len(own),
        ranks,
        together,
        quota,
    )
    return min(len(own), together / ranks, quota / ranks)


def usable_cpus() -> float:
    """Returns the number of CPUs that this process may run on, or the container's CPU quota if that is lower."""
    return min(len(_allowed_cpus()), container_quota())


def container_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """Returns the container's CPU quota as a number of CPUs, or infinity if there is no quota."""
    for names in (_V2_QUOTA_FILES, _V1_QUOTA_FILES):
        with contextlib.suppress(OSError, ValueError):  # an unset quota is "max" in v2, and -1 in v1
            text = " ".join((cgroup / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return quota / period
    return math.inf


def _cpus_of_siblings() -> set[int]:
    """Returns the CPUs that any child of the launcher may run on.

    The launcher is the nearest ancestor with several children. An ancestor with one child is a wrapper, like a shell.
    """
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
