"""KTO: each row has one labelled answer, and borrows the answer of the position before it."""

import json

import pytest

from tests.hosts.test_resume import SAVING, resuming
from tests.support.data import chat, clip, photo, tags, write
from tests.support.jobs import HOST
from tests.support.warm import run_tool

SWIFT = HOST == "swift"


def labelled(folder, count):
    return [
        chat(tag, images=[photo(folder / f"{tag}.jpg")] * (number % 3)) | {"label": number % 2 == 0}
        for number, tag in enumerate(tags("a", count))
    ]


def partners(run, split="train"):
    return [pair for batch in run.batches(split) for pair in zip(batch["tags"], batch["borrowed"], strict=True)]


def test_the_tensors_and_losses_are_stocks_for_the_same_partner(train, tmp_path):
    rows, fields = labelled(tmp_path, 6), {"stage": "kto", "batch": 6, "shuffle": False, "step_seconds": None}
    stock = train(write(tmp_path / "a.jsonl", rows), **fields, plugin=False)
    # ms-swift always shuffles before it borrows, so the plugin gets the rows in the order that stock had.
    ours = train(write(tmp_path / "b.jsonl", [rows[int(tag[2:])] for tag in stock.tags()]), **fields)
    assert partners(ours) == partners(stock)
    assert all(own != borrowed for own, borrowed in partners(ours))
    assert ours.tensors() == stock.tensors()
    assert ours.logged("loss") == stock.logged("loss")


def test_both_sides_share_one_fitted_prompt_and_no_partner_costs_a_row(train, tmp_path):
    rows = labelled(tmp_path, 40)
    rows[1] = chat("a-1", images=[photo(tmp_path / "long.jpg", (760, 760))]) | {"label": "False"}
    rows[2]["messages"][-1]["content"] = "a-2: " + "so " * 300
    rows[4]["label"], rows[5]["label"], rows[6]["label"] = "maybe", 1, "true"
    fields = {"stage": "kto", "length": 128, "shuffle": False, "options": {"max_bad_fraction": 0.5}}
    run = train(write(tmp_path / "a.jsonl", rows), **fields, settings={"max_steps": 7}, step_seconds=None)
    batches = run.batches()
    ledger = [(line["row"], line["reason"]) for line in run.ledger()]
    assert ledger == [(1, "media shrunk"), (2, "cannot be fitted"), (4, "malformed record")]
    assert [partners(run)[step] for step in (0, 1, 3, 5)] == [
        ("a-0", "a-39"),
        ("a-1", "a-0"),
        ("a-3", "a-2"),
        ("a-5", "a-3"),
    ]
    assert [batches[step]["desirable"] for step in (0, 1, 5, 6)] == [[True], [False], [True], [True]]
    assert batches[1]["prompts"][0] == batches[1]["prompts"][1]
    assert batches[3]["lengths"] == [batches[3]["lengths"][0], 128]
    assert max(length for batch in batches for length in batch["lengths"]) == 128


@pytest.mark.slow
def test_partners_are_the_same_on_any_ranks_and_after_a_resume(train, tmp_path):
    data, fields = write(tmp_path / "a.jsonl", labelled(tmp_path, 21)), {"stage": "kto", "validation": 0.25}
    whole = train(data, **fields, ranks=2, batch=2, step_seconds=None, settings=SAVING)
    alone = train(data, **fields, batch=4, workers=1, settings=SAVING | resuming(whole, 1))
    assert partners(alone)[:8] == partners(whole)[4:12]
    assert whole.logged("eval_rows")[0] == 21 - len(set(whole.tags()))
    assert {borrowed for _, borrowed in partners(whole)} == set(whole.tags())  # no held-out answer is borrowed


def test_check_and_preview_take_kto(job, tmp_path):
    rows = labelled(tmp_path, 6)
    rows[3] = chat("a-3", videos=[clip(tmp_path / "a.mp4")]) | {"label": True}
    made = job(write(tmp_path / "a.jsonl", rows), stage="kto", batch=2)
    report = json.loads(run_tool(made, "check", "--json", "--deep")[1])
    assert report["skipped"] == (0 if SWIFT else 1)  # LLaMA-Factory's trainer would not pass the video to the model
    status, printed = run_tool(made, "preview", "--row", 1)
    assert status == 0
    assert "undesirable:" in printed
    assert "⟦a-1:" in printed
