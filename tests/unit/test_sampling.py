import itertools
import math
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.sampling.cursor import Cursor
from vlm_data_plugin.sampling.mixture import Mixing, MixtureSampler, Stage
from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.sampling.subset import Subset

seeds = st.integers(0, 2**32)
mixes = st.lists(st.tuples(st.integers(1, 60), st.integers(1, 9)), min_size=2, max_size=6)


def mixture_of(sizes, seed=0, shuffle=True, **mixing):
    return sampler_of([Subset.of(size) for size in sizes], seed, shuffle, **mixing)


def sampler_of(subsets, seed, shuffle, **mixing):
    cursors = [Cursor([subset], seed if shuffle else None, label) for label, subset in enumerate(subsets)]
    phases = Mixing(shuffle, **mixing).phases_for(tuple(map(len, subsets)))
    return MixtureSampler(Stage.first(cursors, phases), seed, shuffle)


def epoch(sampler, number=0):
    return [sampler.row_at(number, position) for position in range(len(sampler))]


@pytest.mark.parametrize("size", [2**k + extra for k in range(1, 14) for extra in (-1, 0, 1)])
def test_permutation_is_a_bijection(size):
    assert sorted(permute(i, size, derive_key(size)) for i in range(size)) == list(range(size))


def test_permutation_puts_any_row_anywhere():
    places = Counter((i, permute(i, 5, derive_key(seed))) for seed in range(2000) for i in range(5))
    assert len(places) == 25
    assert all(330 < count < 470 for count in places.values())


def test_the_order_that_checkpoints_depend_on_does_not_change():
    sampler = mixture_of([10**9, 7], seed=42, strategy="over", weights=[0.5, 0.5])
    assert [tuple(sampler.row_at(3, position)) for position in range(4)] == [
        (1, 6),
        (0, 953910938),
        (1, 3),
        (0, 917646572),
    ]


@given(mixes, seeds)
def test_concat_holds_every_row_once(mix, seed):
    sizes = [size for size, _ in mix]
    every_row = [(i, row) for i, size in enumerate(sizes) for row in range(size)]
    assert sorted(epoch(mixture_of(sizes, seed), 1)) == every_row


@given(mixes, seeds, st.booleans(), st.sampled_from(["under", "over"]))
def test_shares_hold_in_every_prefix(mix, seed, shuffle, strategy):
    sizes, weights = zip(*mix, strict=True)
    sampler, seen = mixture_of(sizes, seed, shuffle, strategy=strategy, weights=weights), Counter()
    for length, row in enumerate(epoch(sampler), start=1):
        seen[row.component] += 1
        assert all(abs(seen[i] - length * count / len(sampler)) < 2 for i, count in enumerate(sampler.rows_per_epoch))
    assert all(abs(seen[i] - len(sampler) * weight / sum(weights)) < 1 for i, weight in enumerate(weights))
    lengths = [Fraction(size * sum(weights), weight) for size, weight in mix]
    assert len(sampler) == (math.floor(min(lengths)) if strategy == "under" else math.ceil(max(lengths)))


@given(mixes, seeds)
def test_once_holds_every_row_once(mix, seed):
    sizes, weights = zip(*mix, strict=True)
    rows = epoch(mixture_of(sizes, seed, strategy="once", weights=weights))
    assert len(rows) == len(set(rows)) == sum(sizes)


def test_an_undersampled_source_shows_all_its_rows_before_any_twice():
    sampler = mixture_of([10, 95], strategy="under")
    rows = [row.row for number in range(10) for row in epoch(sampler, number) if row.component == 1]
    assert sorted(rows[:95]) == list(range(95))
    assert [row.component for row in epoch(sampler, 0)] != [row.component for row in epoch(sampler, 1)]


@pytest.mark.parametrize("weights", [[1], [0, 0], [-1, 2], [math.nan, 1]])
def test_impossible_shares_are_refused(weights):
    with pytest.raises(StreamError, match="shares"):
        mixture_of([3, 3], strategy="under", weights=weights)


@given(st.integers(2, 50), st.integers(1, 200), seeds, st.data())
def test_neither_rows_nor_substitutes_come_from_the_holdout(rows, wanted, seed, data):
    rest, held_out = Subset.of(rows, seed).split(data.draw(st.integers(1, rows - 1)))
    sampler = sampler_of([rest.sample(wanted)], seed, shuffle=True)
    used = {row.row for row in itertools.chain(epoch(sampler), sampler.substitutes(0, 0))}
    assert used.isdisjoint(held_out[i] for i in range(len(held_out)))
    assert sampler.row_at(0, 0) not in sampler.substitutes(0, 0)


@given(st.integers(1, 200), st.integers(1, 7), st.integers(1, 8))
def test_ranks_share_an_epoch_with_the_least_padding(rows, batch_size, ranks):
    slices = [RankSlice(batch_size, rank, ranks) for rank in range(ranks)]
    batches = range(slices[0].batch_count(rows))
    training = [rank_slice.training_positions(batch, rows) for batch in batches for rank_slice in slices]
    assert all(training)
    assert list(itertools.chain(*training)) == list(range(-(-rows // ranks) * ranks))
    evaluation = [rank_slice.evaluation_positions(batch, rows) for batch in batches for rank_slice in slices]
    assert list(itertools.chain(*evaluation)) == list(range(rows))
