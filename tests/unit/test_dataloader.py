"""The public DataLoader in a plain loop, with an encoder that needs no model."""

import contextlib
import gc
import itertools
import json
import logging
import re
from functools import partial

import numpy as np
import psutil
import pytest

from tests.support.data import dialogue, tags, write
from tests.support.jobs import read_lines
from tests.support.letters import Letters, batches_until, dataset_of, flat, on_ranks, rows_file
from vlm_data_plugin import DataLoader, StreamError, open_dataset, scan
from vlm_data_plugin.log import logger


@pytest.mark.parametrize(("rows", "pack_length"), [(11, None), (24, 64)], ids=["rows", "packs"])
def test_two_ranks_stopped_and_resumed_at_every_batch_give_the_batches_of_an_unbroken_run(tmp_path, rows, pack_length):
    data = rows_file(tmp_path, rows, bad=[2, 7])

    def train(rank):
        def loader_into(name):
            dataset = dataset_of(data, pack_length, max_bad_fraction=1)
            return DataLoader(dataset, 2, rank=rank, world_size=2, workers=1, output_dir=tmp_path / name)

        with loader_into("unbroken") as loader:
            unbroken, states = [], [json.dumps(loader.state_dict())]
            for batch in batches_until(loader, 2):
                unbroken.append(batch)
                states.append(json.dumps(loader.state_dict()))
        rests = []
        for state in states:
            with loader_into("rest") as loader:
                loader.load_state_dict(json.loads(state))
                rests.append(list(batches_until(loader, 2)))
        one_by_one, state = [], states[0]
        for _ in unbroken:
            with loader_into("broken") as loader:
                loader.load_state_dict(json.loads(state))
                one_by_one.append(next(batches_until(loader, 2)))
                state = json.dumps(loader.state_dict())
        return {"unbroken": unbroken, "states": states, "rests": rests, "one_by_one": one_by_one, "last": state}

    first, second = on_ranks(train, tmp_path)
    assert len(first["unbroken"]) == len(second["unbroken"]) >= 4
    assert first["states"] == second["states"]
    for rank in first, second:
        assert rank["rests"] == [rank["unbroken"][done:] for done in range(len(rank["unbroken"]) + 1)]
        assert rank["one_by_one"] == rank["unbroken"]
        assert rank["last"] == rank["states"][-1]
    seen = flat(first["unbroken"] + second["unbroken"])
    assert set(flat(seen) if pack_length else seen) == set(tags("a", rows)) - {"a-2", "a-7"}
    for name in "rows-rank0.jsonl", "rows-rank1.jsonl", "summary.json":
        broken, unbroken = (tmp_path / run / "vlm_stream" / name for run in ("broken", "unbroken"))
        assert broken.read_text() == unbroken.read_text()
    assert json.loads(first["last"])["tally"]["skipped"] == 4


def test_a_state_resumes_on_other_hardware_with_the_same_global_batch(tmp_path):
    data = rows_file(tmp_path, 20)
    alone = DataLoader(dataset_of(data), 4)
    batches = iter(alone)
    next(batches)
    state = alone.state_dict()
    ranks = [DataLoader(dataset_of(data), 2, rank=rank, world_size=2) for rank in range(2)]
    for loader in ranks:
        loader.load_state_dict(state)
    assert [left + right for left, right in zip(*ranks, strict=True)] == list(batches)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["order"].update(seed=7), "seed was 7 and is now 42"),
        (lambda state: state["order"].update(global_batch=8), "was 8 and is now 2"),
        (lambda state: state["order"]["data"].append("other"), "damaged"),
        (lambda state: state.update(steps_per_epoch=2), "steps per epoch was 2 and is now 3"),
        (lambda state: state.update(format=4), "newer vlm-data-plugin"),
        (lambda state: state.update(step="1"), "damaged"),
        (lambda state: state.clear(), "damaged"),
    ],
)
def test_the_state_of_another_run_is_refused(tmp_path, change, message):
    loader = DataLoader(dataset_of(rows_file(tmp_path, 5)), 2)
    state = loader.state_dict()
    change(state)
    with pytest.raises(StreamError, match=message):
        loader.load_state_dict(state)


@pytest.mark.parametrize("pack_length", [None, 64])
def test_a_look_at_the_first_batch_costs_nothing_and_epochs_move_on_by_themselves(tmp_path, pack_length):
    dataset = dataset_of(rows_file(tmp_path, 12, bad=range(0, 12, 2)), pack_length, max_bad_fraction=1)
    expected = list(batches_until(DataLoader(dataset, 2, workers=1), 2))
    loader = DataLoader(dataset, 2, workers=2, output_dir=tmp_path)
    state = loader.state_dict()
    assert next(iter(loader)) == expected[0]
    loader.set_epoch(np.int64(0))
    assert json.dumps(loader.state_dict()) == json.dumps(state)
    first, second = list(itertools.islice(loader, len(loader))), list(loader)
    assert first + second == expected
    assert (first != second, len(first), loader.epoch) == (True, len(loader), 2)
    ledger = read_lines(tmp_path / "vlm_stream" / "rows-rank0.jsonl")
    assert sorted((line["epoch"], line["row"]) for line in ledger) == [(e, r) for e in (0, 1) for r in range(0, 12, 2)]


def test_bad_rows_are_judged_across_ranks_only_in_a_process_group(tmp_path):
    data = rows_file(tmp_path, 24, bad=range(12))  # six for each rank, and it takes ten to stop a run

    def train(rank):
        dataset = dataset_of(data, shuffle=False)
        return len(list(DataLoader(dataset, 1, rank=rank, world_size=2, workers=1, output_dir=tmp_path)))

    assert [train(0), train(1)] == [12, 12]
    assert json.loads((tmp_path / "vlm_stream" / "summary.json").read_text())["first_rank_only"]
    for message in on_ranks(train, tmp_path):
        assert re.search(r"of the first \d+ rows drawn from .* were unusable, over max_bad_fraction=0.05", message)
    assert json.loads((tmp_path / "vlm_stream" / "summary.json").read_text())["train"]["skipped"] == 8


def test_a_rank_that_fails_stops_the_others_with_the_cause(tmp_path):
    data = write(tmp_path / "a.jsonl", [dialogue("?" * (99 if i == 3 else 1), "a") for i in range(8)])

    def train(rank):
        return list(DataLoader(dataset_of(data, shuffle=False, overflow="error"), rank=rank, world_size=2, workers=1))

    first, second = on_ranks(train, tmp_path)
    assert second.startswith(f"{data} row 3 (line 4): the row has 100 tokens, over the limit of 64.")
    assert first == f"Loading failed on rank 1. {second}"


def test_ranks_that_are_not_in_the_same_run_are_stopped(tmp_path):
    data = rows_file(tmp_path, 8)

    def mistakes(rank):
        found = []
        for seed, given_rank, epoch in (42, 0, 0), (42 + rank, rank, 0), (42, rank, rank):
            loader = DataLoader(dataset_of(data, seed=seed, in_process=True), rank=given_rank, world_size=2)
            loader.set_epoch(epoch)
            with pytest.raises(StreamError, match="would repeat some rows and miss others") as raised:
                next(iter(loader))
            found.append(str(raised.value))
        return found

    first, second = on_ranks(mistakes, tmp_path)
    assert first == second
    for message, cause in zip(first, ["was given rank=0", "differ in their seed", "rank 1 at batch 4"], strict=True):
        assert cause in message


@pytest.mark.parametrize("features", [(1, 2), 7, "text", np.arange(3)])
def test_features_need_not_be_a_dictionary(tmp_path, features):
    class Plain(Letters):
        def encode(self, row):
            return super().encode(row)._replace(load=lambda: features)

    with DataLoader(open_dataset(rows_file(tmp_path, 2), Plain()), 2, collate=repr) as loader:
        assert list(loader) == [repr([features] * 2)]


def test_a_collator_that_always_fails_is_blamed(tmp_path):
    with pytest.raises(StreamError, match="The collator fails on every row"):
        list(DataLoader(dataset_of(rows_file(tmp_path, 3), in_process=True), collate=lambda rows: 1 / 0))


def test_peers_get_the_same_batches_and_count_once(tmp_path):
    data = rows_file(tmp_path, 6, bad=[1])

    def train(rank):
        return list(DataLoader(dataset_of(data), 2, rank=rank, world_size=2, peers=2, workers=1, output_dir=tmp_path))

    first, second = on_ranks(train, tmp_path)
    assert first == second == list(DataLoader(dataset_of(data), 2))
    summary = json.loads((tmp_path / "vlm_stream" / "summary.json").read_text())["train"]
    assert (summary["rows"], summary["skipped"]) == (6, 1)
    assert [len(read_lines(tmp_path / "vlm_stream" / f"rows-rank{rank}.jsonl")) for rank in (0, 1)] == [1, 0]


def test_with_no_output_dir_every_skipped_row_is_logged(tmp_path, monkeypatch, caplog):
    dataset = dataset_of(rows_file(tmp_path, 20, bad=range(8)), max_bad_fraction=1)
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.chdir(tmp_path)
    with caplog.at_level(logging.INFO, logger.name):
        assert len(flat(DataLoader(dataset, 5))) == 20
    assert len({message for message in caplog.messages if message.startswith("Skipped")}) == 8
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


def test_a_second_loader_cannot_erase_the_ledger_of_the_first(tmp_path):
    training = DataLoader(dataset_of(rows_file(tmp_path, 4, bad=[1])), output_dir=tmp_path)
    list(training)
    with pytest.raises(StreamError, match="Give this one another output_dir"):
        list(DataLoader(dataset_of(rows_file(tmp_path, 4, name="b")), output_dir=tmp_path))
    assert len(read_lines(tmp_path / "vlm_stream" / "rows-rank0.jsonl")) == 1


def test_a_loader_that_is_dropped_ends_its_workers(tmp_path):
    gc.collect()
    before = set(psutil.Process().children(recursive=True))
    loader = DataLoader(dataset_of(rows_file(tmp_path, 9)), workers=2)
    next(iter(loader))
    started = set(psutil.Process().children(recursive=True)) - before
    del loader
    assert started
    assert psutil.wait_procs(started, timeout=5)[1] == []


def test_indexing_follows_the_same_policy(tmp_path):
    data = rows_file(tmp_path, 5, bad=[0])
    dataset = dataset_of(data)
    assert [dataset[i]["answer"] for i in range(5)] == flat(DataLoader(dataset))
    with pytest.raises(StreamError, match="stops at the first bad row"):
        dataset_of(data, shuffle=False, max_bad_fraction=0)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size cannot be 0"),
        ({"rank": "1", "world_size": 2}, "rank cannot be '1'"),
        ({"rank": 2, "world_size": 2}, "Ranks count from 0"),
        ({"world_size": 3, "peers": 2}, "must be a multiple"),
        ({"batch_size": 8, "drop_last": True}, "do not fill one batch"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, arguments, message):
    with pytest.raises(StreamError, match=message):
        DataLoader(dataset_of(rows_file(tmp_path, 5)), **arguments)


def test_the_debug_log_traces_workers_and_bad_rows_with_their_process(tmp_path, monkeypatch, request):
    request.addfinalizer(partial(logger.setLevel, logger.level))
    monkeypatch.setattr(logger, "handlers", [])
    with (tmp_path / "log.txt").open("a") as file, contextlib.redirect_stderr(file):
        list(DataLoader(dataset_of(rows_file(tmp_path, 3, bad=[1]), log_level="debug"), workers=1))
    log = (tmp_path / "log.txt").read_text()
    (rank,) = re.findall(r"rank 0 pid (\d+): Loading starts at batch 0 of epoch 0", log)
    worker, *_ = re.findall(r"rank 0 pid (\d+): Epoch 0, position \d: \S+ row 1 .* is unusable", log)
    assert worker != rank


@pytest.mark.parametrize("in_process", [False, True])
def test_an_encoders_stop_iteration_does_not_look_like_the_end_of_the_rows(tmp_path, in_process):
    def fail_once(features):
        return next(iter([] if features["answer"] == "a-40" else [1]))

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(scan(dataset_of(rows_file(tmp_path, 60), in_process=in_process), fail_once))
