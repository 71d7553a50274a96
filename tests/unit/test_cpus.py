"""A rank's share of the CPUs."""

import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from vlm_data_plugin.workers import cpus


@pytest.mark.parametrize(
    ("cores_of", "quota", "workers"),
    [
        pytest.param(lambda rank: range(64), math.inf, 7, id="unbound"),
        pytest.param(lambda rank: range(8 * rank, 8 * rank + 8), math.inf, 7, id="own cores"),
        pytest.param(lambda rank: range(rank // 4 * 32, rank // 4 * 32 + 32), math.inf, 7, id="own NUMA node"),
        pytest.param(lambda rank: range(32), math.inf, 3, id="one cpuset"),
        pytest.param(lambda rank: range(64), 40, 4, id="quota"),
        pytest.param(lambda rank: range(8 * rank, 8 * rank + 8), 40, 4, id="own cores and a quota"),
        pytest.param(lambda rank: range(64) if rank else range(5), math.inf, 4, id="fewer than the others"),
    ],
)
def test_eight_ranks_divide_only_what_they_share(cores_of, quota, workers, monkeypatch):
    ranks = [SimpleNamespace(pid=rank) for rank in range(8)]
    shell, launcher = SimpleNamespace(children=lambda: ranks[:1]), SimpleNamespace(children=lambda: ranks)
    monkeypatch.setattr(cpus.psutil, "Process", lambda: SimpleNamespace(parents=lambda: [shell, launcher]))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cores_of(pid)), raising=False)
    monkeypatch.setattr(cpus, "container_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert cpus.default_workers() == workers


LAUNCHER = """
import math, multiprocessing, os, sys
from vlm_data_plugin.workers import cpus
cpus.container_quota = lambda: math.inf
os.environ["LOCAL_WORLD_SIZE"] = "2"
context = multiprocessing.get_context("fork")
barrier = context.Barrier(2)
def rank(core):
    os.sched_setaffinity(0, {int(core)})
    barrier.wait(30)
    os.write(1, f"{cpus.cpu_share():g} ".encode())
    barrier.wait(30)
for core in sys.argv[1:]:
    context.Process(target=rank, args=[core]).start()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("places", "share"), [((0, 1), "1"), ((0, 0), "0.5")])
def test_real_ranks_see_how_the_others_are_bound(places, share):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        pytest.skip("needs two CPUs")
    command = [sys.executable, "-c", LAUNCHER, *(str(cores[place]) for place in places)]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).split() == [share, share]
