"""Plans as pure functions of lengths, and the loader that follows them, with an encoder that needs no model."""

import io
import itertools
import json
import random
import wave
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.data import dialogue, sound, tags, write
from tests.support.letters import BROKEN, Letters, dataset_of, flat, on_ranks, rows_file
from vlm_data_plugin import Config, DataLoader, Encoded, StreamError, open_dataset
from vlm_data_plugin.loader.checkpoint import DataState
from vlm_data_plugin.loader.ranks import Layout, Ranks
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.steps import Loading, StepLoader
from vlm_data_plugin.loader.work import MeasureTask, RowWork
from vlm_data_plugin.plan.balanced import STEPS_IN_WINDOW, BalancedPlanner
from vlm_data_plugin.plan.cost import Length, LengthTable, Usage, usage_of_step
from vlm_data_plugin.plan.moves import Balancing, Moves
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Draw
from vlm_data_plugin.workers.task import Progress


class Rows:
    def __init__(self, count, pads=True, takes_pairs=False):
        self.count = count
        self.encoder = SimpleNamespace(pads=pads, sequences_per_row=1 + takes_pairs, pack_length=None)
        self.sampler = SimpleNamespace(seed=1, stage=SimpleNamespace(start=0))

    def __len__(self):
        return self.count


def nested(planner, arrangement, positions):
    """The positions of each micro-batch, by micro-step and then by rank."""
    batches = [[] for _ in range(arrangement.numbers.max() + 1)]
    for row, number in zip(*arrangement, strict=True):
        batches[number].append(positions[row])
    ranks = planner.rank_slice.ranks
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]


def sampled(planner, step):
    return nested(planner, planner.as_sampled(step), planner.positions_of(step))


def plan_of(planner, step, lengths):
    def look_up(positions):
        return LengthTable.of(lengths[position] for position in positions)

    positions = planner.rows_of(step, planner.sort(planner.window_of(step), look_up))
    return nested(planner, planner.arrange(step, look_up(positions)), positions)


def usage(planner, plan, lengths):
    def of(batch):
        widths = [lengths[position].most for position in batch]
        return Usage(sum(widths), len(widths) * max(widths) if planner.dataset.encoder.pads else sum(widths))

    return usage_of_step([list(map(of, rank)) for rank in zip(*plan, strict=True)], planner.is_lock_step)


@settings(max_examples=150)
@given(
    layout=st.tuples(st.integers(1, 4), st.integers(1, 5), st.sampled_from([1, 2, 3, 4, 20])),
    rows=st.integers(1, 300),
    kind=st.tuples(st.booleans(), st.booleans()),
    moves=st.sampled_from(Moves),
    misjudged=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 99),
)
def test_a_plan_keeps_the_rows_of_its_step_and_costs_no_more(layout, rows, kind, moves, misjudged, seed):
    (ranks, size, accumulation), (pads, takes_pairs), rng = layout, kind, random.Random(seed)
    planner = BalancedPlanner(
        Rows(rows, pads, takes_pairs), RankSlice(size, ranks=ranks), accumulation, moves, is_lock_step=bool(seed % 2)
    )
    true = [int(rng.lognormvariate(5, 1)) + 1 for _ in range(rows + ranks)]
    guesses = [rng.randint(1, 500) if rng.random() < misjudged else None for _ in true]
    lengths = [Length(guess or n, guess or n, 0 if guess else n) for n, guess in zip(true, guesses, strict=True)]

    def largest(plan):
        batches = [[true[position] for position in batch] for batch in flat(plan)]
        return max(len(batch) * max(batch) if pads else sum(batch) for batch in batches)

    for step in range(planner.step_of(planner.rank_slice.batch_count(rows))):
        before, after = sampled(planner, step), plan_of(planner, step, lengths)
        assert sorted(flat(flat(after))) == flat(flat(before)) == list(planner.positions_of(step))
        assert flat(before) == [
            list(RankSlice(size, rank, ranks).training_positions(batch, rows))
            for batch in planner.batches_of(step)
            for rank in range(ranks)
        ]
        assert list(map(len, after)) == [ranks] * len(before)
        assert all(flat(after))
        full = sum(len(micro_step[0]) == size for micro_step in before) or 1  # a short micro-step never moves
        assert usage(planner, after[:full], lengths).padded <= usage(planner, before[:full], lengths).padded
        assert largest(after) <= largest(before) or (misjudged and not pads)
        if moves < Moves.ROWS:
            assert sorted(map(list, flat(after))) == list(map(list, flat(before)))
        if moves < Moves.MICRO_BATCHES:
            assert [sorted(flat(rank)) for rank in zip(*after, strict=True)] == list(
                map(flat, zip(*before, strict=True))
            )
        if moves < Moves.ROWS or takes_pairs:
            assert list(map(len, flat(after))) == list(map(len, flat(before)))


@settings(max_examples=150)
@given(
    layout=st.tuples(st.integers(2, 4), st.integers(1, 5), st.integers(1, 4)),
    pads=st.booleans(),
    moves=st.sampled_from(Moves),
    groups=st.booleans(),
    seed=st.integers(0, 99),
)
def test_ranks_that_called_the_same_encoders_still_do(layout, pads, moves, groups, seed):
    (ranks, size, accumulation), rng = layout, random.Random(seed)
    rows, kinds = 3 * ranks * size * accumulation, [frozenset(), *[frozenset(["image"])] * 3, frozenset(["audio"])]
    balancing = Balancing(moves, groups)
    planner = BalancedPlanner(
        Rows(rows, pads),
        RankSlice(size, ranks=ranks),
        accumulation,
        balancing.safe_moves,
        True,
        balancing.groups_by_length,
        True,
    )
    lengths = [Length(n, n, n, rng.choice(kinds)) for n in rng.choices(range(1, 500), k=rows)]

    def encoders(plan):
        return [[sorted({kind for row in batch for kind in lengths[row].kinds}) for batch in each] for each in plan]

    before = [sampled(planner, step) for step in range(3)]
    after = [plan_of(planner, step, lengths) for step in range(3)]
    for plan in map(encoders, after):
        assert plan in map(encoders, before) or all(abreast == [abreast[0]] * ranks for abreast in plan)
    assert sorted(flat(flat(flat(after)))) == list(range(rows))


def test_a_micro_batch_that_is_sampled_without_an_image_gets_one():
    lengths = [Length(9, 9, 9, frozenset(["image"] * (position >= 4))) for position in range(8)]
    planner = BalancedPlanner(Rows(8), RankSlice(4, ranks=2), 1, Moves.ROWS, keeps_media=True)
    assert [sum(position >= 4 for position in batch) for batch in plan_of(planner, 0, lengths)[0]] == [2, 2]


def test_rows_with_like_media_are_still_sorted_by_length():
    lengths = [Length(n, n, n, frozenset(["image"] * (n >= 100))) for n in (1, 900, 2, 100, 3, 100, 4, 800)]
    planner = BalancedPlanner(Rows(8), RankSlice(2, ranks=2), 2, Moves.ROWS, keeps_media=True)
    assert list(map(sorted, plan_of(planner, 0, lengths))) == [[[4, 7], [6, 1]], [[0, 5], [2, 3]]]


def test_one_long_row_gets_a_rank_to_itself():
    lengths = [Length(n, n, n) for n in (10, 10, 10, 70, 10, 10, 10, 10)]
    planner = BalancedPlanner(Rows(8), RankSlice(4, ranks=2), 1, Moves.ROWS)
    ((one, other),) = plan = plan_of(planner, 0, lengths)
    assert (one, sorted(other)) == ([3], [0, 1, 2, 4, 5, 6, 7])
    assert usage(planner, sampled(planner, 0), lengths) == Usage(140, 560)
    assert usage(planner, plan, lengths) == Usage(140, 140)


@pytest.mark.parametrize(("is_lock_step", "padded"), [(True, 24), (False, 18)])
def test_ranks_wait_in_each_micro_step_or_only_at_the_end(is_lock_step, padded):
    ranks = [[Usage(5, 8), Usage(1, 1)], [Usage(2, 2), Usage(3, 4)]]
    assert usage_of_step(ranks, is_lock_step) == Usage(11, padded)


def test_the_largest_micro_batch_goes_to_the_rank_with_the_fewest_tokens():
    lengths = [Length(n, n, n) for n in (90, 60, 50, 30, 20, 10)]
    planner = BalancedPlanner(Rows(6), RankSlice(1, ranks=2), 3, Moves.ROWS)
    assert plan_of(planner, 0, lengths) == [[[0], [1]], [[3], [2]], [[5], [4]]]


def test_grouped_steps_hold_like_rows_of_their_window_on_any_layout():
    rows, rng = 8 * (STEPS_IN_WINDOW + 5) + 3, random.Random(0)
    lengths = [Length(n, n, n) for n in (rng.randint(1, 1000) for _ in range(rows + 2))]
    layouts = [(RankSlice(2, ranks=2), 2), (RankSlice(8), 1)]
    planners = [BalancedPlanner(Rows(rows), *layout, Moves.ROWS, groups_by_length=True) for layout in layouts]
    steps, others = (
        [sorted(flat(flat(plan_of(each, step, lengths)))) for step in range(STEPS_IN_WINDOW + 5)] for each in planners
    )
    assert steps == others
    assert sorted(flat(steps[:STEPS_IN_WINDOW])) == list(range(8 * STEPS_IN_WINDOW))
    assert sorted(flat(steps)) == list(range(rows - 3))
    spans = [sorted(lengths[position].tokens for position in step) for step in steps[:STEPS_IN_WINDOW]]
    assert flat(sorted(spans)) == sorted(flat(spans))
    assert spans not in (sorted(spans), sorted(spans, reverse=True))


class Stepping:
    """A step loader whose steps have two micro-batches, as a Trainer drives one."""

    def __init__(self, dataset, batch_size, rank=0, world_size=1, workers=1, state=None, accumulation=2, **balancing):
        ranks = Ranks.consecutive(rank, world_size)
        loading = Loading(
            dataset.encoder.collate, Layout(ranks, batch_size, accumulation), workers, Balancing(**balancing)
        )
        dataset, resumed = loading.resume(state, dataset, "The run") if state else (dataset, DataState())
        self.loader, self.stats, self.step = StepLoader(dataset, loading, resumed), RunStats(None, ranks), resumed.step
        self.loader.begin(self.stats)

    def until(self, end):
        steps, self.step = range(self.step, end), end
        return [loaded.batch for step in steps for loaded in self.loader.load(step, self.stats)]

    def state(self):
        return json.loads(json.dumps(self.loader.to_json(replace(self.loader.state, step=self.step))))


def test_ranks_that_share_the_measuring_plan_as_lone_ones_do_with_any_workers_and_across_a_resume(tmp_path):
    data = rows_file(tmp_path, 29, bad=[2, 7])

    def loader_of(rank, workers=1, state=None, **options):
        dataset = dataset_of(data, max_bad_fraction=1, **{"balance": "rows"} | options)
        return Stepping(dataset, 3, rank, 2, workers, state)

    def train(rank):
        run = loader_of(rank, workers=1 + 2 * rank)
        first, state = run.until(2), run.state()
        if rank:
            run.loader.close()  # which ends its workers, and none of the other's
        unbroken = first + run.until(6)
        run.loader.close()
        assert first + loader_of(rank, state=state).until(6) == unbroken
        return unbroken

    def alone(balance):
        return [loader_of(rank, in_process=True, balance=balance).until(6) for rank in range(2)]

    def steps(ranks):
        return [sorted(flat(flat(batches[a:b] for batches in ranks))) for a, b in [(0, 2), (2, 4), (4, 5), (5, 7)]]

    together, unbalanced = on_ranks(train, tmp_path), alone("none")
    assert together == alone("rows") != unbalanced
    assert steps(together) == steps(unbalanced)
    assert len(set(map(len, flat(together)))) > 2


def test_peers_need_not_be_consecutive(tmp_path):
    """Under pipeline parallelism, ranks 0 and 2 share a batch."""
    data = rows_file(tmp_path, 16, bad=[3])

    def train(rank):
        dataset, ranks = (
            dataset_of(data, in_process=True, max_bad_fraction=1, balance="rows"),
            Ranks(rank, (0, 1, 0, 1)),
        )
        loader, stats = (
            StepLoader(dataset, Loading(dataset.encoder.collate, Layout(ranks, 2, 2), 1)),
            RunStats(None, ranks),
        )
        loader.begin(stats)
        return flat(each.batch for step in range(2) for each in loader.load(step, stats)), stats.totals["train"].rows

    (first, counted), (second, _), *peers = on_ranks(train, tmp_path, ranks=4)
    assert [rows for rows, _ in peers] == [first, second]
    assert (len({*first, *second}), counted) == (15, 16)


class Listener(Letters):
    """A tenth of a second is a token. It notes the files that it opens."""

    limit = 1000

    def encode(self, row):
        tenths = 0
        for media in row.media:
            is_file = isinstance(media.source, str)
            self.opened += [media.source] * is_file
            with wave.open(media.source if is_file else io.BytesIO(media.source)) as file:
                tenths += 10 * file.getnframes() // file.getframerate()
        encoded = super().encode(row)
        return encoded._replace(tokens=encoded.tokens + [0] * tenths)


def test_sound_is_estimated_from_its_header_and_decoded_once(tmp_path):
    paths = {seconds: sound(tmp_path / f"{seconds}.wav", seconds, rate=800) for seconds in (11, 40, 13, 30)}
    data = write(tmp_path / "a.jsonl", [dialogue("<audio>", f"a-{n}", audios=[path]) for n, path in paths.items()])
    encoder = Listener()
    encoder.opened = []
    dataset = open_dataset(data, encoder, shuffle=False, config=Config(balance="rows", in_process=True))
    assert Stepping(dataset, 2).until(1) == [["a-30", "a-40"], ["a-11", "a-13"]]
    assert sorted(encoder.opened) == sorted(paths.values())


def test_a_text_row_that_this_rank_has_measured_is_not_encoded_again(tmp_path):
    class Counting(Letters):
        def encode(self, row):
            encoded.append(row.texts()[-1])
            return super().encode(row)

    encoded, config = [], Config(balance="rows", in_process=True, max_bad_fraction=1)
    run = Stepping(open_dataset(rows_file(tmp_path, 200, bad=[5]), Counting(), shuffle=False, config=config), 2)
    rows = flat(run.until(3))
    assert [encoded.count(tag) for tag in tags("a", 12) if tag in rows] == [1] * 11
    assert run.stats.totals["train"].skipped.total() == 1


def test_a_row_with_no_answer_is_measured_as_its_substitute(tmp_path):
    class Answers(Letters):
        def encode(self, row):
            return Encoded(super().encode(row).tokens, len(row.messages) > 1, dict)

    rows = [{"messages": [{"role": "user", "content": "?"}]}, dialogue("?" * 39, "!")]
    dataset = open_dataset(write(tmp_path / "a.jsonl", rows), Answers(), shuffle=False)
    lengths = list(RowWork(dataset, list)(MeasureTask([Draw(0, 0)], is_exact=False), Progress()).values())
    assert lengths[0].tokens == 40


def test_a_row_stops_the_run_at_its_own_step_and_not_when_it_is_measured(tmp_path):
    data = write(tmp_path / "a.jsonl", [dialogue("?" * (99 if i == 13 else i + 1), f"a-{i}") for i in range(16)])

    def train(rank):
        dataset = dataset_of(data, shuffle=False, overflow="error", balance="rows")
        with DataLoader(dataset, 2, rank=rank, world_size=2, workers=1) as loader:
            batches = iter(loader)
            assert len(list(itertools.islice(batches, 3))) == 3
            return next(batches)

    assert all("a.jsonl row 13" in message for message in on_ranks(train, tmp_path))


def test_ranks_at_different_steps_stop_with_the_cause(tmp_path):
    data = rows_file(tmp_path, 16)

    def train(rank):
        with DataLoader(dataset_of(data, balance="rows"), 2, rank=rank, world_size=2, workers=1) as loader:
            loader.set_epoch(rank)
            return list(loader)

    assert all("rank 0 is at batch 0 of the run" in message for message in on_ranks(train, tmp_path))


def test_ranks_balance_without_a_process_group_of_their_own(tmp_path):
    data = rows_file(tmp_path, 8)

    def train(rank):
        dataset = dataset_of(data, balance="rows", in_process=True)
        with patch("torch.distributed.new_group", side_effect=AssertionError):
            return list(DataLoader(dataset, 4, rank=rank, world_size=2))

    ranks = on_ranks(train, tmp_path)
    assert sorted(flat(flat(ranks))) == tags("a", 8)
    assert len(ranks[0][0]) != len(ranks[1][0])


def test_a_grouped_run_that_resumes_after_a_repair_repeats_and_misses_no_row(tmp_path):
    rows = [dialogue("?" * (1 + i * 7 % 23), tag) for i, tag in enumerate(tags("a", 40))]
    data = write(tmp_path / "a.jsonl", [BROKEN if i == 5 else row for i, row in enumerate(rows)])

    def grouping(state=None):
        dataset = dataset_of(data, in_process=True, max_bad_fraction=1)
        return Stepping(dataset, 4, state=state, accumulation=1, groups_by_length=True)

    run = grouping()
    first, state = run.until(2), run.state()
    rest = run.until(10)
    assert len(set(flat(first + rest))) == 39

    write(data, [dialogue("?" * 50, "a-5") if i == 5 else row for i, row in enumerate(rows)])
    assert [now for now, then in zip(flat(grouping(state).until(10)), flat(rest), strict=True) if now != then] == [
        "a-5"
    ]
    with pytest.raises(StreamError, match="group_by_length has been turned off"):
        DataLoader(dataset_of(data, in_process=True), 4).load_state_dict(state)
