"""The option `transform`, on the batches that reach the model."""

import json
import re

import pytest
from PIL import Image

from tests.hosts.test_balancing import by_step, padded, varied
from tests.hosts.test_packing import PACKING
from tests.support.data import chat, clip, dialogue, photo, tags, write
from tests.support.installs import ROOT
from tests.support.jobs import HOST
from tests.support.warm import run_tool

SWIFT = HOST == "swift"


def using(name, **options):
    return {"transform": f"{ROOT}/tests/support/transforms.py:{name}", **options}


def photos(folder, count):
    return write(folder / "a.jsonl", [chat(tag, images=[photo(folder / f"{tag}.jpg")]) for tag in tags("a", count)])


@pytest.mark.slow
def test_a_rotation_differs_by_epoch_alone_and_leaves_evaluation(train, tmp_path):
    data, fields = photos(tmp_path, 8), {"validation": 0.25, "shuffle": False}
    epochs = {"num_train_epochs": 2}
    plain = train(data, **fields)
    saving = epochs | {"save_strategy": "steps", "save_steps": 3}
    rotated = train(data, options=using("rotate"), workers=1, settings=saving, **fields)
    assert rotated.tags() == plain.tags() * 2
    pixels = [batch["pixel_values"] for batch in plain.tensors() + rotated.tensors()]
    assert len(set(pixels)) == len(pixels)
    assert rotated.tensors("eval")[:4] == plain.tensors("eval")[:2] * 2 != []
    assert "does not match" not in rotated.log

    assert train(data, options=using("rotate"), workers=3, settings=epochs, **fields).tensors() == rotated.tensors()
    resuming = epochs | {"resume_from_checkpoint": rotated.out / "checkpoint-3"}
    assert train(data, options=using("rotate"), settings=resuming, **fields).tensors() == rotated.tensors()[3:]


def rows_of_every_kind(folder):
    image, video = photo(folder / "a.jpg", (200, 150)), clip(folder / "a.mp4")
    call, result = ("tool_call", "tool_response") if SWIFT else ("function_call", "observation")
    roles = "system", "user", call, result, "assistant"
    contents = "Be brief.", "<image>Where?", '{"name": "find", "arguments": {}}', '{"place": "Oslo"}', "a-0: Oslo"
    rows = [
        {"messages": [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]},
        dialogue("<image>Which tag?", "a-1: <image>, not <video>", images=[image]),
        chat("a-2", videos=[video]),
        dialogue("One?", "1", "Two?", "a-3: 2"),
    ]
    rows[0]["images"] = [image]
    if SWIFT:
        objects = {"ref": ["a dog"], "bbox": [[10, 20, 110, 120]]}
        rows.append(dialogue("<image>Find <ref-object>.", "a-4: <bbox>", images=[image], objects=objects))
        rows[2]["chat_template_kwargs"] = {"nframes": 6}
        rows[3]["messages"][1]["loss"] = False
    return write(folder / "a.jsonl", rows)


@pytest.mark.parametrize("stage", ["sft", pytest.param("dpo", marks=pytest.mark.slow)])
@pytest.mark.slow_in_swift
def test_a_row_that_is_given_back_trains_as_it_would_have(train, tmp_path, stage):
    data = rows_of_every_kind(tmp_path) if stage == "sft" else varied(tmp_path, 6, pairs=True)
    plain, same = (train(data, stage=stage, workers=1, options=options) for options in ({}, using("copies")))
    assert same.tensors() == plain.tensors()
    assert same.ledger() == []


@pytest.mark.slow
def test_packs_and_steps_are_planned_on_the_transformed_rows(train, tmp_path):
    data, fields = photos(tmp_path, 32), {"batch": 4, "accumulation": 4}
    none, rows = (train(data, options=using("enlarge", balance=mode), **fields) for mode in ("none", "rows"))
    for balanced, plain in zip(by_step(rows), by_step(none), strict=True):
        assert max(map(padded, balanced)) <= max(map(padded, plain))
        assert sum(map(padded, balanced)) < 0.8 * sum(map(padded, plain))
    packed = train(data, options=using("enlarge"), length=1024, settings=PACKING)
    assert sorted(packed.tags()) == sorted(tags("a", 32))
    assert len(packed.batches()) < 12
    assert packed.ledger() == []


@pytest.mark.slow
def test_preview_shows_its_result_and_compare_leaves_it_out(job, tmp_path):
    data = photos(tmp_path, 2)
    status, text = run_tool(job(data, options=using("enlarge")), "preview", "--save", tmp_path / "seen")
    side = int(re.search(r"image: in memory (\d+) x \1\n", text)[1])
    assert (status, Image.open(tmp_path / "seen/row0-image0.png").size) == (0, (side, side))

    compared = job(data, options=using("enlarge"))
    status, text = run_tool(compared, "compare", "--json")
    assert (status, json.loads(text)["rows"]["identical"]) == (0, 2)
    assert "is compared without its transform" in (compared.out / "log.txt").read_text()


@pytest.mark.slow
def test_the_example_draws_the_same_in_every_run(train, tmp_path):
    data, options = photos(tmp_path, 4), {"transform": f"{ROOT}/examples/augment.py:augment"}
    runs = [train(data, options=options, workers=workers).tensors() for workers in (1, 2)]
    assert runs[0] == runs[1] != train(data).tensors()
