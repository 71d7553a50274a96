import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from vlm_data_plugin.errors import Outage, StreamError
from vlm_data_plugin.log import logger
from vlm_data_plugin.workers import memory_guard
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.memory_monitor import MemoryMonitor, MemoryReading
from vlm_data_plugin.workers.pool import Pool
from vlm_data_plugin.workers.task import FatalAttempt

MIB = 2**20


class FixedMonitor:
    """Gives the same reading every time."""

    def __init__(self, limit=2**40, used=0):
        self.reading = MemoryReading("a test", limit, used)

    def read(self):
        return self.reading


def pool_of(work, tasks, workers=4, timeout=30, monitor=None, **options):
    guard = MemoryGuard(monitor or FixedMonitor(), workers, "Test")
    guard.throttle.workers = workers
    return contextlib.closing(Pool(work, tasks, guard, timeout=timeout, **options))


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


def test_results_come_in_order_and_stay_valid():
    def work(task, progress):
        time.sleep(random.Random(task).random() / 100)
        return {"big": torch.full((MIB,), task, dtype=torch.bfloat16), "odd": torch.arange(6).view(2, 3).T, "n": task}

    with pool_of(work, range(40)) as pool:
        results = list(pool)
    assert [result["n"] for result in results] == list(range(40))
    assert all(result["big"].eq(result["n"]).all() for result in results)
    assert results[0]["odd"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_an_error_arrives_in_its_turn_with_its_traceback():
    with pool_of(lambda task, progress: 1 // task, [1, 0]) as pool:
        assert next(pool) == 1
        with pytest.raises(ZeroDivisionError) as caught:
            next(pool)
    assert "1 // task" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("fault", "cause"), [(lambda: os.kill(os.getpid(), signal.SIGBUS), "signal 7"), (lambda: time.sleep(60), "hung")]
)
def test_an_attempt_that_ends_two_workers_is_not_tried_again(fault, cause):
    def work(task, progress):
        try:
            progress.begin(0)
        except FatalAttempt as error:
            return str(error)
        signal.signal(signal.SIGBUS, signal.SIG_DFL)
        return fault() if task == 1 else "fine"

    with pool_of(work, range(3), timeout=0.5) as pool:
        first, second, third = pool
    assert (first, third) == ("fine", "fine")
    assert cause in second


def test_deaths_that_no_attempt_explains_end_the_run():
    with pool_of(lambda task, progress: os._exit(3), [0]) as pool, pytest.raises(StreamError, match="status 3"):
        next(pool)


def test_a_hundred_kills_and_freezes_leave_the_stream_unchanged(messages):
    def work(task, progress):
        progress.begin(0)
        return np.full(4 * MIB, task % 251, np.uint8)  # most of a worker's time goes into the hand-over

    def harass():
        chance = random.Random(0)
        while sum("takes over" in message for message in messages.messages) < 100:
            advanced.wait()  # or a row would be killed again and again, and rightly be blamed
            time.sleep(chance.random() / 50)
            advanced.clear()
            with contextlib.suppress(psutil.Error, IndexError):
                victim = psutil.Process(chance.choice(pool.worker_ids))
                victim = victim.parent() if chance.random() < 0.03 else victim
                is_worker = victim.pid in pool.worker_ids
                if victim.pid != os.getpid() and victim in psutil.Process().children(recursive=True):
                    signals = [signal.SIGKILL] * 4
                    if is_worker:
                        signals.append(signal.SIGSTOP)
                    victim.send_signal(chance.choice(signals))

    advanced = threading.Event()
    with pool_of(work, range(10**9), timeout=0.3) as pool:
        chaos = threading.Thread(target=harass, daemon=True)
        chaos.start()
        for task, result in enumerate(pool):
            assert (len(result), result.min(), result.max()) == (4 * MIB, task % 251, task % 251)
            advanced.set()
            if not chaos.is_alive():
                break
    assert "hung" in messages.text


def test_tasks_wait_until_their_memory_is_there():
    def work(task, progress):
        progress.reserve(600 * MIB)
        started = time.monotonic()
        time.sleep(0.05)
        return started, time.monotonic()

    with pool_of(work, range(12), monitor=FixedMonitor(limit=1000 * MIB)) as pool:
        spans = sorted(pool)
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))


def test_with_no_room_at_all_it_goes_on_one_at_a_time_and_says_so(messages):
    def work(task, progress):
        progress.reserve(500 * MIB)
        return task

    with pool_of(work, range(10), monitor=FixedMonitor(limit=1000 * MIB, used=950 * MIB)) as pool:
        assert list(pool) == list(range(10))
    assert messages.text.count("even one batch at a time may not fit") == 1


def test_a_leaking_worker_is_recycled(messages):
    hoard = []

    def work(task, progress):
        hoard.append(np.ones(200 * MIB, np.uint8))
        return len(hoard)

    with pool_of(work, range(9), workers=1) as pool:
        held = list(pool)
    # The first leaks may land on freed pages that the worker inherited, and so not show.
    assert held[:3] == [1, 2, 3]
    assert 1 in held[3:]
    assert "Recycling worker" in messages.text


def test_workers_give_way_to_a_child_that_takes_memory_and_come_back(messages, monkeypatch):
    monkeypatch.setattr(memory_guard, "_FIRST_BACKOFF_SECONDS", 0.3)

    def work(task, progress):
        time.sleep(0.02)
        return task

    def run_until(holds):
        deadline = time.monotonic() + 60
        while not holds(len(pool.worker_ids)):
            assert time.monotonic() < deadline
            taken.append(next(pool))

    used = MemoryMonitor("99%")._tree.used() // MIB
    limit = used + 1500
    hog = f"import sys; held = b'x' * {int(0.95 * limit - used) * MIB}; sys.stdin.read()"
    taken = []
    with pool_of(work, range(10**9), monitor=MemoryMonitor(f"{limit}MiB")) as pool:
        run_until(lambda workers: workers == 4)
        with subprocess.Popen([sys.executable, "-c", hog], stdin=subprocess.PIPE) as child:
            run_until(lambda workers: workers < 4)
            child.kill()
        run_until(lambda workers: workers == 4)
    assert taken == list(range(len(taken)))
    assert "workers 4 -> " in messages.text
    assert "(memory_limit)" in messages.text


RANK = """
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
from vlm_data_plugin.workers.memory_monitor import MemoryMonitor
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.pool import Pool
guard = MemoryGuard(MemoryMonitor("auto"), 2, "Test")
pool = Pool(lambda task, progress: time.sleep(task), [0, 600, 600], guard, timeout=600)
next(pool)
print(flush=True)
next(pool)
"""


@pytest.mark.parametrize("end", [lambda pid: os.kill(pid, signal.SIGKILL), lambda pid: os.killpg(pid, signal.SIGINT)])
def test_no_process_outlives_its_rank(end):
    command, root = [sys.executable, "-c", RANK], Path(__file__).parents[2]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, cwd=root) as rank:
        rank.stdout.readline()
        helpers = psutil.Process(rank.pid).children(recursive=True)
        end(rank.pid)
        assert rank.wait(5)
    assert len(helpers) >= 2
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(helpers, 5)[1])


def helpers_of(pool):
    """Its workers and their fork server."""
    workers = [psutil.Process(pid) for pid in pool.worker_ids]
    return [*workers, workers[0].parent()]


def test_closing_in_a_forked_child_does_nothing():
    def close_in_child(pool):
        pool.close()
        sys.exit(0 if pool.worker_ids else 1)

    with pool_of(lambda task, progress: task, range(20), workers=2) as pool:
        assert next(pool) == 0
        helpers = helpers_of(pool)
        with pool._lock:  # or the child might inherit it held by the scheduler
            child = multiprocessing.get_context("fork").Process(target=close_in_child, args=[pool], daemon=True)
            child.start()
        child.join(10)
        assert child.exitcode == 0
        assert list(pool) == list(range(1, 20))
        assert all(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in helpers)


@pytest.mark.parametrize("callback", ["on_arrival", pytest.param("stage", marks=pytest.mark.slow)])
@pytest.mark.parametrize("consumer_waits", [False, True])
def test_a_finalizer_may_close_the_pool_in_its_scheduler_thread(consumer_waits, callback, tmp_path):
    class Owner:
        """Closes the pool when it is collected."""

    def work(task, progress):
        while task and not (tmp_path / "go").exists():
            time.sleep(0.005)
        time.sleep(600 if task == 1 else 0)
        return task

    def drop_owner(result):
        if result == 2:
            owners.clear()
        return result

    owners, taken = [Owner()], []
    with pool_of(work, range(3), workers=3, timeout=600, **{callback: drop_owner}) as pool:
        weakref.finalize(owners[0], pool.close)
        assert next(pool) == 0
        helpers = helpers_of(pool)
        consumer = threading.Thread(target=taken.extend, args=[pool], daemon=True)
        if consumer_waits:
            consumer.start()
            while not pool._is_waiting:
                time.sleep(0.005)
        (tmp_path / "go").touch()
        pool._scheduler.join(10)
        assert not pool._scheduler.is_alive()
        assert not any(process.is_running() for process in helpers)
        if not consumer_waits:
            consumer.start()
        consumer.join(10)
        assert not consumer.is_alive()
    assert (taken, pool.worker_ids, pool._failure) == ([], [], None)


def test_the_debug_log_has_decisions_and_no_ordinary_tasks(messages):
    messages.set_level(logging.DEBUG, logger.name)
    with pool_of(lambda task, progress: task, range(100), workers=1) as pool:
        list(pool)
    assert "Started worker" in messages.text
    assert "Ending worker" in messages.text
    assert len(messages.messages) < 10

    def work(task, progress):
        progress.reserve(600 * MIB)
        time.sleep(0.05)

    with pool_of(work, range(4), monitor=FixedMonitor(limit=1000 * MIB)) as pool:
        list(pool)
    assert 1 <= messages.text.count("waits for a grant") <= 4


def test_one_slow_task_does_not_idle_the_other_workers():
    def work(task, progress):
        if task == 0:
            last_is_done.wait(10)
        finished = time.monotonic()
        if task == 29:
            last_is_done.set()
        return finished

    last_is_done = multiprocessing.get_context("fork").Event()
    with pool_of(work, range(30), workers=2) as pool:
        slow, *others = pool
    assert max(others) < slow


def test_the_consumer_takes_results_while_a_later_one_is_staged():
    staging, may_finish, calls = threading.Event(), threading.Event(), []

    def stage(result):
        calls.append(("stage", result, pool._lock._is_owned()))
        if result == 2:
            staging.set()
            assert may_finish.wait(10)
        return -result

    def on_arrival(result):
        calls.append(("on_arrival", result, pool._lock._is_owned()))

    def work(task, progress):
        made.wait()
        return task

    made = multiprocessing.get_context("fork").Event()
    with pool_of(work, [1, 2], workers=1, on_arrival=on_arrival, stage=stage) as pool:
        made.set()
        assert staging.wait(10)
        assert next(pool) == -1
        may_finish.set()
        assert list(pool) == [-2]
    assert calls == [("on_arrival", 1, True), ("stage", 1, False), ("on_arrival", 2, True), ("stage", 2, False)]


def test_prefetching_goes_deep_before_the_consumer_waits_but_stages_only_the_next_results():
    arrived, staged = [], []
    with pool_of(lambda task, progress: task, range(999), on_arrival=arrived.append, stage=staged.append) as pool:
        next(pool)
        deadline = time.monotonic() + 20
        while len(arrived) < 128 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert 128 <= len(arrived) < 140
        assert max(staged) <= 4


def test_an_error_in_staging_arrives_in_its_turn():
    with pool_of(lambda task, progress: task, [1, 0, -1], stage=lambda result: 1 // result) as pool:
        assert next(pool) == 1
        with pytest.raises(ZeroDivisionError):
            next(pool)
        assert list(pool) == [-1]


def test_a_task_that_meets_an_outage_keeps_its_turn_and_holds_back_the_rest(tmp_path):
    def work(task, progress):
        with (tmp_path / "runs").open("a") as runs:
            runs.write(f"{task}\n")
        if task >= 2 and not (tmp_path / "back").exists():
            time.sleep(0.05 if task == 2 else 0)  # so that later tasks fail first
            raise Outage("/mnt/photos is gone")
        return task

    def runs():
        return [int(line) for line in (tmp_path / "runs").read_text().split()]

    with pool_of(work, range(300), workers=3, burst=200) as pool:
        assert [next(pool), next(pool)] == [0, 1]
        for tries in (1, 2, 3):
            with pytest.raises(Outage, match="/mnt/photos is gone"):
                next(pool)
            time.sleep(0.03)
            assert runs().count(2) == tries
        assert max(runs()) <= 4  # one failure for each worker
        assert runs().count(3) <= 1
        (tmp_path / "back").touch()
        assert list(itertools.islice(pool, 20)) == list(range(2, 22))


HOARDER = """
import os, resource, sys
import numpy as np
from vlm_data_plugin.workers.ipc import SMALLEST_VIEWED
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.memory_monitor import MemoryMonitor
from vlm_data_plugin.workers.pool import Pool
limit, count = map(int, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
work = lambda task, progress: np.full(SMALLEST_VIEWED // 4, task, np.int32)
guard = MemoryGuard(MemoryMonitor("auto"), 2, "Test")
pools = [Pool(work, range(count), guard, timeout=600, burst=256) for _ in range(2)]
held = [list(pool) for pool in pools]
for results in held:
    assert [(result.min(), result.max()) for result in results] == [(task, task) for task in range(count)]
    results[-1] += 1
print(len(os.listdir("/dev/fd")))
"""


@pytest.mark.parametrize(("limit", "count"), [(128, 70), pytest.param(1024, 1500, marks=pytest.mark.slow)])
def test_more_results_can_be_held_than_there_are_descriptors(limit, count):
    command = [sys.executable, "-c", HOARDER, str(limit), str(count)]
    descriptors = int(subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=120))
    assert limit // 8 < descriptors <= limit // 4 + 40  # some results are still viewed in place
