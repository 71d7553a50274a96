from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from vlm_data_plugin.cli import doctor
from vlm_data_plugin.config import Config
from vlm_data_plugin.workers import memory_guard, memory_monitor
from vlm_data_plugin.workers.cgroups import limited_cgroups
from vlm_data_plugin.workers.cpus import container_quota
from vlm_data_plugin.workers.memory_guard import MemoryGuard, Situation, Throttle
from vlm_data_plugin.workers.memory_monitor import Margin, MemoryMonitor, MemoryReading, NodeUsage

V2 = "30 25 0:26 {root} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "35 30 0:30 {root} /sys/fs/cgroup/memory rw,nosuid - cgroup cgroup rw,memory\n"
GIB = 2**30


def read(root, membership, mounts, files):
    tree = {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}
    for name, content in (tree | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}")
    return [(group.limit(), group.used()) for group in limited_cgroups(root)]


def test_v2_in_docker_does_not_count_page_cache_but_does_count_shared_memory(tmp_path):
    stat = "anon 200\nfile 700\nshmem 100\ninactive_file 400\nactive_file 200\nslab_reclaimable 50\n"
    files = {"memory.max": "1000\n", "memory.high": "max\n", "memory.current": "950\n", "memory.stat": stat}
    assert read(tmp_path, "0::/\n", V2.format(root="/"), files) == [(1000, 300)]


def test_v2_under_slurm_finds_the_limit_of_a_parent(tmp_path):
    files = {
        "job/memory.max": 900,
        "job/memory.current": 500,
        "job/step/memory.max": "max",
        "job/step/memory.high": 800,
    }
    files |= {"job/step/memory.current": 100, "job/step/task/memory.max": "max"}
    assert read(tmp_path, "0::/job/step/task\n", V2.format(root="/"), files) == [(800, 100), (900, 500)]


def test_v1_in_kubernetes_where_only_the_own_group_is_mounted(tmp_path):
    stat = "cache 1\ninactive_file 1\ntotal_inactive_file 300\ntotal_active_file 100\n"
    files = {"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 900, "memory/memory.stat": stat}
    membership = "5:cpu,cpuacct:/kubepods/pod1\n4:memory:/kubepods/pod1\n0::/\n"
    assert read(tmp_path, membership, V1.format(root="/kubepods/pod1"), files) == [(1000, 500)]


@pytest.mark.parametrize(
    ("meminfo", "used"),
    [
        ("", 60),
        ("SReclaimable: 50 kB\nPageTables: 4 kB\nKernelStack: 1 kB\nHugePages_Total: 0\n", 65),
        ("SReclaimable: 10 kB\nPageTables: 4 kB\nKernelStack: 1 kB\n", 80),
        ("SReclaimable: 50 kB\nPageTables: 40 kB\nKernelStack: 1 kB\n", 90),
    ],
)
def test_v1_does_not_count_the_kernel_memory_that_can_be_reclaimed(meminfo, used, tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text(meminfo)
    kibibytes = {"limit_in_bytes": 100, "usage_in_bytes": 90, "kmem.usage_in_bytes": 30}
    files = {f"memory/memory.{name}": size * 1024 for name, size in kibibytes.items()}
    assert read(tmp_path, "4:memory:/\n", V1.format(root="/"), files) == [(100 * 1024, used * 1024)]


@pytest.fixture
def large_machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000 * GIB, available=900 * GIB))
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)


@pytest.mark.parametrize(
    ("flagged", "margin", "machine_margin"), [(None, 10, 16), ("pod/job", 15, 24), ("pod", 15, 24), (".", 10, 24)]
)
def test_oom_group_widens_the_margin_of_the_limits_that_it_acts_on(
    flagged, margin, machine_margin, tmp_path, large_machine, monkeypatch
):
    files = {f"{level}/memory.oom.group": f"{int(level == flagged)}\n" for level in ("pod/job", "pod", ".")}
    files |= {"pod/memory.max": 100 * GIB, "pod/memory.current": 50 * GIB}
    read(tmp_path, "0::/pod/job\n", V2.format(root="/"), files)
    reading = MemoryMonitor("auto", tmp_path).read()
    assert reading.spare == (50 - margin) * GIB
    assert [other.margin for other in reading.others] == [machine_margin * GIB]

    monkeypatch.setattr(memory_monitor, "MemoryMonitor", partial(MemoryMonitor, root=tmp_path))
    remedies = [finding.remedy for finding in doctor._machine(Config()) if "memory.oom.group is set" in finding.seen]
    assert remedies == ([None] if flagged else [])


def test_no_limit(tmp_path):
    assert limited_cgroups(tmp_path) == []
    assert read(tmp_path, "4:memory:/\n", V1.format(root="/"), {"memory/memory.limit_in_bytes": 2**63 - 4096}) == []


def test_cpu_quota(tmp_path):
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    assert container_quota(tmp_path) == 2.5


def test_ranks_of_a_node_see_each_other(tmp_path):
    NodeUsage(tmp_path / "usage", rank=8).exchange(5)
    assert NodeUsage(tmp_path / "usage", rank=11).exchange(7) == [5, 7]


def simulate(throttle, seconds, free, start=0, waited=True):
    """Worker counts over time, when each worker takes 1 GiB of `free`."""
    counts = []
    for tick in range(10 * start, 10 * (start + seconds)):
        throttle.update(Situation(tick / 10, (free - throttle.workers) * GIB, GIB, 0, waited))
        counts.append(throttle.workers)
    return counts


@pytest.mark.parametrize(("free", "waited", "workers"), [(100, True, 16), (8, True, 7), (100, False, 1), (0, True, 1)])
def test_grows_only_while_there_is_room_and_the_trainer_waits(free, waited, workers):
    counts = simulate(Throttle(16), 60, free, waited=waited)
    assert counts == sorted(counts)
    assert counts[-1] == workers


def test_cuts_prefetch_first_then_workers_and_grows_back():
    throttle = Throttle(8)
    simulate(throttle, 10, free=100)
    throttle.update(Situation(11, -GIB, GIB, 2 * GIB, True))
    assert (throttle.workers, throttle.prefetch) == (8, False)
    assert simulate(throttle, 5, free=3, start=12)[-1] == 3
    assert simulate(throttle, 10, free=100, start=17)[-1] == 8
    assert throttle.prefetch


def test_pressure_that_keeps_coming_back_makes_it_wait_longer():
    throttle = Throttle(8)
    for start in range(0, 100, 10):
        counts = simulate(throttle, 1, free=0, start=start) + simulate(throttle, 9, free=100, start=start + 1)
    assert max(counts) == 1


def guard_beside(trainer_share, monkeypatch, *, ranks=1, kills_all=False, other_limit=None):
    """Worker counts over two minutes, when each takes 0.5 GiB and the trainer `trainer_share(second)` of 128 GiB."""
    clock, throttle = SimpleNamespace(monotonic=lambda: 0, thread_time=lambda: 0), Throttle(64)

    def read():
        workers = ranks * throttle.workers * GIB // 2
        used = int(trainer_share(clock.monotonic()) * 128 * GIB) + workers
        others = (MemoryReading("another", other_limit, workers),) if other_limit else ()
        return MemoryReading("a test", 128 * GIB, used, ranks, kills_all, others=others)

    monkeypatch.setattr(memory_guard, "time", clock)
    guard = MemoryGuard(SimpleNamespace(read=read), 64, "Test")
    guard.throttle = throttle
    guard.record_peak(GIB // 2 - memory_guard._IDLE_WORKER_BYTES)
    counts = []
    for second in range(120):
        clock.monotonic = partial(float, second)
        guard.check(buffered=0, workers_are_busy=True)
        counts.append(throttle.workers)
    return counts


@pytest.mark.parametrize(
    ("share", "options", "workers"),
    [
        (0.91, {}, 14),  # 7.7 GiB, less the band in which nothing changes
        (0.91, {"ranks": 4}, 2),
        (0.91, {"kills_all": True}, 10),  # 5.8 GiB
        (0.91, {"other_limit": 4 * GIB}, 6),
        (0.98, {}, 1),
    ],
)
def test_beside_a_large_steady_trainer_it_grows_while_that_is_safe(share, options, workers, monkeypatch):
    counts = guard_beside(lambda second: share, monkeypatch, **options)
    assert counts[:10] == [1] * 10
    assert counts == sorted(counts)
    assert counts[-1] == workers


def test_it_leaves_room_for_a_trainer_that_swings(monkeypatch):
    assert set(guard_beside(lambda second: 0.98 if second % 40 == 5 else 0.91, monkeypatch)) == {1}


def test_it_gives_way_when_a_steady_trainer_grows(monkeypatch):
    counts = guard_beside(lambda second: 0.91 if second < 60 else 0.94, monkeypatch)
    assert (counts[59], counts[60], counts[-1]) == (14, 10, 10)


def test_the_margin_forgets_an_old_peak_and_is_never_wider_than_usual():
    margin = Margin(now=0)
    uses = [(20, 10), (30, 94), (40, 91), (700, 91)]
    assert [margin.update(now, 100 * GIB, used * GIB, False) / GIB for now, used in uses] == [10, 2, 5, 3]
