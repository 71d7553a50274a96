import pytest

from vlm_data_plugin.workers.cpus import container_quota
from vlm_data_plugin.workers.memory_guard import Situation, Throttle
from vlm_data_plugin.workers.memory_monitor import NodeUsage, limited_cgroups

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
