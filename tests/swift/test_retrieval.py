"""Embedding and reranker rows, each of which is several sequences with media of their own."""

import json
import math

import pytest

from tests.hosts.test_resume import SAVING, resuming
from tests.support.data import photo, write, write_parquet
from tests.support.jobs import IS_SWIFT_3, read_lines
from tests.support.warm import run_tool

pytestmark = pytest.mark.skipif(IS_SWIFT_3, reason="these tasks are run with ms-swift 4")

LOSSES = {"embedding": "infonce", "reranker": "pointwise_reranker"}
for_both = pytest.mark.parametrize("task", ["embedding", pytest.param("reranker", marks=pytest.mark.slow)])


def query(task, number, positive, negatives, images=()):
    def document(text, files):
        return [{"role": "user" if task == "embedding" else "assistant", "content": "<image>" * len(files) + text}]

    return {
        "messages": [{"role": "user", "content": "<image>" * len(images) + f"Find {number}."}],
        "images": list(images),
        "positive_messages": [document(f"Right {number}.", positive)],
        "positive_images": [positive],
        "negative_messages": [document(f"Wrong {place}.", files) for place, files in enumerate(negatives)],
        "negative_images": negatives,
    }


def settings_of(task, **more):
    return {"task_type": task, "loss_type": LOSSES[task], **more}


@for_both
def test_tensors_and_losses_are_stocks(train, tmp_path, task):
    a, b = photo(tmp_path / "a.jpg"), photo(tmp_path / "b.jpg", (140, 112))
    negatives = [[b], [a]] if task == "embedding" else [[b]]  # of several, the reranker draws at random
    data = write(tmp_path / "a.jsonl", [query(task, number, [a], negatives, [b] * (number % 2)) for number in range(4)])
    settings = settings_of(task, val_dataset=data, eval_strategy="epoch")
    shared = {"shuffle": False, "batch": 2, "step_seconds": None, "settings": settings, "options": {"balance": "none"}}
    ours, stock = train(data, **shared), train(data, plugin=False, **shared)
    assert len(ours.tensors()) == 2
    assert ours.tensors() == stock.tensors()
    assert ours.tensors("eval") == stock.tensors("eval")
    for figure in "loss", "eval_loss":
        assert ours.logged(figure) == pytest.approx(stock.logged(figure), rel=1e-6)


def test_documents_with_and_without_images_share_a_batch(train, tmp_path):
    """Stock fails on such a row. Its sequences are those that stock makes of two rows with one negative each."""
    a, b = photo(tmp_path / "a.jpg"), photo(tmp_path / "b.jpg", (140, 112))
    mixed = write(tmp_path / "a.jsonl", [query("embedding", 0, [a], [[], [b]])])
    apart = write(tmp_path / "b.jsonl", [query("embedding", 0, [a], [files]) for files in ([], [b])])
    shared = {"shuffle": False, "step_seconds": None, "settings": settings_of("embedding")}
    (ours,), (first, second) = train(mixed, **shared).batches(), train(apart, plugin=False, **shared).batches()
    assert ours["lengths"] == [*first["lengths"], second["lengths"][-1]]
    assert ours["tensors"]["pixel_values"] == second["tensors"]["pixel_values"]


@for_both
def test_each_sequence_is_fitted_and_judged_by_itself_and_a_resume_draws_the_same(train, tmp_path, task):
    small, large = photo(tmp_path / "a.jpg"), photo(tmp_path / "b.jpg", (900, 700))
    rows = [query(task, number, [small], [[], [small], []]) for number in range(8)]
    rows[1] = query(task, 1, [small], [[large], [small]])
    rows[2] = query(task, 2, [small], [[], ["gone.jpg"]])
    rows[3]["negative_messages"][2][0]["content"] = "Long. " * 300
    rows[4]["negative_images"] = [[small]]
    data = write(tmp_path / "a.jsonl", rows)
    shared = {"length": 200, "batch": 2, "options": {"max_bad_fraction": 1}}
    run = train(data, settings=settings_of(task, **SAVING), **shared)
    lines = {line["row"]: line for line in run.ledger()}
    assert {row: line["reason"] for row, line in lines.items()} == {
        1: "media shrunk",
        2: "missing media",
        3: "cannot be fitted",
        4: "malformed record",
    }
    assert len(lines[1]["sizes"]) == 1
    assert "negative_messages[1]" in lines[2]["detail"]
    assert "negative_messages[2]" in lines[3]["detail"]
    assert 150 < max(length for batch in run.batches() for length in batch["lengths"]) <= 200
    resumed = train(data, workers=1, settings=settings_of(task, **resuming(run, 2)), **shared)
    assert resumed.tensors() == run.tensors()[2:]


@pytest.mark.slow
@pytest.mark.parametrize("task", LOSSES)
def test_two_ranks_evaluate_rows_that_do_not_divide_evenly(train, tmp_path, task):
    picture = photo(tmp_path / "a.jpg")
    data = write(tmp_path / "a.jsonl", [query(task, number, [picture], [[]] * (1 + number % 2)) for number in range(5)])
    run = train(
        data, ranks=2, batch=2, step_seconds=None, settings=settings_of(task, val_dataset=data, eval_strategy="epoch")
    )
    assert set(run.logged("eval_rows")) == {5}
    assert run.logged("eval_loss")[0] > 0


@pytest.mark.slow
@pytest.mark.parametrize("task", LOSSES)
def test_the_commands_take_these_rows(job, tmp_path, task):
    picture = photo(tmp_path / "a.jpg")
    data = write(tmp_path / "a.jsonl", [query(task, number, [picture], [[picture]] * 3) for number in range(2)])
    made = job(data, settings=settings_of(task))
    assert run_tool(made, "check")[0] == 0
    assert "negative_messages[2]:" in run_tool(made, "preview")[1]
    assert "2 identical" in run_tool(made, "compare")[1]


def skipped_by(job, rows, folder, **settings):
    """The details of the rows that `check --deep` would skip, by their number."""
    made = job(write(folder / "a.jsonl", rows), settings=settings)
    report = json.loads(run_tool(made, "check", "--deep", "--json")[1])
    assert report["checked"] == len(rows)
    return {line["row"]: line["detail"] for line in report["first_skipped"]}


@pytest.mark.slow
def test_a_row_that_the_loss_would_misread_is_a_bad_row(job, tmp_path):
    pair, triplet = query("embedding", 0, [], []), query("embedding", 0, [], [[]])
    rows = [pair | {"label": 0}, pair | {"label": "n/a"}, pair, triplet | {"label": 1}, pair | {"label": "0.5"}]
    of_pairs = skipped_by(job, rows, tmp_path, task_type="embedding", loss_type="cosine_similarity")
    assert of_pairs.keys() == {1, 2, 3}
    assert ("'n/a'" in of_pairs[1], "no `label`" in of_pairs[2], "infonce" in of_pairs[3]) == (True, True, True)
    assert skipped_by(job, rows, tmp_path, **settings_of("embedding")).keys() == {0, 1}
    assert "--task_type embedding" in skipped_by(job, [pair], tmp_path)[0]


@pytest.mark.slow
def test_a_reranker_takes_a_lone_document_and_no_document_without_its_image(job, tmp_path):
    picture = photo(tmp_path / "a.jpg")
    rows = [query("reranker", number, [], [[]] * number, [picture]) for number in range(3)]
    rows[1]["negative_messages"][0][0]["content"] = "<image>A cat."
    rows[2]["positive_image"] = picture
    skipped = skipped_by(job, rows, tmp_path, **settings_of("reranker"))
    assert skipped.keys() == {1, 2}
    assert "negative_messages[0]" in skipped[1]
    assert '{"positive_image": "positive_images"}' in skipped[2]


@pytest.mark.slow
def test_a_filler_is_no_negative_in_evaluation(train, tmp_path):
    data = write(tmp_path / "a.jsonl", [query("embedding", number, [], [[]]) for number in range(5)])
    settings = settings_of("embedding", val_dataset=data, eval_strategy="epoch", learning_rate=0)
    one, two = (train(data, ranks=ranks, batch=4 // ranks, step_seconds=None, settings=settings) for ranks in (1, 2))
    assert two.logged("eval_loss") == pytest.approx(one.logged("eval_loss"), rel=1e-4)
    # The tiny model tells no documents apart. Four rows choose among 8 documents, and the last row among 2.
    assert one.logged("eval_loss")[0] == pytest.approx((4 * math.log(8) + math.log(2)) / 5, abs=0.02)


@pytest.mark.slow
def test_a_held_out_row_with_one_document_is_written_as_it_was_given(train, tmp_path):
    rows = [query("reranker", number, [], []) for number in range(4)]
    rows.append(query("reranker", 4, [], [], [photo(tmp_path / "a.jpg")]))
    data = write_parquet(tmp_path / "a.parquet", rows)
    run = train(data, validation=0.4, shuffle=False, settings=settings_of("reranker"))
    assert "leaves out 1 unusable row" in run.log  # whose image is embedded
    (held_out,) = read_lines(run.out / "val_dataset.jsonl")
    assert (held_out["messages"], held_out["positive_messages"]) == (rows[3]["messages"], rows[3]["positive_messages"])
