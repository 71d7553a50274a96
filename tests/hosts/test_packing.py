"""Packs are planned as the run goes, and assembled by the host."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, TrainingArguments

from tests.hosts.test_resume import SAVING, resuming
from tests.support.data import chat, dialogue, photo, tags, texts, write
from tests.support.encoders import load, parts
from tests.support.jobs import HOST, IS_LLAMAFACTORY_094, IS_SWIFT_3, PROBE
from tests.support.warm import run_tool
from vlm_data_plugin.loader.step_record import read_record
from vlm_data_plugin.rows.row_loader import LoadOptions

TRANSFORMS = PROBE.parent / "transforms.py"
SWIFT = HOST == "swift"
IS_NEAT = not SWIFT and not IS_LLAMAFACTORY_094  # which refuses neat packing on transformers 4.57
PACKING = {"neat_packing": True} if IS_NEAT else {"packing": True}
PACKING |= {"external_plugins": PROBE / "without_flash_attention.py"} if SWIFT else {}


def varied(folder, count):
    draw, pictures = random.Random(0), [photo(folder / f"{n}.jpg", (56 * n, 84)) for n in (1, 2, 5)]
    rows = []
    for tag in tags("a", count):
        images = draw.sample(pictures, draw.randrange(3))
        rows.append(dialogue("<image>" * len(images) + "why " * draw.randrange(40), f"{tag}: so", images=images))
    return rows


def packs(run, after=0):
    return [(batch["tags"], batch["tensors"]) for batch in run.batches() if batch["step"] > after]


def test_every_row_once_in_full_packs_with_long_and_bad_rows_accounted_for(train, tmp_path):
    rows, whole = varied(tmp_path, 150), Path(photo(tmp_path / "long.jpg", (760, 760)))
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:3000])
    for number, name in (20, "long"), (70, "gone"), (120, "cut"):
        rows[number] = chat(f"a-{number}", images=[str(tmp_path / f"{name}.jpg")])
    run = train(write(tmp_path / "a.jsonl", rows), length=512, batch=2, settings=PACKING | {"num_train_epochs": 1})
    assert sorted(run.tags()) == sorted(set(tags("a", 150)) - {"a-70", "a-120"})
    reasons = {line["row"]: line["reason"] for line in run.ledger()}
    assert reasons == {20: "media shrunk", 70: "missing media", 120: "truncated media"}
    summary = run.summary()["train"]
    assert summary["rows"] == 150
    assert summary["tokens"] > (2 * len(run.batches()) - 3) * 512 * 0.97


@pytest.mark.skipif(not SWIFT, reason="LLaMA-Factory packs only in SFT")
@pytest.mark.parametrize("task", ["dpo", pytest.param("classes", marks=pytest.mark.slow)])
def test_packs_of_pairs_and_classes_are_what_the_host_collates(job, train, tmp_path, task):
    rows = varied(tmp_path, 40)
    rows[7] = dialogue("why " * 60, "a-7: so")  # each side of this pair fits a pack, but both together do not
    rows = [row | {"rejected_response": "no " * (n % 9 + 1), "label": n % 3} for n, row in enumerate(rows)]
    settings = PACKING | ({} if task == "dpo" else {"task_type": "seq_cls", "num_labels": 3})
    data, fields = write(tmp_path / "a.jsonl", rows), {"length": 400, "stage": "dpo" if task == "dpo" else "sft"}
    run = train(data, **fields, settings=settings, step_seconds=0 if IS_SWIFT_3 else None)
    assert sorted(run.tags()) == sorted(tags("a", 40))
    assert run.ledger() == []
    overfull = [batch["tags"] for batch in run.batches() if batch["padded"] > 400]
    assert overfull == [["a-7"]] * (task == "dpo")
    report = json.loads(run_tool(job(data, **fields, settings=settings), "check", "--json")[1])
    assert report["steps_per_epoch"] == len(run.batches())

    fullest = max(run.batches(), key=lambda batch: len(batch["tags"]))
    alone = write(tmp_path / "b.jsonl", [rows[int(tag[2:])] for tag in fullest["tags"]])
    settings |= {"packing": None, "padding_free": True}
    stock = train(alone, **fields, settings=settings, plugin=False, shuffle=False, batch=len(fullest["tags"]))
    assert len(fullest["tags"]) > 1
    assert stock.tensors() == [fullest["tensors"]]


@pytest.mark.slow
@pytest.mark.skipif(not SWIFT or IS_SWIFT_3, reason="only ms-swift 4 runs a pack of classes on a CPU")
def test_every_packed_class_has_the_same_weight(train, tmp_path):
    rows = [dialogue("why " * (3 + n % 4 * n), f"a-{n}: so") | {"label": n % 3} for n in range(20)]
    data, settings = write(tmp_path / "a.jsonl", rows), {"task_type": "seq_cls", "num_labels": 3}
    run = train(data, length=400, step_seconds=None, accumulation=20, settings=settings | PACKING)
    losses = [row.loss for line in read_record(run.out / "vlm_stream") for row in line.rows]
    assert len({len(batch["tags"]) for batch in run.batches()}) > 1
    assert run.logged("loss") == [pytest.approx(sum(losses) / 20, rel=1e-5)]


@pytest.mark.slow
def test_epochs_longer_than_the_sample_have_each_row_once_and_resume(job, train, tmp_path):
    data, shared = write(tmp_path / "a.jsonl", varied(tmp_path, 2200)), {"length": 2048, "ranks": 2, "accumulation": 8}
    settings = PACKING | {"num_train_epochs": 2}
    whole = train(data, **shared, settings=settings | SAVING)
    report = json.loads(run_tool(job(data, **shared, settings=settings), "check", "--json", "--ranks", 2)[1])
    steps = report["steps_per_epoch"]
    assert whole.batches()[-1]["step"] == 2 * steps
    for epoch in range(2):
        seen = [tag for batch in whole.batches() if (batch["step"] - 1) // steps == epoch for tag in batch["tags"]]
        assert sorted(seen) == sorted(tags("a", 2200))
    assert "not reached" not in whole.log
    resumed = train(data, **shared, workers=1, settings=settings | resuming(whole, steps - 1))
    assert packs(resumed) == packs(whole, after=steps - 1)


@pytest.mark.parametrize(
    "fields",
    [{}, pytest.param({"ranks": 2, "accumulation": 2, "zero": 2}, marks=pytest.mark.slow)],
    ids=["alone", "zero"],
)
def test_rows_that_the_last_epoch_leaves_train_in_extra_steps_and_those_resume(train, tmp_path, fields):
    """The epoch is estimated for short rows. From step 2 on, a transform makes them longer."""
    data, fields = texts(tmp_path, "a", 60), fields | {"length": 256, "step_seconds": None}
    settings = PACKING | SAVING | {"num_train_epochs": 1, "lr_scheduler_type": "linear"}
    short = train(data, settings=settings, **fields)
    fields["options"] = {"transform": f"{TRANSFORMS}:lengthen"}
    whole = train(data, settings=settings | resuming(short, 1, num_train_epochs=1), **fields)
    scheduled, steps = short.batches()[-1]["step"], whole.batches()[-1]["step"]
    assert steps > scheduled + 1
    seen = [tag for batch in short.batches() if batch["step"] == 1 for tag in batch["tags"]] + whole.tags()
    assert set(seen) == set(tags("a", 60))
    assert len(seen) - 60 <= (4 if "ranks" in fields else 0)  # a rank that has finished repeats single rows
    weights = [load_file(whole.out / f"checkpoint-{step}" / "adapter_model.safetensors") for step in (steps - 1, steps)]
    assert any((weights[0][name] != weights[1][name]).any() for name in weights[0])
    resumed = train(data, settings=settings | resuming(whole, scheduled + 1, num_train_epochs=1), **fields)
    assert packs(resumed) == packs(whole, after=scheduled + 1)
    assert resumed.logged("learning_rate")[-1] == whole.logged("learning_rate")[-1] > 0


@pytest.mark.slow
def test_no_extra_steps_follow_max_steps_an_ignored_order_or_a_finished_run(train, tmp_path):
    data, options = texts(tmp_path, "a", 60), {"transform": f"{TRANSFORMS}:lengthen"}
    short = train(data, length=256, settings=PACKING | SAVING | {"num_train_epochs": 1})
    steps = short.batches()[-1]["step"]
    run = train(data, length=256, options=options, settings=PACKING | resuming(short, 1, max_steps=steps))
    assert run.batches()[-1]["step"] == steps
    restarted = train(
        data, length=256, settings=PACKING | SAVING | resuming(short, 8, num_train_epochs=1, ignore_data_skip=True)
    )
    again = train(data, length=256, settings=PACKING | resuming(restarted, 9, num_train_epochs=1))
    assert restarted.batches()[-1]["step"] == again.batches()[-1]["step"] == steps
    assert train(data, length=256, settings=PACKING | resuming(short, steps, num_train_epochs=1)).batches() == []


@pytest.mark.skipif(
    not hasattr(TrainingArguments, "enable_jit_checkpoint"), reason="transformers 4 has no such setting"
)
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_in_the_middle_of_a_step_loses_no_row(train, tmp_path, ranks):
    """With two ranks, only the first gets the signal."""
    data, fields = texts(tmp_path, "a", 100), {"length": 256, "accumulation": 2, "ranks": ranks}
    settings = PACKING | {"enable_jit_checkpoint": True, "save_only_model": False}
    stopped = train(data, settings=settings, env={"PROBE_SIGNAL": "TERM 2"}, **fields)
    (checkpoint,) = stopped.out.glob("checkpoint-*")
    step = int(checkpoint.name.removeprefix("checkpoint-"))
    resumed = train(data, settings=settings | {"resume_from_checkpoint": checkpoint}, **fields)
    saved = [tag for batch in stopped.batches() if batch["step"] <= step for tag in batch["tags"]]
    assert sorted(saved + resumed.tags()) == sorted(tags("a", 100))
    assert stopped.summary()["train"]["rows"] == len(saved)
    assert "Starting another" not in stopped.log


def test_a_cut_answer_is_packed_with_nothing_added(train, tmp_path):
    rows, answer = varied(tmp_path, 6), "a-2: " + "and so on " * 300
    rows[2] = dialogue("<image>Why?", answer, images=[photo(tmp_path / "long.jpg", (760, 760))])
    run = train(write(tmp_path / "a.jsonl", rows), length=512, settings=PACKING, step_seconds=0 if SWIFT else None)
    assert sorted(run.tags()) == tags("a", 6)
    (learnt,) = (batch["answers"][0] for batch in run.batches() if "a-2" in batch["tags"])
    assert answer.startswith(learnt)


@pytest.mark.slow_in_swift
@pytest.mark.parametrize("steps", [[2], pytest.param([1, 3, 4, 5], marks=pytest.mark.slow)])
def test_two_ranks_resume_to_the_same_packs(train, attempt, tmp_path, steps):
    data, shared = write(tmp_path / "a.jsonl", varied(tmp_path, 30)), {"length": 512, "ranks": 2}
    whole = train(data, **shared, settings=PACKING | SAVING | {"max_steps": 6})
    assert set(whole.tags()) == set(tags("a", 30))
    for step in steps:
        resumed = train(data, **shared, workers=1, settings=PACKING | resuming(whole, step, max_steps=6))
        assert packs(resumed) == packs(whole, after=step)
    alone = attempt(data, length=512, accumulation=2, settings=PACKING | resuming(whole, 2))
    assert "needs the same number of data-parallel ranks, which was 2 and is now 1" in alone.log


def test_a_pack_equals_stocks(train, models, tmp_path):
    rows = varied(tmp_path, 5)
    rows.sort(key=lambda row: -load(parts(models, "qwen2_5_vl"), row, 10**6)[0].tokens)  # as both hosts order a pack
    data, shared = write(tmp_path / "a.jsonl", rows), {"shuffle": False, "length": 1024, "settings": PACKING}
    ours, stock = train(data, **shared), train(data, plugin=False, **shared)
    assert len(ours.batches()) == 1
    assert packs(ours) == packs(stock)


@pytest.mark.slow
@pytest.mark.skipif(not SWIFT, reason="only ms-swift has this switch")
def test_padding_free_equals_stock(train, tmp_path):
    settings = PACKING | {"packing": False, "padding_free": True}
    data, shared = (
        write(tmp_path / "a.jsonl", varied(tmp_path, 6)),
        {"shuffle": False, "batch": 3, "settings": settings},
    )
    ours, stock = train(data, **shared), train(data, plugin=False, **shared)
    assert [len(batch["lengths"]) for batch in ours.batches()] == [1, 1]
    assert packs(ours) == packs(stock)


def test_packs_of_text_alone_train_and_evaluation_is_by_rows(train, tmp_path):
    data = write(tmp_path / "a.jsonl", [chat(tag) for tag in tags("a", 20)])
    run = train(data, length=256, validation=0.1, step_seconds=None, settings=PACKING)
    assert sorted(run.tags() + run.tags("eval")[:2]) == sorted(tags("a", 20))
    assert len(run.batches()) < 9


@pytest.mark.skipif(not IS_NEAT, reason="this host cannot keep packed rows apart on a CPU")
def test_each_rows_loss_in_a_neat_pack_is_its_loss_alone(train, models, tmp_path):
    data, model = write(tmp_path / "a.jsonl", varied(tmp_path, 6)), models / "qwen2_5_vl"
    model = AutoModelForImageTextToText.from_pretrained(model)

    def losses(**settings):
        run, found = train(data, length=1024, settings=settings, env={"PROBE_KEEP": "1"}), {}
        for number, seen in enumerate(run.batches()):
            batch = torch.load(run.out / f"batch{number}.pt")
            labels = batch.pop("labels")[0, 1:]
            with torch.no_grad():
                each = torch.nn.functional.cross_entropy(model(**batch).logits[0, :-1], labels, reduction="none")
            answer = torch.diff((labels >= 0).int(), prepend=torch.zeros(1)).eq(1).cumsum(0)
            found |= {tag: float(each[answer == i + 1].sum()) for i, tag in enumerate(seen["tags"])}
        return found, len(run.batches())

    (packed, batches), (alone, _) = losses(**PACKING), losses()
    assert (batches, len(packed)) == (1, 6)
    assert packed == pytest.approx(alone, rel=1e-6)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl", "pixtral", "llava"])
def test_a_row_is_measured_without_its_pixels(models, tmp_path, family):
    host, pictures = parts(models, family), [photo(tmp_path / f"{n}.jpg", (n, 300)) for n in (40, 500)]
    record = chat("a-0", images=pictures[: 1 if SWIFT and family == "pixtral" else 2])
    sample, text = load(host, record, 10**6)[0], load(host, chat("a-0"), 10**6)[0]
    for path in map(Path, pictures):
        path.write_bytes(path.read_bytes()[:700])
    measured = host.loaders[False,].load(lambda: host.read(record, ""), 0, LoadOptions(decode=False, count_text=True))
    assert measured.tokens == sample.tokens
    assert measured.text_tokens == pytest.approx(text.tokens, abs=2)
