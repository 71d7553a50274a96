"""Preference pairs: one prompt and one set of media, with two answers."""

import math

import pytest

from tests.support.data import chat, dialogue, photo, tags, write
from tests.support.jobs import HOST, read_lines

SWIFT = HOST == "swift"


def pair(row, rejected):
    if SWIFT:
        return row | {"rejected_response": rejected}
    *prompt, chosen = row["messages"]
    return row | {"messages": prompt, "chosen": chosen, "rejected": chosen | {"content": rejected}}


@pytest.fixture
def rows(tmp_path):
    images = [photo(tmp_path / "a.jpg"), photo(tmp_path / "b.png", (70, 130))]
    rows = [chat(tag, images=images[: (i + 1) % 3]) for i, tag in enumerate(tags("a", 4))]
    return [pair(row, f"b-{i}: " + "worse " * 5 * i) for i, row in enumerate(rows)]


@pytest.mark.parametrize("stage", ["dpo", "rm", *(pytest.param(s, marks=pytest.mark.slow) for s in ("orpo", "simpo"))])
def test_batches_and_losses_equal_stock(train, tmp_path, rows, stage):
    data = write(tmp_path / "a.jsonl", rows)
    shared = {"stage": stage, "shuffle": False, "step_seconds": None, "family": "internvl", "length": 4096}
    # Stock's other trainers shuffle regardless in ms-swift, and its reward head has dropout in LLaMA-Factory.
    is_repeatable = stage == "dpo" or not (SWIFT or stage == "rm")
    shared["batch"] = 2 if is_repeatable else 1
    ours, stock = train(data, **shared), train(data, plugin=False, **shared)
    assert sorted(ours.tags()) == tags("a", 4) + tags("b", 4)
    assert ours.tensors() == [batch["tensors"] for batch in sorted(stock.batches(), key=lambda batch: batch["tags"])]
    assert ours.logged("loss") == stock.logged("loss") or not is_repeatable


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["dpo", "rm"])
def test_pages_are_fitted_for_both_answers_on_two_ranks(train, tmp_path, stage):
    page, text = photo(tmp_path / "page.jpg", (2480, 3508)), "word " * 200
    rows = [
        pair(dialogue("<image>Read.", f"a-{i}: {text[: 500 * i]}.", images=[page]), f"b-{i}: {text}.") for i in range(3)
    ]
    settings = {} if SWIFT else {"image_max_pixels": 16777216}
    shared = {"ranks": 2, "validation": 0.3, "step_seconds": None, "family": "internvl" if SWIFT else "qwen2_5_vl"}
    run = train(write(tmp_path / "a.jsonl", rows), stage=stage, settings=settings, **shared)
    assert {line["reason"] for line in run.ledger()} == {"media shrunk"}
    assert sorted(line["split"] for line in run.ledger()) == ["eval", "train", "train"]
    for batch in run.batches():
        assert 1400 < max(batch["lengths"]) <= 2048
        assert all(" ." in answer for answer in batch["answers"])


def test_left_truncation_keeps_the_last_question_and_a_row_that_is_no_pair_is_ledgered(train, tmp_path, rows):
    long = pair(dialogue("First " * 400, "One.", "Second?", "a-4: two"), "b-4: <image>")
    same = pair(dialogue("Go on.", "same " * 400 + "yes"), "same " * 400 + "no")
    data = write(tmp_path / "a.jsonl", [*rows, long, same, chat("a-6")])
    run = train(data, stage="dpo", shuffle=False, length=300, options={"overflow": "left"})
    assert run.batches()[4]["tags"] == ["a-4", "b-4"]
    assert "b-4: <image>" in run.batches()[4]["answers"][1]
    reasons = [line["reason"] for line in run.ledger() if "substitute_for" not in line]
    assert reasons == ["turns dropped", "cannot be fitted", "malformed record"]


@pytest.mark.skipif(SWIFT, reason="only LLaMA-Factory writes the scores")
def test_a_file_of_rewards_keeps_a_line_for_an_unusable_pair(train, tmp_path, rows):
    rows[1]["images"][0] += ".gone"
    settings = {"do_train": False, "do_predict": True, "dataset": None, "eval_dataset": "a"}
    run = train(
        write(tmp_path / "a.jsonl", rows),
        stage="rm",
        batch=3,
        step_seconds=None,
        settings=settings,
        options={"max_bad_fraction": 0.25},
    )
    scores = [line["chosen"] for line in read_lines(run.out / "generated_predictions.jsonl")]
    assert list(map(math.isnan, scores)) == [False, True, False, False]


@pytest.mark.skipif(not SWIFT, reason="only ms-swift has this form")
def test_a_rejected_side_written_in_full_equals_stock(train, tmp_path):
    one, other = photo(tmp_path / "a.jpg"), photo(tmp_path / "b.jpg", (200, 100))
    rows = [chat(f"a-{i}", images=[one]) for i in range(2)]
    for row, image in zip(rows, (one, other), strict=True):
        row |= {f"rejected_{name}": value for name, value in chat("b-0", images=[image]).items()}
    data, shared = write(tmp_path / "a.jsonl", rows), {"stage": "dpo", "shuffle": False}
    assert train(data, **shared).tensors() == train(data, plugin=False, **shared).tensors()
