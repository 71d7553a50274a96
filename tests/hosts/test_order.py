"""Shuffling, mixing, sampling and validation splits, as seen in the batches that reach the model."""

from collections import Counter

import pytest

from tests.support.data import tags, texts
from tests.support.jobs import HOST

SWIFT = HOST == "swift"


def test_each_epoch_is_a_new_shuffle_of_all_datasets(train, tmp_path):
    run = train(texts(tmp_path, "a", 20), texts(tmp_path, "b", 10), batch=4, settings={"num_train_epochs": 2})
    first, second = run.tags()[:30], run.tags()[30:]
    assert sorted(first) == sorted(second) == sorted(tags("a", 20) + tags("b", 10))
    assert first != second
    assert Counter(tag[0] for tag in first[:15]) == {"a": 10, "b": 5}
    assert run.log.count("[vlm-stream] Loading lazily: 30 rows, 8 steps per epoch, up to 2 workers per rank.") == 1


def test_shares_hold_in_every_prefix_and_an_undersampled_source_carries_on(train, tmp_path):
    data = texts(tmp_path, "a", 30), texts(tmp_path, "b", 200)
    seen = train(*data, shares=[0.3, 0.7], batch=10, settings={"num_train_epochs": 2}).tags()
    assert len(seen) == 200
    assert all(abs(sum(tag[0] == "a" for tag in seen[:n]) - 0.3 * n) < 2 for n in range(200))
    assert len({tag for tag in seen if tag[0] == "b"}) == 140


def test_oversampling_runs_until_every_source_is_seen(train, tmp_path):
    settings = {"stopping_strategy": "all_exhausted"} if SWIFT else {"mix_strategy": "interleave_over"}
    seen = train(
        texts(tmp_path, "a", 4), texts(tmp_path, "b", 12), shares=[0.5, 0.5], batch=8, settings=settings
    ).tags()
    assert Counter(seen) == Counter(tags("a", 4) * 3 + tags("b", 12))


@pytest.mark.parametrize("wanted", [7, 45])
def test_sampling_never_leaks_validation_rows(train, tmp_path, wanted):
    data = texts(tmp_path, "a", 20)
    sampled = {"entries": {"num_samples": wanted}, "settings": {"num_train_epochs": 2}}
    run = train(f"{data}#{wanted}" if SWIFT else data, validation=0.25, batch=5, **sampled)
    held_out = set(run.tags("eval"))
    assert len(run.tags()) == 2 * (wanted - len(held_out))
    assert len(set(run.tags())) == min(wanted, 20) - len(held_out)
    assert held_out
    assert held_out.isdisjoint(run.tags())


def test_without_shuffling_datasets_follow_one_another(train, tmp_path):
    run = train(texts(tmp_path, "a", 3), texts(tmp_path, "b", 2), shuffle=False, settings={"max_steps": 7})
    assert run.tags() == [*tags("a", 3), *tags("b", 2), *tags("a", 2)]


def test_evaluation_loss_equals_stock(train, tmp_path):
    training, held_out = texts(tmp_path, "a", 2), texts(tmp_path, "b", 6)  # stock overweights a short last batch
    settings = {"val_dataset": held_out} if SWIFT else {"dataset": "a", "eval_dataset": "b"}
    settings |= {"eval_strategy": "epoch"}
    data = [training] if SWIFT else [training, held_out]
    ours, stock = (
        train(*data, shuffle=False, batch=2, step_seconds=None, settings=settings, plugin=plugin)
        for plugin in (True, False)
    )
    assert ours.tags("eval")[:6] == tags("b", 6)
    assert ours.logged("eval_loss") == stock.logged("eval_loss") != []
