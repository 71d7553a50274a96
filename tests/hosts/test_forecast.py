"""`check --deep` says whether a run stops, and at which step, on both sides of every threshold."""

import json
from pathlib import Path

import pytest

from tests.hosts.test_packing import PACKING
from tests.support.data import chat, dialogue, photo, tags, texts, write
from tests.support.jobs import HOST
from tests.support.warm import run_tool, run_warm

SWIFT = HOST == "swift"


def with_cut_images(folder, name, count, bad):
    """Only decoding shows what is wrong with these."""
    whole = Path(photo(folder / "whole.jpg", (200, 200))).read_bytes()
    (folder / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    rows = [chat(tag, images=["cut.jpg"]) if i in bad else chat(tag) for i, tag in enumerate(tags(name, count))]
    return write(folder / f"{name}.jsonl", rows)


def forecast_and_run(job):
    """Why `check` says that it stops, and the run. They agree, down to the counts in the message."""
    report = json.loads(run_tool(job, "check", "--deep", "--json", "--ranks", job.ranks)[1])
    run, why = run_warm(job), report["why_training_would_stop"]
    assert report["training_would_stop"] == bool(run.status) == bool(why), run.log[-3000:]
    if why:
        assert why.splitlines()[-1].partition(" Reasons")[0] in run.log
    return why, run


@pytest.mark.slow_in_swift
@pytest.mark.parametrize(("bad", "stops"), [(11, False), (12, True)])
def test_evaluation_is_judged_apart_from_training(job, tmp_path, bad, stops):
    training, held_out = texts(tmp_path, "a", 2000), with_cut_images(tmp_path, "b", 100, range(1, 3 * bad, 3))
    settings = {"val_dataset": held_out} if SWIFT else {"dataset": "a", "eval_dataset": "b"}
    settings |= {"max_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    why, _ = forecast_and_run(job(training, *([] if SWIFT else [held_out]), batch=10, settings=settings))
    assert bool(why) == stops
    assert not stops or why.startswith("At the first evaluation")


@pytest.mark.slow_in_swift
@pytest.mark.parametrize("packing", [{}, pytest.param(PACKING, marks=pytest.mark.slow)], ids=["rows", "packs"])
def test_training_is_judged_on_the_running_count_of_its_own_order_and_steps(job, tmp_path, packing):
    """Six bad rows of 220 are within the limit, but the mix draws them in every epoch, and often."""
    data = with_cut_images(tmp_path, "a", 20, range(1, 18, 3)), texts(tmp_path, "b", 200)

    def for_steps(steps):
        settings = packing | {"max_steps": steps}
        return job(*data, shares=[0.5, 0.5], ranks=2, accumulation=2, length=256, settings=settings)

    why, run = forecast_and_run(for_steps(60))
    last = run.batches()[-1]["step"]
    assert why.startswith(f"At step {last + 1}:")
    assert forecast_and_run(for_steps(last + 1))[0] == why
    assert forecast_and_run(for_steps(last))[0] is None


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "stops"), [(5, False), (6, True)])
def test_a_long_row_stops_only_a_run_that_reaches_it(job, tmp_path, steps, stops):
    rows = [dialogue("Long " * 300, "a-5: so") if i == 5 else chat(tag) for i, tag in enumerate(tags("a", 9))]
    fields = {"shuffle": False, "length": 128, "options": {"overflow": "error"}, "settings": {"max_steps": steps}}
    assert bool(forecast_and_run(job(write(tmp_path / "a.jsonl", rows), **fields))[0]) == stops


@pytest.mark.slow_in_swift
@pytest.mark.parametrize(("bad", "stops"), [(range(0), False), (range(0, 400, 3), True)])
def test_a_sample_gives_an_estimate(job, tmp_path, bad, stops):
    sampled = job(with_cut_images(tmp_path, "a", 400, bad))
    assert json.loads(run_tool(sampled, "check", "--deep", "--json", "--sample", 40)[1])["training_would_stop"] == stops
