"""The configs that docs/data.md gives for public datasets, run on small copies of their layouts."""

import json
import re
import shlex
from pathlib import Path

import datasets
import pytest

from tests.support.cache import ROOT
from tests.support.data import chat, clip, photo, write
from tests.support.jobs import HOST, IS_SWIFT_3, model_folder

SECTION = (ROOT / "docs" / "data.md").read_text().partition("## Layouts of public datasets")[2].partition("\n## ")[0]
EXAMPLES = {
    title: configs for title, *configs in re.findall(r"### (.*?)\n.*?```json(.*?)```.*?```bash(.*?)```", SECTION, re.S)
}
IMAGE, VIDEO = (
    r"<\|vision_start\|>(<\|image_pad\|>)+<\|vision_end\|>",
    r"<\|vision_start\|>(<\|video_pad\|>)+<\|vision_end\|>",
)


def parquet(path, row, **features):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = {name: [value] for name, value in row.items()}
    features = datasets.Features(datasets.Dataset.from_dict(columns).features | features)
    datasets.Dataset.from_dict(columns, features).to_parquet(path)


def cell(folder):
    return {"bytes": Path(photo(folder / "photo.jpg")).read_bytes(), "path": None}


def cauldron(folder):
    card = "---\nconfigs:\n"
    for subset in "ai2d", "chartqa":
        texts = [
            {"user": "Which?", "assistant": subset, "source": subset},
            {"user": "Why?", "assistant": "So.", "source": subset},
        ]
        path = folder / "the_cauldron" / subset / "train-00000-of-00001.parquet"
        parquet(path, {"images": [cell(folder)], "texts": texts}, images=datasets.Sequence(datasets.Image()))
        card += f"- config_name: {subset}\n  data_files:\n  - split: train\n    path: {subset}/train-*\n"
    (folder / "the_cauldron" / "README.md").write_text(card + "---\n")
    return [rf"user\n{IMAGE}Which\?"], ["ai2d", "So."]


def docvqa(folder):
    for split in "train", "test":
        row = {"questionId": 1, "question": "When?", "image": cell(folder), "answers": [f"In {split}.", "Then."]}
        parquet(folder / "DocumentVQA" / "data" / f"{split}-00000-of-00001.parquet", row, image=datasets.Image())
    (folder / "DocumentVQA" / "README.md").write_text("# DocVQA\n")
    return [rf"user\n{IMAGE}When\?"], ["In train."]


def rlaif(folder):
    row = {
        "image": cell(folder),
        "question": "What?",
        "chosen": "A flag.",
        "rejected": "A dog.",
        "image_path": "coco/1.jpg",
    }
    parquet(folder / "RLAIF-V" / "RLAIF-V-Dataset_000.parquet", row, image=datasets.Image())
    (folder / "RLAIF-V" / "README.md").write_text("# RLAIF-V\n")
    return [rf"user\n{IMAGE}What\?.*A flag", rf"user\n{IMAGE}What\?.*A dog"], ["A flag."]


def llava_video(folder):
    clip(folder / "a.mp4")
    turns = [{"from": "Human ", "value": "<image>\nWhat moves?"}, {"from": "GPT", "value": "A bar."}]
    write(folder / "llava_video.json", [{"id": "a", "conversations": turns, "video": "a.mp4"}])
    return [rf"user\n{VIDEO}\nWhat moves\?"], ["A bar."]


def agent(folder):
    if IS_SWIFT_3:
        pytest.skip("ms-swift 3.12 does not read tool_calls")
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": '{"level": 2}'}}
        for name in ("zoom", "read")
    ]
    view = [{"type": "text", "text": "Zoomed."}, {"type": "image", "image": photo(folder / "view.jpg")}]
    messages = [
        {"role": "user", "content": "Read the sign."},
        {"role": "assistant", "content": "It is small.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "read", "content": "STOP"},
        {"role": "tool", "tool_call_id": "zoom", "content": view},
        {"role": "assistant", "content": "It says stop."},
    ]
    tools = [{"type": "function", "function": {"name": "zoom", "description": "Zooms.", "parameters": {}}}]
    write(folder / "agent.jsonl", [{"messages": messages, "tools": tools}])
    learnt = [
        "It is small.",
        *(f'{{"name": "{name}", "arguments": {{"level": 2}}}}' for name in ("zoom", "read")),
        "It says stop.",
    ]
    return [rf"<tool_response>\nZoomed\.{IMAGE}\n</tool_response>\n<tool_response>\nSTOP"], learnt


def pets(folder):
    row = {"image": cell(folder), "question": "Which?", "label": 1}
    parquet(folder / "pets.parquet", row, image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    return [rf"user\n{IMAGE}Which\?"], ["dog"]


LAYOUTS = dict(zip(EXAMPLES, [cauldron, docvqa, rlaif, llava_video, agent, pets], strict=True))


@pytest.mark.parametrize("title", LAYOUTS)
def test_the_documented_config_reads_the_layout(train, models, tmp_path, title):
    import torch
    from transformers import AutoTokenizer

    sequences, learnt = LAYOUTS[title](tmp_path)
    entry, flags = json.loads(EXAMPLES[title][0]), shlex.split(EXAMPLES[title][1])
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": entry}))
    settings = {"dataset_dir": tmp_path, "dataset": "rows"}
    if HOST == "swift":
        settings = {flag.removeprefix("--"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
        settings["dataset"] = tmp_path / settings["dataset"]
    run = train(stage="dpo" if entry.get("ranking") else "sft", settings=settings, env={"PROBE_KEEP": "1"})

    (batch,) = run.batches()
    assert run.ledger() == []
    assert re.search(".*".join(map(re.escape, learnt)), batch["answers"][0], re.S)
    tokenizer = AutoTokenizer.from_pretrained(models / model_folder("qwen2_5_vl"))
    texts = map(tokenizer.decode, torch.load(run.out / "batch0.pt", weights_only=False)["input_ids"])
    for pattern, text in zip(sequences, texts, strict=True):
        assert re.search(pattern, text, re.S)


@pytest.mark.skipif(HOST != "llamafactory", reason="ms-swift opens repositories by itself")
@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"split": "test"}, "In test."),
        ({"split": "dev"}, "one of: train, test"),
        ({"subset": "x", "folder": "none"}, "Check `subset`"),
    ],
)
def test_a_repository_gives_the_split_that_is_asked_for(attempt, tmp_path, entry, expected):
    docvqa(tmp_path)
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": json.loads(EXAMPLES["DocVQA"][0]) | entry}))
    run = attempt(settings={"dataset_dir": tmp_path, "dataset": "rows"})
    assert expected in (run.log if run.status else run.batches()[0]["answers"][0])


def test_a_flat_repository_trains_only_its_training_split(train, tmp_path):
    for split in "train", "test":
        write(tmp_path / "repository" / f"{split}.jsonl", [chat(f"{split}-0", images=[])])
    (tmp_path / "repository" / "README.md").write_text('# Rows with "images"\n')
    assert train(tmp_path / "repository").tags() == ["train-0"]
