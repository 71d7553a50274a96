"""A mix may change at a checkpoint or by a schedule, and every dataset then continues with its next unseen row."""

import itertools
import json
import random
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.data import dialogue, tags, write
from tests.support.letters import Letters, dataset_of, flat, rows_file
from vlm_data_plugin import Config, DataLoader, StreamError, open_dataset
from vlm_data_plugin.config import read_config
from vlm_data_plugin.hosts.spec import DataSpec
from vlm_data_plugin.plan.stages import Grid
from vlm_data_plugin.sampling.phases import Interleave, apportion
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.sampling.subset import Subset


def built(paths, pack_length=None, shuffle=True, strategy="concat", weights=None, samples=None, **options):
    """As LLaMA-Factory builds a run with `val_size: 6`, whose split depends on all the datasets."""
    config, encoder = Config(in_process=True, **options), Letters(pack_length)
    components = []
    for each in open_dataset(paths, encoder, config=config).components:
        rows = len(each.source)
        components.append(replace(each, subset=Subset.of(rows, 5 if shuffle else None).sample(samples or rows)))
    spec = DataSpec(
        training=components,
        evaluation=[],
        count_held_out=lambda parts: apportion(6, [part.subset.distinct for part in parts]),
        encoder=encoder,
        evaluation_encoder=Letters(),
        config=config,
        seed=3,
        evaluation_seed=0,
        shuffle=shuffle,
        strategy=strategy,
        weights=weights,
    )
    return spec.build().training


def held_out_of(dataset):
    validation = dataset.holdout.dataset
    return {validation[position]["answer"] for position in range(len(validation))}


def train(loaders, epochs, most_steps=None):
    """Returns the rows of the next steps on all ranks, and the state after them as a process group would make it."""

    def steps_of(loader):
        for epoch in range(loader.epoch, epochs):
            loader.set_epoch(epoch)
            yield from loader
        yield from loader.remaining_batches()

    rows = flat(flat(itertools.islice(zip(*map(steps_of, loaders), strict=False), most_steps)))
    states = [loader.state_dict() for loader in loaders]
    state = states[0] | {"windows": flat(each["windows"] for each in states)[: len(loaders)]}
    return flat(rows) if rows and isinstance(rows[0], list) else rows, json.loads(json.dumps(state))


def loaders_of(dataset, state=None, epochs=1, ranks=1, batch=2):
    loaders = [DataLoader(dataset, batch, rank=rank, world_size=ranks, epochs=epochs) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


class Passes:
    """Checks that no row of one dataset comes again before all of its other rows have come."""

    def __init__(self):
        self.rows, self.possible = set(), [set()]

    def grow(self, rows):
        """After a finished pass, new rows may come first or may join the next pass."""
        if self.rows in self.possible:
            self.possible.append(set())
        self.rows = rows

    def take(self, row):
        assert row in self.rows
        current = [set() if seen == self.rows else seen for seen in self.possible]
        self.possible = [seen | {row} for seen in current if row not in seen]
        assert self.possible, f"{row} has come again too early"


@settings(max_examples=100)
@given(
    rng=st.integers(0, 10**6).map(random.Random),
    pack_length=st.sampled_from([None, 64]),
    shuffle=st.booleans(),
    strategy=st.sampled_from(["concat", "concat", "under", "over", "once"]),
    epochs=st.sampled_from([1, 1, 2, 3]),
)
def test_no_row_repeats_early_and_no_held_out_row_trains(tmp_path_factory, rng, pack_length, shuffle, strategy, epochs):
    folder, ranks = tmp_path_factory.mktemp("mix"), rng.choice([1, 3]) if pack_length else 1
    sizes = {name: rng.randint(30, 70) for name in "abcd"}
    listed, weights = ["a", "b"], {name: rng.randint(1, 4) for name in sizes}
    state, trained, held_out, passes, generation = None, [], set(), defaultdict(Passes), {}
    for checkpoint in range(4):
        for change in rng.sample(["add", "remove", "reweight", "append", "reorder"], 2 if checkpoint else 0):
            if change == "add":
                listed = list(dict.fromkeys([*listed, rng.choice("abcd")]))
            elif change == "remove" and len(listed) > 1:
                listed.remove(rng.choice(listed))
            elif change == "append":
                sizes[rng.choice("abcd")] += rng.randint(1, 20)
            elif change == "reweight":
                weights[rng.choice(listed)] = rng.randint(1, 9)
            else:
                rng.shuffle(listed)
        paths = [rows_file(folder, sizes[name], name=name) for name in listed]
        dataset = built(paths, pack_length, shuffle, strategy, [weights[name] for name in listed])
        try:
            loaders = loaders_of(dataset, state, epochs, ranks, batch=1 if pack_length else 2)
        except StreamError as error:
            assert "leaves no rows to train on" in str(error)  # noqa: PT017
            break
        now_held_out = held_out_of(loaders[0].dataset) if loaders[0].dataset.holdout else set()
        assert {row for row in held_out if row[0] in listed} <= now_held_out
        held_out |= now_held_out
        for name in listed:
            passes[name].grow(set(tags(name, sizes[name])) - held_out)
            generation |= {row: checkpoint for row in passes[name].rows if row not in generation}
        rows, state = train(
            loaders, epochs, rng.randint(0, 5 if pack_length else 30 * epochs) if checkpoint < 3 else None
        )
        trained += rows
        for row in rows if not pack_length else ():
            passes[row[0]].take(row)
    assert not held_out & set(trained)

    counts = Counter(trained)
    for name in listed:  # packing reorders rows within its window, so the finished run is judged as a whole
        for checkpoint in range(4):
            own = [counts[row] for row in passes[name].rows if generation[row] == checkpoint]
            assert ranks > 1 or max(own, default=0) - min(own, default=0) <= 1
    if strategy in ("concat", "once") and epochs == 1 and ranks == 1:
        assert {counts[row] for name in listed for row in passes[name].rows} == {1}
        assert max(counts.values()) == 1


@pytest.mark.parametrize("steps", [1, 3, 6])
@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_that_wait_for_a_pack_on_any_rank_train_once_after_a_change(tmp_path, steps, shuffle):
    a, b, c = (rows_file(tmp_path, 250, name=name) for name in "abc")
    first, state = train(loaders_of(dataset_of([a, b], 64, shuffle, in_process=True), ranks=3), 1, steps)
    rows_file(tmp_path, 270)
    rest, _ = train(loaders_of(dataset_of([c, a], 64, shuffle, in_process=True), state, ranks=3), 1)
    assert sorted(row for row in first + rest if row[0] != "b") == sorted(tags("a", 270) + tags("c", 250))


@pytest.mark.parametrize("stop", [7, 20, 33, 40, 59])
def test_an_added_dataset_trains_in_the_rest_of_its_epoch_and_in_each_later_one(tmp_path, stop):
    a, b = rows_file(tmp_path, 40), rows_file(tmp_path, 25, name="b")
    first, state = train(loaders_of(dataset_of(a, in_process=True), epochs=3), 3, stop)
    rest, _ = train(loaders_of(dataset_of([a, b], in_process=True), state, epochs=3), 3)
    expected = Counter(tags("a", 40) * 3 + tags("b", 25) * (3 - stop // 20))
    assert not expected - Counter(first + rest)
    assert (Counter(first + rest) - expected).total() <= 4  # the epochs of a trainer have equal lengths


def test_a_later_resume_continues_a_changed_mix_and_follows_more_epochs(tmp_path, caplog):
    a, b = rows_file(tmp_path, 10), rows_file(tmp_path, 200, name="b")
    first, state = train(loaders_of(dataset_of([a, b], in_process=True)), 1, 40)
    with pytest.raises(StreamError, match=r"b\.jsonl is removed, which makes the epochs shorter.* pass `epochs`"):
        loaders_of(dataset_of(a, in_process=True), state, epochs=None)
    whole, _ = train(loaders_of(dataset_of(a, in_process=True), state), 1)
    second, state = train(loaders_of(dataset_of(a, in_process=True), state), 1, 1)
    assert second + train(loaders_of(dataset_of(a, in_process=True), state), 1)[0] == whole
    longer, _ = train(loaders_of(dataset_of(a, in_process=True), state, epochs=2), 2)
    counts = Counter(row for row in first + second + longer if row[0] == "a")
    assert min(map(counts.get, tags("a", 10))) == 2
    assert counts.total() <= 22


def test_rows_that_a_folder_gains_anywhere_train_once_through_several_resumes(tmp_path):
    sizes, state, trained = {"b": 12, "d": 12}, None, []
    for more in {}, {"b": 15}, {"a": 4, "d": 13}, {}, {"b": 20, "c": 5}:
        sizes |= more
        for name, size in sizes.items():
            rows_file(tmp_path, size, name=name)
        rows, state = train(loaders_of(dataset_of(tmp_path, in_process=True), state), 1, None if "c" in more else 3)
        trained += rows
    assert sorted(trained) == sorted(flat(itertools.starmap(tags, sizes.items())))


def test_a_larger_sample_adds_unseen_rows(tmp_path):
    data = rows_file(tmp_path, 60)
    before = built([data], samples=26)
    first, state = train(loaders_of(before), 1, 4)
    rest, _ = train(loaders_of(built([data], samples=46), state), 1)
    assert len(set(first + rest) - held_out_of(before)) == len(first + rest) == 40


def test_a_dataset_that_is_renamed_and_repaired_is_no_new_dataset(tmp_path):
    before = built([rows_file(tmp_path, 40, bad=[9])], max_bad_fraction=1)
    _, state = train(loaders_of(before), 1, 2)
    renamed = rows_file(tmp_path, 40).rename(tmp_path / "renamed.jsonl")
    (loader,) = loaders_of(built([renamed]), state)
    rows, state = train([loader], 1)
    assert rows == train(loaders_of(built([renamed])), 1)[0][4:]
    assert {name: counts["rows"] for name, counts in state["tally"]["datasets"].items()} == {str(renamed): 34}


def test_a_copy_of_a_held_out_row_in_an_added_dataset_neither_trains_nor_stops_the_run(tmp_path):
    data = rows_file(tmp_path, 40)
    before = built([data])
    _, state = train(loaders_of(before), 1, 2)
    copies = write(tmp_path / "copies.jsonl", data.read_text().splitlines()[::-1])
    (loader,) = loaders_of(built([data, copies]), state, epochs=9)
    assert held_out_of(loader.dataset) == held_out_of(before)
    rows, state = train([loader], 9)
    assert set(rows) == set(tags("a", 40)) - held_out_of(before)
    with pytest.raises(StreamError, match="none of the remaining datasets has validation rows"):
        loaders_of(built([copies]), state, epochs=10)


def test_the_rows_of_a_sorted_window_are_found_wherever_they_wait():
    state = type("State", (), {"windows": (), "packs_per_epoch": 0, "sorted_window": (11, [9, 4, 7, 8, 6, 5])})
    stage = type("Stage", (), {"length": 18, "start": 3})
    assert Grid(RankSlice(2), 1, 2).reach(stage, 12, 9, state) == (25, [20, 21, 22, 23])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("resume_at", [None, 10, 25, 60])
def test_the_shares_of_a_schedule_hold_to_within_two_rows(tmp_path, shuffle, resume_at):
    paths = [rows_file(tmp_path, size, name=name) for name, size in {"a": 101, "b": 50, "c": 50}.items()]
    schedule = {10: [0.1, 0.2, 0.7], 45: [1, 0, 2], 90: [5, 5, 1]}
    dataset = dataset_of(paths, shuffle=shuffle, in_process=True, mix_schedule=schedule)
    rows, state = train(loaders_of(dataset, epochs=3, batch=3), 3, resume_at)
    rows += train(loaders_of(dataset, state, epochs=3, batch=3), 3)[0] if resume_at else []
    assert rows[:30] == train(loaders_of(dataset_of(paths, shuffle=shuffle, in_process=True), batch=3), 1, 10)[0]
    for start, stop in itertools.pairwise([*schedule, 201]):
        counts = Counter()
        for taken, row in enumerate(rows[3 * start : 3 * stop], 1):
            counts[row[0]] += 1
            for name, share in zip("abc", schedule[start], strict=True):
                assert abs(counts[name] - taken * share / sum(schedule[start])) < 2
    checks = defaultdict(Passes)
    for name, size in {"a": 101, "b": 50, "c": 50}.items():
        checks[name].grow(set(tags(name, size)))
    for row in rows:
        checks[row[0]].take(row)


def test_a_schedule_can_be_edited_at_a_checkpoint(tmp_path):
    paths = [rows_file(tmp_path, 60, name=name) for name in "ab"]
    first, state = train(loaders_of(dataset_of(paths, in_process=True, mix_schedule={5: [1, 0]})), 1, 10)
    edited = dataset_of(paths, in_process=True, mix_schedule={5: [1, 0], 20: [0, 1]})
    rest, _ = train(loaders_of(edited, state), 1)
    assert "".join(row[0] for row in first[10:] + rest) == "a" * 30 + "b" * 80
    assert len(set(first + rest[:75])) == 95


@pytest.mark.parametrize("text", ["{100: [0.2, 0.8]}", '{"100": [0.2, 0.8]}', "{100:[0.2,0.8]}", "{100: '0.2, 0.8'}"])
def test_a_schedule_may_be_typed_in_several_ways(text):
    assert read_config({"vlm_stream_mix_schedule": text}).mix_schedule == {100: [0.2, 0.8]}


@pytest.mark.parametrize(
    ("schedule", "pack_length", "message"),
    [
        ({5: [1]}, None, "At step 5, mix_schedule has 1 shares for 2 datasets"),
        ({5: [0, 0]}, None, "mix_schedule cannot be"),
        ({-5: [1, 1]}, None, "mix_schedule cannot be"),
        ({5: [1, 1]}, 64, "cannot be used with packing"),
    ],
)
def test_a_schedule_that_cannot_be_obeyed_is_refused(tmp_path, schedule, pack_length, message):
    paths = [write(tmp_path / f"{name}.jsonl", [dialogue("?", name)]) for name in "ab"]
    with pytest.raises(StreamError, match=message):
        DataLoader(dataset_of(paths, pack_length, mix_schedule=schedule))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any), st.none() | st.integers(0, 2**64 - 1))
def test_the_counts_before_a_position_are_those_of_its_earlier_positions(counts, key):
    interleave, seen = Interleave(tuple(counts)), [0] * len(counts)
    for position in range(interleave.rows):
        assert interleave.counts_before(position, key) == tuple(seen)
        seen[interleave.locate(position, key)[0]] += 1


@given(
    st.integers(2, 300),
    st.integers(1, 400),
    st.none() | st.integers(0, 2**64 - 1),
    st.integers(1, 9),
    st.integers(0, 3),
)
def test_a_whole_shuffle_equals_its_single_rows(rows, count, key, block, blocks_at_once):
    subset = replace(Subset.of(rows, key).split(1)[0].sample(count), block=block, blocks_at_once=blocks_at_once)
    assert np.array_equal(subset.all_rows(), list(subset))
    assert np.array_equal(subset.all_rows(2**63 + 5), [subset.shuffled(index, 2**63 + 5) for index in range(count)])
