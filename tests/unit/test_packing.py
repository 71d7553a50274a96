import itertools
import json
import random
from collections import Counter

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import dialogue, tags, write
from tests.support.letters import Letters, batches_until, dataset_of, flat, on_ranks, rows_file
from tests.support.replay import replay
from tests.unit.test_recovery import here, messages, rest_of, state_after  # noqa: F401
from vlm_data_plugin import DataLoader, open_dataset
from vlm_data_plugin.plan.pack_estimate import estimate_packs, schedule_for
from vlm_data_plugin.plan.pack_schedule import Pace, PackSchedule
from vlm_data_plugin.plan.packer import Packer, Window, count_packs
from vlm_data_plugin.sources.files import Files, Slices, record_sizes
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.types import Outcome


def packs_of(lengths, capacity, epochs, window=None):
    packer, window = Packer(capacity, len(lengths), lambda row: lengths[row % len(lengths)]), window or Window()
    while window != Window(epochs * len(lengths)):
        rows, window = packer.pack(window)
        yield rows, window


@given(st.lists(st.integers(0, 100) | st.integers(0, 9), min_size=1, max_size=300))
def test_every_row_is_packed_once_before_any_comes_again(lengths):
    packs = [rows for rows, _ in packs_of(lengths, 100, epochs=2)]
    assert all(rows and sum(lengths[row % len(lengths)] for row in rows) <= 100 for rows in packs)
    order = [row for rows in packs for row in rows]
    assert sorted(order[: len(lengths)]) + sorted(order[len(lengths) :]) == list(range(2 * len(lengths)))


@given(st.lists(st.integers(0, 100), min_size=1, max_size=120), st.data())
def test_a_window_is_all_that_resuming_needs(lengths, data):
    whole = list(packs_of(lengths, 100, epochs=2))
    done = data.draw(st.integers(1, len(whole)))
    assert list(packs_of(lengths, 100, epochs=2, window=whole[done - 1][1])) == whole[done:]


def test_packs_are_full_and_no_row_waits_for_long():
    draw = random.Random(0)
    lengths = [min(int(draw.lognormvariate(6, 0.9)) + 1, 4096) for _ in range(5000)]
    assert sum(lengths) / 4096 / count_packs(lengths, 4096) > 0.99
    order = [row for rows, _ in packs_of(lengths, 4096, epochs=1) for row in rows]
    assert max(abs(place - row) for place, row in enumerate(order)) < 200


def test_the_choices_that_checkpoints_depend_on():
    lengths = [60, 0, 50, 30, 10, 45, 25, 100, 5]
    assert [rows for rows, _ in packs_of(lengths, 100, epochs=1)] == [[0, 3, 4], [1, 2, 5, 8], [6], [7]]


def paced_packs(lengths, capacity, schedule):
    packer, window = Packer(capacity, len(lengths), lambda row: lengths[row % len(lengths)]), Window()
    for number in range(len(schedule)):
        packs, window = schedule.batch(number, packer, window)
        yield from packs


@pytest.mark.parametrize("seed", range(20))
def test_any_number_of_packs_from_the_fewest_to_one_a_row_holds_each_row_once(seed):
    draw = random.Random(seed)
    lengths = [draw.randint(1, draw.choice([10, 60, 100])) for _ in range(draw.randint(1, 150))]
    fewest = len(list(packs_of(lengths, 100, epochs=1)))
    for count in fewest, draw.randint(fewest, len(lengths)), len(lengths):
        packs = list(paced_packs(lengths, 100, PackSchedule(count, draw.randint(1, 3), Pace(1, 0))))
        assert len(packs) == count
        assert all(0 < sum(lengths[row] for row in rows) <= 100 for rows in packs)
        assert sorted(flat(packs)) == list(range(len(lengths)))


def test_the_paced_choices_that_checkpoints_depend_on():
    lengths = [60, 0, 50, 30, 10, 45, 25, 100, 5]
    assert list(paced_packs(lengths, 100, PackSchedule(5, 2, Pace(0.4, 1)))) == [[0, 8], [1, 2, 4], [3, 6], [5], [7]]
    packs = paced_packs([row * 7 % 23 for row in range(300)], 100, PackSchedule(42, 1, Pace(0.11, 0.3)))
    assert [len(rows) for rows in packs][::6] == [10, 8, 8, 7, 6, 8, 6]


def tokens_of(row):
    """Long-tailed, with one row in 40 unusable. The sizes of the records tell nothing of it."""
    return 0 if row.row % 40 == 7 else min(int(random.Random(row.row).lognormvariate(4.3, 0.6)), 1000)


CASES = {
    "shuffled": ([2500], {}, tokens_of, 1),
    "eight ranks": ([1200], {}, tokens_of, 8),
    "mixed": ([1500, 200], {"shares": [0.7, 0.3]}, lambda row: tokens_of(row) + 300 * row.component, 2),
    "long rows last": ([1500, 40], {"shuffle": False}, lambda row: 990 if row.component else tokens_of(row), 1),
    "longest first": ([2000], {"shuffle": False}, lambda row: 600 - row.row // 4, 1),
}


@pytest.mark.parametrize(("sizes", "order", "length_of", "ranks"), CASES.values(), ids=CASES)
def test_each_epoch_has_each_of_its_rows_once(tmp_path, sizes, order, length_of, ranks):
    files = [rows_file(tmp_path, size, name=name) for size, name in zip(sizes, "ab", strict=False)]
    dataset = open_dataset(files, Letters(1000), **order)
    for epoch, packs in enumerate(replay(dataset, length_of, ranks, epochs=2)):
        rows = [dataset.sampler.row_at(epoch, position) for position in range(len(dataset))]
        assert Counter(flat(packs)) == Counter(rows)
        assert sum(map(length_of, rows)) > 2 / 3 * 1000 * len(packs)


def test_the_few_videos_that_are_measured_give_a_wider_bound_whose_room_is_spread(tmp_path):
    def length_of(row):
        return 100 + row.row * 37 % 300

    dataset = dataset_of(rows_file(tmp_path, 1000), 1000)
    (packs,) = replay(dataset, length_of, are_videos=True)
    assert sorted(row.row for row in flat(packs)) == list(range(1000))
    assert len(packs) > 1.02 * len(replay(dataset, length_of)[0])
    assert min(sum(map(length_of, rows)) for rows in packs) > 250


def test_record_sizes_tighten_the_bound_and_a_run_in_steps_has_none(tmp_path):
    lengths = [random.Random(row).randrange(10, 400) for row in range(3000)]

    def schedule(name, padded_to, epochs):
        rows = [dialogue("?" * length, "!") | {"unused": " " * (padded_to - length)} for length in lengths]
        dataset = dataset_of(write(tmp_path / name, rows), 1000)
        sample = [Outcome("a", number, lengths[dataset.sampler.row_at(0, number).row]) for number in range(1024)]
        return schedule_for([estimate_packs(dataset, range(3000), sample)], dataset.sampler, 1, epochs)

    needed = count_packs(lengths, 1000)
    assert needed <= schedule("a.jsonl", 0, 1).packs < 1.005 * needed < schedule("b.jsonl", 400, 1).packs
    assert schedule("a.jsonl", 0, None).pace is None


def test_record_sizes_come_from_the_index_even_if_it_has_vanished(tmp_path):
    paths = [rows_file(tmp_path, 5, name=name) for name in "ab"]
    sizes = [len(line) for path in paths for line in path.read_bytes().splitlines(keepends=True)]
    source = Files(list(map(str, paths)), Cache(tmp_path / "cache"))
    for index in list((tmp_path / "cache").rglob("*.index")):
        index.unlink()
    assert record_sizes(source, [7, 1, 7, 3]) == [sizes[7], sizes[1], sizes[7], sizes[3]]
    assert record_sizes(Slices(source, [range(3, 8)], "train[3:8]"), [3, 0]) == [sizes[6], sizes[3]]
    assert (record_sizes(source, []), record_sizes(object(), [1, 2])) == ([], [0, 0])


@pytest.mark.slow
def test_two_ranks_load_the_packs_that_are_replayed(tmp_path):
    data = rows_file(tmp_path, 200, bad=[5])

    def train(rank):
        with DataLoader(dataset_of(data, 64), rank=rank, world_size=2, workers=1) as loader:
            return flat(batches_until(loader, 2))

    def length_of(row):
        return 0 if row.row == 5 else 1 + row.row * 7 % 23 + len(f"a-{row.row}")

    loaded = flat(zip(*on_ranks(train, tmp_path), strict=True))
    replayed = flat(replay(dataset_of(data, 64), length_of, ranks=2, epochs=2))
    assert loaded == [[f"a-{row.row}" for row in rows if row.row != 5] for rows in replayed]
    assert Counter(flat(loaded)) == dict.fromkeys(set(tags("a", 200)) - {"a-5"}, 2)


def test_rows_that_an_epoch_does_not_reach_are_counted_and_come_first_in_the_next(tmp_path, messages):  # noqa: F811
    data = rows_file(tmp_path, 100)
    loader = here(data, pack_length=64)
    loader.load_state_dict(loader.state_dict() | {"packs_per_epoch": 20, "steps_per_epoch": 10})
    first = flat(flat(loader))
    left = set(tags("a", 100)) - set(first)
    assert [message.split(",")[0] for message in messages("not reached")] == [
        f"Epoch 1 ends with {len(left)} rows of 100 not reached"
    ]
    assert set(flat(flat(loader))[: len(left)]) == left


@pytest.mark.parametrize("packs", [7, 20])
def test_the_remaining_batches_hold_what_the_last_epoch_did_not_reach_on_any_rank(tmp_path, packs):
    data = rows_file(tmp_path, 200)

    def train(rank):
        def make():
            return DataLoader(dataset_of(data, 64, in_process=True), rank=rank, world_size=2)

        loader, resumed = make(), make()
        loader.load_state_dict(loader.state_dict() | {"packs_per_epoch": packs, "steps_per_epoch": packs})
        epoch, remaining = list(loader), loader.remaining_batches()
        first, state, rest = next(remaining), loader.state_dict(), list(remaining)
        resumed.load_state_dict(state)
        assert packs < len(rest) or list(resumed.remaining_batches()) == rest
        return [*epoch, first, *rest]

    ranks = on_ranks(train, tmp_path)
    seen = flat(flat(flat(ranks)))
    assert set(seen) == set(tags("a", 200))
    assert len(seen) - 200 <= 2  # a rank that finishes first repeats one row for each further pack
    assert len(ranks[0]) == len(ranks[1])


def test_one_rank_alone_can_ask_a_packed_loader_for_its_length_and_state(tmp_path):
    data = rows_file(tmp_path, 40)

    def train(rank):
        loader = DataLoader(dataset_of(data, 64, in_process=True), rank=rank, world_size=2)
        asked = None if rank else [len(loader), loader.state_dict()["packs_per_epoch"]]
        dist.barrier()
        return asked, len(list(loader))

    (asked, batches), (_, others) = on_ranks(train, tmp_path, timeout=5)
    assert asked == [batches, others]


def test_any_epoch_can_be_chosen(tmp_path, messages):  # noqa: F811
    data = rows_file(tmp_path, 40)
    loader = here(data, pack_length=64)
    epochs = [list(loader) for _ in range(4)]
    loader = here(data, pack_length=64)
    for epoch in 1, 3, 0, 2:
        loader.set_epoch(epoch)
        resumed = here(data, pack_length=64)
        resumed.load_state_dict(loader.state_dict())
        assert list(loader) == list(resumed) == epochs[epoch]
    assert not messages("not reached")


def test_a_state_of_format_1_keeps_full_packs_through_any_number_of_resumes(tmp_path):
    data = rows_file(tmp_path, 30)
    state = here(data, pack_length=64, shuffle=False).state_dict()
    del state["pace"]
    state |= {"format": 1, "packs_per_epoch": 12, "steps_per_epoch": 6}
    lengths = [1 + row * 7 % 23 + len(f"a-{row}") for row in range(30)]
    full = [[f"a-{row % 30}" for row in rows] for rows, _ in itertools.islice(packs_of(lengths, 64, epochs=9), 24)]
    for done in 0, 4, 8:
        loader = here(data, pack_length=64, shuffle=False)
        assert flat(rest_of(loader, state)) == full[2 * done :]
        loader.load_state_dict(state)
        state = json.loads(json.dumps(state_after(loader, 4)))
