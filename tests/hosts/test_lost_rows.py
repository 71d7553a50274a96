"""A run that loses many rows stops, and no score stands for rows that were left out."""

import json
import re
from pathlib import Path

import pytest

from tests.hosts.test_resume import SAVING, resuming
from tests.support.data import chat, dialogue, photo, tags, texts, write
from tests.support.jobs import HOST, read_lines

pytestmark = pytest.mark.slow_in_swift

SWIFT = HOST == "swift"
GENERATING = {"predict_with_generate": True, "max_new_tokens": 2, "temperature": 1.0}


def test_a_mostly_skipped_dataset_stops_the_run_early_with_the_limit_that_keeps_it(attempt, tmp_path):
    small, large = photo(tmp_path / "small.jpg"), photo(tmp_path / "large.jpg", (756, 560))
    rows = [dialogue("<image>Where?", f"a-{i}: (100, 80)", images=[large if i % 20 else small]) for i in range(60)]
    data = write(tmp_path / "a.jsonl", rows)
    run = attempt(data, length=256)
    assert run.status
    assert run.summary()["train"]["rows"] <= 3
    limit = int(re.search(r"To keep the long rows whole, set (?:cutoff_len|--max_length) to (\d+)", run.log)[1])
    assert sorted(attempt(data, length=limit, batch=10).ok().tags()) == sorted(tags("a", 60))


def test_a_rare_dataset_stops_the_run_long_before_its_rows_come_up(attempt, tmp_path):
    lost = write(tmp_path / "b.jsonl", [dialogue("Long " * 300, tag) for tag in tags("b", 40)])
    run = attempt(texts(tmp_path, "a", 2000), lost, length=256, shuffle=False, step_seconds=0.05)
    assert run.status
    assert re.search(r"drawn from \S*b(\.jsonl)? \(100%\) were skipped for their length", run.log)
    assert run.summary()["train"]["rows"] < 500


def test_long_evaluation_rows_stop_the_run_long_before_it_evaluates(attempt, tmp_path):
    rows = [dialogue("Long " * (300 if i < 16 else 1), tag) for i, tag in enumerate(tags("b", 40))]
    training, held_out = texts(tmp_path, "a", 2000), write(tmp_path / "b.jsonl", rows)
    settings = {"eval_strategy": "epoch"} | (
        {"val_dataset": held_out} if SWIFT else {"dataset": "a", "eval_dataset": "b"}
    )
    run = attempt(training, *[held_out] * (not SWIFT), length=256, step_seconds=0.05, settings=settings)
    assert run.status
    assert "16 of the first 40 rows drawn from" in run.log
    assert run.summary()["train"]["rows"] < 500


def test_a_stop_for_long_rows_saves_first_and_resumes_with_the_limit_that_it_names(attempt, train, tmp_path):
    rows = [chat(tag) if i < 36 else dialogue("Long " * 300, f"{tag}: so") for i, tag in enumerate(tags("a", 72))]
    data, fields = write(tmp_path / "a.jsonl", rows), {"batch": 4, "shuffle": False}
    stopped = attempt(data, length=256, settings=SAVING | {"num_train_epochs": 1, "save_steps": 1000}, **fields)
    step = int(re.search(r"Its last finished step is saved in \S+checkpoint-(\d+)", stopped.log)[1])
    limit = int(re.search(r"set (?:cutoff_len|--max_length) to (\d+)", stopped.log)[1])
    resumed = train(data, length=limit, settings=resuming(stopped, step, num_train_epochs=1), **fields)
    assert resumed.tags() == tags("a", 72)[4 * step :]


@pytest.fixture
def damaged(tmp_path):
    """One row is sound, nine have a damaged image, and one is too long."""
    whole = photo(tmp_path / "whole.jpg", (200, 200))
    (tmp_path / "cut.jpg").write_bytes(Path(whole).read_bytes()[:2000])
    rows = [chat(tag, images=[str(tmp_path / "cut.jpg") if i else whole]) for i, tag in enumerate(tags("b", 10))]
    return write(tmp_path / "b.jsonl", [*rows, dialogue("Long " * 900, "b-10: a test", images=[])])


@pytest.mark.skipif(SWIFT, reason="`swift sft` always trains")
@pytest.mark.parametrize("mode", [{"do_eval": True}, {"do_predict": True, **GENERATING}], ids=["eval", "predict"])
def test_a_run_that_only_scores_fails_if_it_leaves_rows_out(attempt, damaged, mode):
    settings = {"do_train": False, "dataset": None, "eval_dataset": "b"} | mode
    fields = {"length": 512, "step_seconds": None, "settings": settings}
    run = attempt(damaged, **fields)
    assert run.status
    assert "10 of the 11 rows of b were left out" in run.log
    assert not list(run.out.glob("*_results.json"))

    allowed = float(re.search(r"set max_bad_fraction to ([\d.]+\d)", run.log)[1])
    results = attempt(damaged, options={"max_bad_fraction": allowed}, **fields).ok().out / "all_results.json"
    prefix = "eval" if "do_eval" in mode else "predict"
    assert [json.loads(results.read_text())[f"{prefix}_{name}"] for name in ("rows", "skipped", "fitted")] == [
        11,
        10,
        0,
    ]


def test_the_metrics_count_the_rows_and_a_skipped_prediction_keeps_its_reference(train, tmp_path, damaged):
    training = texts(tmp_path, "a", 2)
    settings = GENERATING | {"eval_strategy": "epoch"}
    settings |= {"val_dataset": damaged} if SWIFT else {"dataset": "a", "eval_dataset": "b", "do_predict": True}
    datasets = [training] if SWIFT else [training, damaged]
    run = train(*datasets, length=512, step_seconds=None, options={"max_bad_fraction": 1}, settings=settings)
    assert [run.logged(f"eval_{name}")[0] for name in ("rows", "skipped", "fitted")] == [11, 10, 0]
    lines = read_lines(run.out / ("predict.jsonl" if SWIFT else "generated_predictions.jsonl"))[:11]
    assert [line["labels" if SWIFT else "label"].strip() for line in lines] == [f"b-{i}: a test" for i in range(11)]
    assert [line.get("skipped") for line in lines] == [None, *["truncated media"] * 9, "cannot be fitted"]
