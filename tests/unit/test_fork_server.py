"""One fork server for several pools."""

import contextlib
import logging
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil
import pytest

from tests.unit.test_pool import pool_of
from vlm_data_plugin.log import logger
from vlm_data_plugin.workers import fork_server
from vlm_data_plugin.workers.fork_server import SharedForkServer

STATE = {"optimizer": None}


@dataclass(frozen=True)
class Named:
    """A work that tells where it ran, and what it saw of the rank."""

    name: str

    def __call__(self, task, progress):
        return self.name, task, os.getppid(), STATE["optimizer"]


@pytest.fixture
def forks(monkeypatch):
    """The id of each child of the rank, and the thread that forked it."""
    made, real = [], fork_server.fork

    def fork(main):
        made.append((real(main), threading.current_thread()))
        return made[-1][0]

    monkeypatch.setattr(fork_server, "fork", fork)
    return made


@pytest.fixture
def server(forks):
    with contextlib.closing(SharedForkServer([Named("train"), Named("eval")])) as server:
        yield server


def test_pools_share_the_rank_as_it_was_and_leave_the_server_running(server, forks, monkeypatch):
    ((pid, _),) = forks
    monkeypatch.setitem(STATE, "optimizer", "built")

    def run(name):
        with pool_of(Named(name), range(30), workers=2, fork_server=server) as pool:
            return list(pool)

    names = ["train", "eval", "eval"]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, names)) == [[(name, task, pid, None) for task in range(30)] for name in names]
    assert len(forks) == 1
    assert psutil.Process(pid).children() == []
    server.close()
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("name", ["unknown", "train"])
def test_a_pool_that_it_cannot_serve_forks_its_own(name, server, forks, monkeypatch):
    monkeypatch.setitem(STATE, "optimizer", "built")
    if name == "train":
        server.close()
    with pool_of(Named(name), [0], fork_server=server) as pool:
        assert list(pool) == [(name, 0, forks[1][0], "built")]
    assert [psutil.pid_exists(pid) for pid, _ in forks] == [name == "unknown", False]


def test_a_lost_server_is_forked_again_once_by_a_consumer(server, forks, caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.WARNING, logger.name)
    train, evaluate = (pool_of(Named(name), range(300), workers=1, fork_server=server) for name in ("train", "eval"))
    with train as first, evaluate as second:
        results = [[next(first)], [next(second)]]
        psutil.Process(forks[0][0]).kill()
        with contextlib.suppress(ChildProcessError):  # its workers end only once it has, and could finish before that
            os.waitid(os.P_PID, forks[0][0], os.WEXITED | os.WNOWAIT)
        results = [results[0] + list(first), results[1] + list(second)]
    assert [thread for _, thread in forks] == [threading.current_thread()] * 2
    for name, taken in zip(("train", "eval"), results, strict=True):
        assert [result[:2] for result in taken] == [(name, task) for task in range(300)]
        assert taken[-1][2] == forks[1][0]
    assert sum("The parent of the loader workers has ended" in record.message for record in set(caplog.records)) == 1


@pytest.mark.slow
def test_a_server_that_died_between_pools_is_forked_again(server, forks):
    psutil.Process(forks[0][0]).kill()
    with pool_of(Named("eval"), [0], fork_server=server) as pool:
        assert list(pool) == [("eval", 0, forks[1][0], None)]
    assert [psutil.pid_exists(pid) for pid, _ in forks] == [False, True]


@pytest.mark.slow
def test_closing_in_a_forked_child_does_nothing(server, forks):
    child = multiprocessing.get_context("fork").Process(target=server.close, daemon=True)
    child.start()
    child.join(10)
    assert child.exitcode == 0
    with pool_of(Named("train"), [0], fork_server=server) as pool:
        assert list(pool) == [("train", 0, forks[0][0], None)]
