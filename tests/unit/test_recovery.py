"""What a long run meets: repaired data, a dataset that is all bad, storage that is away, and ranks that differ."""

import itertools
import logging
import os
import threading

import pytest

from tests.support.data import dialogue, tags, write
from tests.support.jobs import read_lines
from tests.support.letters import Letters, batches_until, dataset_of, flat, on_ranks, rows_file
from vlm_data_plugin import BadRow, Config, DataLoader, StreamError, open_dataset
from vlm_data_plugin.errors import Outage
from vlm_data_plugin.log import logger, show_messages


@pytest.fixture
def messages(monkeypatch, caplog):
    """Those that have been logged so far, each once."""
    show_messages()
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, logger.name)
    return lambda start="": [message for message in dict.fromkeys(caplog.messages) if start in message]


def here(path, **options):
    return DataLoader(dataset_of(path, in_process=True, **options), 2)


def state_after(loader, batches):
    assert len(list(itertools.islice(batches_until(loader, 9), batches))) == batches
    return loader.state_dict()


def rest_of(loader, state):
    loader.load_state_dict(state)
    return list(batches_until(loader, 2))


def as_the_first_release_stored_it(state):
    later = ("files", "record_hashes", "readers", "tally_since_repair", "names", "spans", "asked", "removed")
    order = {key: value for key, value in state["order"].items() if key != "stage"}
    return {key: value for key, value in state.items() if key not in later} | {"format": 2, "order": order}


@pytest.mark.parametrize("stored", [dict, as_the_first_release_stored_it])
@pytest.mark.parametrize("pack_length", [None, 64])
def test_a_repaired_row_comes_in_its_place(tmp_path, messages, stored, pack_length):
    state = stored(state_after(here(rows_file(tmp_path, 30, bad=[3]), pack_length=pack_length), 2))
    data = rows_file(tmp_path, 30)
    rest = rest_of(here(data, pack_length=pack_length, trust_row_order=stored is not dict), state)
    if pack_length:  # the packs change with the lengths, but no row is lost or repeated
        assert set(flat(flat(rest))) == set(tags("a", 30))
        assert max(map(flat(flat(rest)).count, tags("a", 30))) == 2
    else:
        assert rest == list(batches_until(here(data), 2))[2:]
    assert messages("has changed since") == [
        f"{data} has changed since the checkpoint, but gives the run the same number of rows. "
        "Training continues at the next unseen row."
    ]


@pytest.mark.parametrize("stored", [dict, as_the_first_release_stored_it])
def test_appended_rows_train_through_any_number_of_resumes(tmp_path, messages, stored):
    data = rows_file(tmp_path, 10)
    trained, state = flat(list(here(data))[:2]), stored(state_after(here(data), 2))
    for added in 3, 3, 8:
        with DataLoader(
            dataset_of(rows_file(tmp_path, 10 + added), trust_row_order=stored is not dict), 2, workers=1
        ) as loader:
            loader.load_state_dict(state)
            trained += next(iter(loader))
            state = loader.state_dict()
    rest = flat(rest_of(here(data), state))
    assert sorted(trained + rest[:8]) == sorted(rest[8:]) == sorted(tags("a", 18))
    assert [message.split(": ")[1].split(". ")[0] for message in messages("The mix changes")] == [
        f"{data} has gained {count} rows" for count in (3, 5)
    ]


def test_a_folder_that_has_lost_a_file_is_refused(tmp_path):
    for name in "bd":
        rows_file(tmp_path, 6, name=name)
    state = state_after(here(tmp_path), 1)
    for name in "ac":
        rows_file(tmp_path, 4, name=name)
    with pytest.raises(StreamError, match=r"the content of .* has changed"):
        here(tmp_path).load_state_dict(as_the_first_release_stored_it(state))
    (tmp_path / "d.jsonl").unlink()
    with pytest.raises(StreamError, match=r"the file d\.jsonl is gone"):
        here(tmp_path).load_state_dict(state)


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: [dialogue("?", "new"), *rows],
        lambda rows: [*rows[:3], *rows[4:], *[dialogue("?", "new")] * 5],
        lambda rows: [*rows[:20], *rows[21:50], dialogue("?", "new"), *rows[50:]],
        lambda rows: [*rows[:40], *[dialogue("?", "new")] * 100, *rows[40:]],
    ],
    ids=["inserted", "deleted and appended", "deleted and inserted", "many inserted"],
)
def test_rows_that_have_moved_are_refused(tmp_path, edit):
    data = rows_file(tmp_path, 60)
    state = here(data).state_dict()
    write(data, edit(read_lines(data)))
    with pytest.raises(StreamError, match=r"the record that was at .*a\.jsonl row \d+ .* is now at .*a\.jsonl row \d+"):
        here(data).load_state_dict(state)


def test_a_file_may_be_renamed_only_where_it_keeps_its_place(tmp_path):
    first, _ = (rows_file(tmp_path, 6, name=name) for name in "bd")
    whole, state = list(batches_until(here(tmp_path), 2)), state_after(here(tmp_path), 1)
    first = write(
        first.rename(tmp_path / "c.jsonl"), [row | {"fixed": True} for row in read_lines(tmp_path / "c.jsonl")]
    )
    assert rest_of(here(tmp_path, trust_row_order=True), state) == whole[1:]
    first.rename(tmp_path / "e.jsonl")
    with pytest.raises(StreamError, match=r"the file b\.jsonl is gone \(a file may be renamed only if"):
        here(tmp_path).load_state_dict(state)


def test_fewer_rows_are_refused(tmp_path):
    def mixed(paths, shares):
        return DataLoader(open_dataset(paths, Letters(), shares=shares, config=Config(in_process=True)))

    a, b = rows_file(tmp_path, 8), rows_file(tmp_path, 8, name="b")
    state = mixed([a, b], [1, 1]).state_dict()
    with pytest.raises(StreamError, match="had 8 rows and now has 7"):
        mixed([rows_file(tmp_path, 7), b], [1, 1]).load_state_dict(state)


def test_the_count_of_bad_rows_starts_again_after_a_repair_or_a_stop(tmp_path):
    def steps_from(state, bad):
        loader = here(rows_file(tmp_path, 400, bad), shuffle=False)
        loader.load_state_dict(state)
        with pytest.raises(StreamError, match="were unusable"):
            list(loader)
        return loader.state_dict()

    bad = list(range(0, 60, 2))
    state = state_after(here(rows_file(tmp_path, 400, bad), shuffle=False), 8)
    stopped = steps_from(state, bad)
    assert (stopped["step"], stopped["tally"]["skipped"]) == (8, 8)
    assert steps_from(state, bad[1:])["step"] > stopped["step"]
    assert steps_from(stopped, bad)["step"] > stopped["step"]


class OnShakyStorage(Letters):
    """The storage of one row is away while a file exists."""

    def __init__(self, away, row):
        super().__init__()
        self.away, self.row = away, row

    def encode(self, row):
        if self.away.exists() and row.texts()[-1] == self.row:
            raise Outage("The disk is gone")
        return super().encode(row)


@pytest.mark.parametrize("in_process", [False, True])
def test_an_outage_longer_than_the_row_timeout_loses_no_row(tmp_path, messages, in_process):
    (tmp_path / "away").touch()
    config = Config(row_timeout=0.5, in_process=in_process)
    dataset = open_dataset(
        rows_file(tmp_path, 6), OnShakyStorage(tmp_path / "away", "a-2"), shuffle=False, config=config
    )
    batches = iter(DataLoader(dataset, workers=2, output_dir=tmp_path))
    seen = next(batches)
    threading.Timer(0.7, (tmp_path / "away").unlink).start()
    assert seen + flat(batches) == tags("a", 6)
    assert messages("Waiting") == ["The disk is gone. Waiting for the storage to come back, for up to 600 seconds."]
    assert len(messages("The storage is back")) == 1
    assert read_lines(tmp_path / "vlm_stream" / "rows-rank0.jsonl") == []


@pytest.mark.parametrize(
    ("outage_timeout", "advice"),
    [
        (0.3, "0.3 seconds. To wait longer, raise outage_timeout."),
        pytest.param(600, "8 seconds. To wait longer, raise the process", marks=pytest.mark.slow),
    ],
)
def test_all_ranks_stop_on_an_outage_that_lasts_and_before_their_group_times_out(tmp_path, outage_timeout, advice):
    data, config = rows_file(tmp_path, 6), Config(outage_timeout=outage_timeout)
    (tmp_path / "away").touch()

    def train(rank):
        dataset = open_dataset(data, OnShakyStorage(tmp_path / "away", "a-3"), shuffle=False, config=config)
        return list(DataLoader(dataset, rank=rank, world_size=2, workers=1))

    first, second = on_ranks(train, tmp_path, timeout=10)
    assert second.startswith(
        f"The disk is gone. Restore the storage, and resume the run. The run has waited for {advice}"
    )
    assert first == f"Loading failed on rank 1. {second}"


@pytest.mark.parametrize("pack_length", [None, 64])
@pytest.mark.parametrize("fault", ["missing", "crash"])
def test_peers_that_would_train_on_different_rows_stop_with_the_cause(tmp_path, pack_length, fault):
    class OnOneNode(Letters):
        def encode(self, row):
            if self.rank == 1 and row.texts()[-1] == "a-4":
                if fault == "crash":
                    os._exit(3)
                raise BadRow("missing media", "no such file.")
            return super().encode(row)

    def train(rank):
        encoder = OnOneNode(pack_length)
        encoder.rank = rank
        dataset = open_dataset(data, encoder, shuffle=False)
        return list(DataLoader(dataset, 2, rank=rank, world_size=2, peers=2, workers=1))

    data = rows_file(tmp_path, 8)
    first, second = on_ranks(train, tmp_path)
    assert first == second
    cause = "no such file." if fault == "missing" else "workers keep ending"
    assert first.startswith(
        f"Ranks 0 and 1 share a batch, but did not load the same rows. On rank 1, {data} row 4 (line 5): {cause}"
    )


def test_in_process_loads_here_and_gives_the_same_batches(tmp_path, messages):
    data = rows_file(tmp_path, 7, bad=[2])
    loader = DataLoader(dataset_of(data, in_process=True), 2, lambda rows: (os.getpid(), Letters().collate(rows)))
    processes, batches = zip(*loader, strict=True)
    assert (set(processes), list(batches)) == ({os.getpid()}, list(DataLoader(dataset_of(data), 2)))
    assert messages("no workers, as in_process asks")
