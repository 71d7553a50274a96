"""Several ranks, through the hosts' own launchers."""

from dataclasses import replace

import pytest

from tests.support.data import chat, photo, tags, texts, write
from tests.support.jobs import Result, free_port


@pytest.fixture
def eleven_rows(tmp_path):
    picture = photo(tmp_path / "a.jpg")
    return write(tmp_path / "a.jsonl", [chat(tag, images=[picture] * (i % 2)) for i, tag in enumerate(tags("a", 11))])


def assert_every_row_once(seen):
    """The last step, of four rows, is filled up with a repeat. Balancing may put that anywhere in it."""
    assert set(seen) == set(tags("a", 11))
    assert (len(set(seen[:8])), len(seen)) == (8, 12)


@pytest.mark.slow_in_swift
@pytest.mark.parametrize("zero", [0, pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)])
def test_an_uneven_epoch_holds_every_row_once(train, tmp_path, eleven_rows, zero):
    run = train(eleven_rows, ranks=2, batch=4, zero=zero, step_seconds=None, command_line=True)
    assert_every_row_once(run.tags())
    assert run.summary()["train"]["rows"] == 11
    assert run.log.count("Loading lazily") == 1


@pytest.mark.slow
def test_two_nodes_with_separate_caches(job, tmp_path, eleven_rows):
    meeting = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [job(eleven_rows, ranks=2, batch=2, step_seconds=None) for _ in range(2)]
    nodes = [replace(n, env=meeting | {"NODE_RANK": str(i), "PROBE_OUT": str(tmp_path)}) for i, n in enumerate(nodes)]
    for node, process in [(node, node.start()) for node in nodes]:
        Result(node.out, process.wait(600)).ok()
        assert list(node.out.glob("cache/indexes/*.index"))
    assert_every_row_once(Result(tmp_path, 0).tags())


@pytest.mark.slow_in_swift
@pytest.mark.parametrize("zero", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_validation_never_trains_and_its_loss_is_the_same_on_two_ranks(train, tmp_path, zero):
    data = texts(tmp_path, "a", 50)
    shared = {"validation": 0.1, "step_seconds": None, "batch": 2, "settings": {"learning_rate": 0.0}}
    one, two = train(data, **shared), train(data, ranks=2, zero=zero, **shared)
    held_out = set(one.tags("eval"))
    assert len(held_out) == 5
    assert held_out == set(two.tags("eval"))
    assert set(one.tags()) == set(two.tags()) == set(tags("a", 50)) - held_out
    assert two.logged("eval_loss") == pytest.approx(one.logged("eval_loss"), rel=1e-6)
