"""Each dataset of a mix can be watched and steered: its loss, its rows in each step, and its share."""

import json
import random
import re
from collections import Counter

import pytest
import torch

from tests.hosts.test_resume import SAVING, resuming
from tests.support.data import chat, dialogue, photo, tags, texts, write
from tests.support.jobs import HOST, PROBE, read_lines
from tests.support.warm import run_command, run_tool
from vlm_data_plugin.hosts.trainer.row_loss import RowLoss
from vlm_data_plugin.types import BatchRow

PACKING = {"packing": True} | ({"external_plugins": PROBE / "without_flash_attention.py"} if HOST == "swift" else {})
FUNCTIONS = """
def convert(record):
    turns = [{"role": "user", "content": "<image>" + record["q"]}, {"role": "assistant", "content": record["a"]}]
    return {"messages": turns, "images": [record["picture"] + ".jpg"]}

def keep(record):
    return record["score"] > 0
"""


def varied(folder, name, count):
    """Some rows have the same length, whose order in a pack the host decides."""
    chance, picture = random.Random(name), photo(folder / "small.jpg", (56, 56))
    rows = [
        dialogue(
            "<image>" * (tag[-1] == "3") + "why " * chance.choice([1, 9]), f"{tag}: " + name * chance.choice([1, 12])
        )
        | {"images": [picture] * (tag[-1] == "3")}
        for tag in tags(name, count)
    ]
    return write(folder / f"{name}.jsonl", rows)


def mean_of(lines):
    lines = list(lines)
    return sum(line["sum"] for line in lines) / sum(line["labels"] for line in lines)


@pytest.mark.parametrize("packing", [{}, PACKING], ids=["unpacked", "packed"])
def test_the_loss_of_each_dataset_and_row_is_that_of_the_logits(job, train, tmp_path, packing):
    data = varied(tmp_path, "a", 30), varied(tmp_path, "b", 20)
    fields = {"ranks": 2, "batch": 1 if packing else 2, "accumulation": 2, "validation": 0.2, "length": 200}
    fields |= {"settings": {"logging_steps": 2, "logging_first_step": False} | packing}
    run = train(*data, step_seconds=None, env={"PROBE_LOSSES": "1"}, **fields)
    lines = [line for rank in range(2) for line in read_lines(run.out / f"losses{rank}.jsonl")]
    trained = [line for line in lines if line["split"] == "train"]
    for name in "ab":
        own = [line for line in trained if line["tag"][0] == name]
        entries = sorted({(line["step"] + 1) // 2 for line in own} & set(range(len(run.logged("loss")) + 1)))
        expected = [mean_of(line for line in own if (line["step"] + 1) // 2 == entry) for entry in entries]
        assert expected
        assert run.logged(f"loss_{name}") == pytest.approx(expected, abs=1e-5)
        evaluated = {line["tag"]: line for line in lines if line["split"] == "eval" and line["tag"][0] == name}
        assert run.logged(f"eval_{name}_loss")[0] == pytest.approx(mean_of(evaluated.values()), abs=1e-5)
        counts = next(
            each for key, each in run.summary()["train"]["datasets"].items() if key.removesuffix(".jsonl")[-1] == name
        )
        assert (counts["tokens_in_loss"], counts["passes"]) == (sum(line["labels"] for line in own), 1)
    assert not re.search(r"^.*'loss':.*'loss_a'", run.log.split("Summary.")[0], re.MULTILINE)

    listing = json.loads(run_tool(job(*data, out=run.out, **fields), "preview", "--step", "1-50", "--json")[1])
    recorded = {row["answer"].partition(":")[0]: row["loss"] for step in listing["steps"] for row in step["rows"]}
    assert recorded == pytest.approx({line["tag"]: mean_of([line]) for line in trained}, rel=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_noting_the_losses_changes_no_gradient_and_reads_nothing_from_the_device(reduction, dtype):
    rows, labels = (
        [BatchRow(0, 0, 4, 0, labels=2), BatchRow(0, 1, 4, 0, labels=3)],
        torch.tensor([-100, 1, 2, -100, 0, 3, 3]),
    )
    logits = torch.randn(7, 5, dtype=dtype, requires_grad=True)

    def loss_and_gradient(logits, labels):
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction=reduction).sum()
        return loss, *torch.autograd.grad(loss, logits)

    with (noted := RowLoss(rows)).watching():
        results = loss_and_gradient(logits, labels)
    assert all(map(torch.equal, results, loss_and_gradient(logits, labels)))
    each = torch.nn.functional.cross_entropy(logits, labels, reduction="none").float()
    assert noted.sums() == pytest.approx([each[:3].sum().item(), each[3:].sum().item()])
    for weight in None, 0.2:  # a tensor on the meta device has no values, so any wait for a value would raise
        with RowLoss([row._replace(weight=weight) for row in rows]).watching():
            assert loss_and_gradient(logits.to("meta"), labels.to("meta"))[0].is_meta


@pytest.mark.slow_in_swift
def test_a_run_without_a_loss_for_each_row_says_so_once_and_still_has_a_report(job, train, tmp_path):
    pair = {"chosen": {"role": "assistant", "content": "Yes"}, "rejected": {"role": "assistant", "content": "No"}}
    rows = [dialogue(f"{tag}?") | pair for tag in tags("a", 3)]
    if HOST == "swift":
        rows = [dialogue(f"{tag}?", "Yes", rejected_response="No") for tag in tags("a", 3)]
    data = write(tmp_path / "a.jsonl", rows)
    run = train(data, stage="simpo", step_seconds=None)
    assert run.log.count("No loss is logged for single datasets") == 1
    assert run_command(["report", str(run.out)], job(data, out=run.out))[0] == 0
    assert "The loss of single rows is not known" in (run.out / "vlm_stream" / "report.html").read_text()


@pytest.mark.parametrize("packing", [{}, pytest.param(PACKING, marks=pytest.mark.slow)], ids=["unpacked", "packed"])
def test_a_mix_changes_at_a_checkpoint_through_the_real_command_line(job, train, tmp_path, packing):
    a, b, c = (texts(tmp_path, name, 60) for name in "abc")
    once = {"num_train_epochs": 1, "lr_scheduler_type": "linear", **packing}
    fields = {"batch": 2, "accumulation": 2, "validation": 0.1, "length": 128}
    first = train(a, b, settings=SAVING | once, **fields)
    before, held_out = (
        [tag for batch in first.batches() if batch["step"] <= 3 for tag in batch["tags"]],
        set(first.tags("eval")),
    )
    texts(tmp_path, "a", 75)
    second = train(c, a, settings=resuming(first, 3, **once), command_line=True, **fields)

    now_held_out = set(second.tags("eval"))
    assert {tag for tag in now_held_out if tag[0] != "c"} == {tag for tag in held_out if tag[0] == "a"}
    expected = {*tags("a", 75), *tags("c", 60)} - now_held_out
    assert sorted(tag for tag in before + second.tags() if tag[0] != "b") == sorted(expected)
    assert not [tag for tag in second.tags() if tag[0] == "b"]
    (line,) = {line for line in second.log.splitlines() if "The mix changes after step 3" in line}
    steps = second.batches()[-1]["step"]
    assert re.search(
        rf"c\S* is added, with \d+ rows; \S*a\S* has gained 15 rows; \S+ is removed.* has {steps} steps", line
    )
    for batch in second.batches():
        assert batch["rate"] == pytest.approx(1e-3 * (steps - batch["step"] + 1) / steps)

    listing = json.loads(run_tool(job(c, a, out=second.out, **fields), "preview", "--step", "3-5", "--json")[1])
    for step in listing["steps"]:
        batches = [
            batch for batch in (first if step["step"] == 3 else second).batches() if batch["step"] == step["step"]
        ]
        listed = [f"{row['source'][-7]}-{row['row']}" for row in step["rows"]]
        assert listed == [tag for batch in batches for tag in batch["tags"]]
    assert len(listing["steps"]) == 3


@pytest.mark.slow_in_swift
def test_a_grouped_run_of_several_epochs_takes_a_new_dataset(train, tmp_path):
    a, b = varied(tmp_path, "a", 40), varied(tmp_path, "b", 24)
    fields, grouped = {"batch": 2}, {"group_by_length": True}
    first = train(a, settings=SAVING | grouped | {"save_steps": 7}, **fields)
    second = train(a, b, settings=resuming(first, 7, **grouped), **fields)
    assert Counter(first.tags()[:14] + second.tags()) == Counter(2 * [*tags("a", 40), *tags("b", 24)])


def test_a_schedule_sets_the_shares_and_the_start_up_lines_say_what_is_left_out(train, tmp_path):
    data = texts(tmp_path, "a", 10), texts(tmp_path, "b", 90)
    run = train(*data, batch=4, shares=[0.5, 0.5], options={"mix_schedule": {3: [0, 1]}}, settings={"max_steps": 6})
    assert Counter(tag[0] for tag in run.tags()[:12]) == {"a": 6, "b": 6}
    assert {tag[0] for tag in run.tags()[12:]} == {"b"}
    assert ": 90 rows, 75.0% of the mix, 0.20 passes in the run, which leaves out 72 rows" in run.log
    assert re.search(
        r": 18 rows, 75.0% of the mix, 0.20 passes, [\d,]+ tokens, \d+ in the loss, 0 fitted, 0 skipped", run.log
    )


def test_convert_and_filter_give_the_tensors_of_a_converted_file(job, train, tmp_path):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    picture = photo(tmp_path / "p.jpg")
    records = [{"q": "What is this?", "a": f"{tag}: a test", "picture": "p", "score": 1} for tag in tags("a", 6)]
    own = write(tmp_path / "own.jsonl", [{"score": 0}, *records[:3], {"score": -1, "picture": "gone"}, *records[3:]])
    plain = write(tmp_path / "plain.jsonl", [chat(tag, images=[picture]) for tag in tags("a", 6)])
    functions = {"convert": f"{tmp_path}/functions.py:convert", "filter": f"{tmp_path}/functions.py:keep"}
    options = {"per_dataset": {str(own) if HOST == "swift" else "own": functions}}
    entries = {"columns": {"messages": "messages", "images": "images"}}
    run = train(own, shuffle=False, options=options, entries=entries)
    assert run.tensors() == train(plain, shuffle=False).tensors()
    assert not run.ledger()
    compared = json.loads(run_tool(job(own, plain, options=options, entries=entries), "compare", "--json")[1])["rows"]
    assert (compared["not_compared"], compared["identical"]) == (8, 6)


def test_check_reports_loss_shares_host_limits_duplicates_and_shared_media(job, tmp_path):
    large = photo(tmp_path / "large.jpg", (1120, 1120))
    pictures = [chat(tag, images=[photo(tmp_path / f"{tag}.jpg", (1120, 1120))]) for tag in tags("a", 5)]
    pictures += [pictures[0], chat("a-6", images=[large]), pictures[0], chat("a-8", images=[large])]
    pictures.append(chat("a-9", images=[photo(tmp_path / "other.jpg", (280, 280))]))
    essays = [dialogue("Why?", f"{tag}: " + "so " * 200) for tag in tags("b", 10)]
    data = write(tmp_path / "a.jsonl", pictures), write(tmp_path / "b.jsonl", essays)
    limit = {"max_pixels" if HOST == "swift" else "image_max_pixels": 280 * 280}
    checked = job(*data, validation=0.2, shuffle=False, settings=limit)
    a, b, held_out, _ = json.loads(run_tool(checked, "check", "--json")[1])["sources"]
    assert (a["duplicates"], b["duplicates"], held_out["rows_sharing_media_with_training"]) == (2, 0, 1)
    assert a["share_of_tokens"] > 0.25 > 0.08 > a["share_of_tokens_in_loss"] > 0
    assert (a["host_image_scale"], b["host_image_scale"]) == ({"median": 0.25, "smallest": 0.25}, None)
    printed = run_tool(checked, "check")[1]
    for phrase in "2 exact duplicates", "1 row with media that also trains", "leaves 25% of each side":
        assert phrase in printed
