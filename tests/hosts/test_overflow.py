"""Over-long rows, with the model really running on them."""

import json

import pytest
import torch

from tests.hosts.test_bad_rows import evaluating
from tests.support.data import chat, clip, dialogue, photo, tags, texts, write
from tests.support.jobs import HOST, IS_SWIFT_3, read_lines
from tests.support.warm import run_tool

SWIFT = HOST == "swift"
RAMBLING = "Let me look at what is there. " * 80


@pytest.fixture
def data(tmp_path):
    small, large = photo(tmp_path / "small.jpg"), photo(tmp_path / "large.jpg", (760, 760))
    return write(
        tmp_path / "a.jsonl", [chat(tag, images=[large if i % 2 else small]) for i, tag in enumerate(tags("a", 24))]
    )


@pytest.mark.slow_in_swift
def test_fit_keeps_every_row_and_warns_once(train, data):
    run = train(data, length=300, batch=4, step_seconds=None)
    assert sorted(run.tags()) == sorted(tags("a", 24))
    assert sorted(line["row"] for line in run.ledger()) == list(range(1, 24, 2))
    assert all(270 <= line["tokens_after"] <= 300 < line["tokens_before"] for line in run.ledger())
    assert max(length for batch in run.batches() for length in batch["lengths"]) <= 300
    longest = max(line["tokens_before"] for line in run.ledger())
    assert run.log.count(f"A limit of {longest} would have kept them whole.") == 1
    assert run.summary()["train"]["reasons"] == {"fitted": {"media shrunk": 12}, "skipped": {}}


def test_skip_replaces_them_without_counting_them_as_bad(train, data):
    run = train(data, length=300, batch=4, options={"overflow": "skip"})
    assert set(run.tags()) == set(tags("a", 24)[::2])
    assert [line["reason"] for line in run.ledger()] == ["too long"] * 12
    assert run.log.count("were skipped for their length") == 1


def test_error_names_the_row(attempt, data):
    run = attempt(data, length=300, shuffle=False, options={"overflow": "error"})
    assert run.status
    assert f"{data} row 1 (line 2): the row has " in run.log


@pytest.mark.slow_in_swift
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_long_clip_gets_smaller_frames(train, tmp_path, family):
    data = write(tmp_path / "a.jsonl", [chat("a-0", videos=[clip(tmp_path / "a.mp4", 15, (320, 240), rate=4)])])
    run = train(data, family=family, length=800, step_seconds=None)
    assert run.tags() == ["a-0"]
    assert 500 < run.batches()[0]["lengths"][0] <= 800


def test_pixel_coordinates_keep_their_image_whole_unless_overruled(train, tmp_path):
    boxed = dialogue("<image>Where?", "a-0: [10, 20, 300, 400]", images=[photo(tmp_path / "a.jpg", (760, 760))])
    data = write(tmp_path / "a.jsonl", [boxed, chat("a-1")])
    (line,) = train(data, length=300).ledger()
    assert (line["action"], line["reason"]) == ("skipped", "cannot be fitted")
    assert "pixel coordinates" in line["detail"]
    assert sorted(train(data, length=300, options={"coordinates": "relative"}).tags()) == ["a-0", "a-1"]


def test_a_long_answer_is_a_plain_prefix_beside_a_usable_image(train, tmp_path):
    answers, page = [RAMBLING, f"<think>\n{RAMBLING}\n</think>\n\nA flag."], photo(tmp_path / "a.jpg", (1400, 1120))
    data = write(tmp_path / "a.jsonl", [dialogue("<image>What?", answer, images=[page]) for answer in answers])
    run = train(data, length=400, shuffle=False, step_seconds=None, env={"PROBE_KEEP": "1"})
    for number, (answer, batch, line) in enumerate(zip(answers, run.batches(), run.ledger(), strict=True)):
        assert len(batch["answers"][0]) > 200
        assert answer.startswith(batch["answers"][0])
        ((_, rows, columns),) = torch.load(run.out / f"batch{number}.pt", weights_only=False)["image_grid_thw"].tolist()
        assert rows * columns / 4 >= 200
        assert (line["reason"], line["answer_cut"], line["tokens_after"]) == ("media shrunk, answer cut", True, 400)
        (sizes,) = line["sizes"]
        assert (sizes["image"], sizes["before"]) == (0, [1400, 1120])
        assert sizes["after"] == pytest.approx([columns * 14, rows * 14], abs=14)
    assert run.log.count("2 of 2 images and videos lost over half of each side") == SWIFT  # the other caps pixels


@pytest.mark.parametrize("rule", ["loss", "last_round"] if SWIFT else ["mask_history"])
def test_an_excluded_answer_stays_excluded(train, tmp_path, rule):
    turns = "<image>How many?", "Two. " * 10, "That is wrong.", "Three. " * 150
    row = dialogue(*turns, images=[photo(tmp_path / "a.jpg", (224, 168))])
    row["messages"][1] |= {"loss": False} if rule == "loss" else {}
    settings = {"loss": {}, "last_round": {"loss_scale": "last_round"}, "mask_history": {"mask_history": True}}[rule]
    (batch,) = train(write(tmp_path / "a.jsonl", [row]), length=256, settings=settings).batches()
    assert len(batch["answers"][0]) > 50
    assert turns[3].startswith(batch["answers"][0])
    assert batch["tensors"]["pixel_values"].startswith("torch.float32 [192, ")


def test_only_an_image_with_no_coordinates_is_shrunk_and_the_rest_are_not_bad(train, tmp_path):
    forms = [
        '[{"point_2d": [1204, 636], "label": "save"}]',
        '{"xmin": 400, "ymin": 300, "xmax": 450, "ymax": 380}',
        '{"polygon": [[400, 300], [450, 300], [450, 380], [400, 380]]}',
        "The button is at (400, 300).",
        "[-14, 254, 190, 400]",
    ]
    images = [photo(tmp_path / "a.jpg", (760, 700))]
    rows = [dialogue("<image>Where?", form, images=images) for form in [*forms, "", "a-6: in 2019, 300 cost $1,200."]]
    call = {"name": "click", "arguments": {"coordinate": [400, 300]}}
    rows[5]["messages"][1] = {"role": "tool_call" if SWIFT else "function_call", "content": json.dumps(call)}
    if SWIFT and not IS_SWIFT_3:
        rows[5]["messages"][1] = {"role": "assistant", "content": "", "tool_calls": [{"function": call}]}
    run = train(write(tmp_path / "a.jsonl", rows), length=400, shuffle=False, options={"max_bad_fraction": 0.3})
    assert run.tags() == ["a-6"] * 7
    skipped, fitted = ([line for line in run.ledger() if line["action"] == each] for each in ("skipped", "fitted"))
    assert [(line["row"], line["reason"]) for line in skipped] == [(row, "cannot be fitted") for row in range(6)]
    assert "pixel coordinates such as 400, 300" in skipped[5]["detail"]
    # A substitute that is fitted has a line of its own.
    assert [(line["row"], line.get("substitute_for", {}).get("row")) for line in fitted] == [
        (6, row) for row in (*range(6), None)
    ]
    longest = max(line["tokens_before"] for line in skipped)
    warning = f"6 of 7 rows (85.7%) were skipped for their length. A limit of {longest}, not"
    assert (run.log.count(warning), run.log.count("skipped for their length")) == (1, 1)


@pytest.mark.skipif(not SWIFT, reason="only ms-swift has this flag")
@pytest.mark.parametrize(("options", "action"), [({}, "skipped"), ({"overflow": "fit"}, "fitted")])
def test_a_typed_delete_skips_unless_overflow_is_given(train, data, options, action):
    run = train(data, length=300, batch=4, options=options, settings={"truncation_strategy": "delete"})
    assert [line["action"] for line in run.ledger()] == [action] * 12


@pytest.mark.slow_in_swift
def test_each_dataset_has_its_own_rules(job, train, tmp_path):
    page = photo(tmp_path / "page.jpg", (760, 760))
    own = {
        "skips": {"overflow": "skip"},
        "boxes": {"coordinates": "relative"},
        "floor": {"min_image_tokens": 400},
        "scale": {"min_image_scale": 0.8},
        "plain": {},
    }
    files, answers = [], {"boxes": "[10, 20, 300, 400]"}
    for name in own:
        long = dialogue("<image>What?", f"{name}-0: {answers.get(name, 'so')}", images=[page])
        files.append(write(tmp_path / f"{name}.jsonl", [long, chat(f"{name}-1")]))
    table = {str(file) if SWIFT else file.stem: own[file.stem] for file in files}
    fields = {"length": 300, "options": {"per_dataset": table, "min_image_scale": 0.3}}
    if SWIFT:
        fields = {"length": 300, "settings": {"model_kwargs": json.dumps({"vlm_stream_per_dataset": table})}}
    run = train(*files, **fields)
    assert {tag for tag in run.tags() if tag.endswith("0")} == {"boxes-0", "plain-0"}
    reasons = {line["source"].rpartition("/")[2][:5]: line["reason"] for line in run.ledger()}
    assert [reasons[name] for name in own] == ["too long", "media shrunk", *["cannot be fitted"] * 2, "media shrunk"]
    report = json.loads(run_tool(job(*files, **fields), "check", "--json")[1])
    assert [next(iter(s["fitted"] | s["skipped"])) for s in report["sources"]] == [reasons[name] for name in own]


def test_rules_for_a_dataset_that_is_not_there_are_refused(attempt, tmp_path):
    run = attempt(texts(tmp_path, "pages", 2), options={"per_dataset": {"pagse": {"overflow": "skip"}}})
    assert run.status
    assert "per_dataset names pagse, which is not a dataset of this run. Did you mean " in run.log


@pytest.mark.skipif(SWIFT, reason="only LLaMA-Factory has this file")
def test_an_option_in_dataset_info_is_refused(attempt, tmp_path):
    run = attempt(texts(tmp_path, "pages", 2), entries={"vlm_stream_overflow": "skip"})
    assert run.status
    assert "put it under vlm_stream_per_dataset" in run.log


def test_in_generation_only_the_prompt_counts_and_it_never_loses_text(train, tmp_path):
    references = [f"b-{number}: {RAMBLING}end" for number in range(3)]
    rows = [dialogue("Short?", references[0]), dialogue(f"First {RAMBLING}last?", references[1])]
    rows.append(dialogue("<video>What?", references[2], videos=[clip(tmp_path / "a.mp4", 4, (448, 336))]))
    settings = {"predict_with_generate": True, "max_new_tokens": 2, "temperature": 1.0}
    settings |= {} if SWIFT else {"do_predict": True}
    fields = {"length": 200, "settings": settings, "options": {"max_bad_fraction": 1}}
    run = evaluating(train, tmp_path, write(tmp_path / "b.jsonl", rows), **fields)
    lines = read_lines(run.out / ("predict.jsonl" if SWIFT else "generated_predictions.jsonl"))[:3]
    assert [line["labels" if SWIFT else "label"].strip() for line in lines] == references
    assert [line.get("skipped") for line in lines] == [None, "cannot be fitted", None]
    assert [(line["row"], line["reason"]) for line in run.ledger()] == [(1, "cannot be fitted"), (2, "media shrunk")]
