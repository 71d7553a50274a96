"""Pre-training, classification, cached datasets, and runs that are written for GPUs."""

import json
import subprocess

import pytest
from datasets import Dataset

from tests.support.data import chat, dialogue, photo, tags, write
from tests.support.warm import run_command, run_tool

pytestmark = pytest.mark.slow


def documents(folder):
    image = photo(folder / "a.jpg", (200, 150))
    rows = [{"messages": [{"role": "assistant", "content": "a-0: Words."}]}]
    return [*rows, {"messages": [{"role": "assistant", "content": "a-1: <image> is noise."}], "images": [image]}]


def test_pretraining_gives_stocks_tensors_and_cuts_a_long_document_with_no_end(train, job, tmp_path):
    data = write(tmp_path / "a.jsonl", documents(tmp_path))
    stock, ours = (train(data, stage="pt", shuffle=False, plugin=plugin) for plugin in (False, True))
    assert ours.tensors() == stock.tensors()
    assert "<|im_start|>" not in ours.batches()[1]["answers"][0]

    long = {"messages": [{"role": "assistant", "content": "a-2: <image>" + " word" * 900}]}
    data = write(tmp_path / "b.jsonl", [long | {"images": [photo(tmp_path / "b.jpg", (700, 700))]}])
    (batch,) = train(data, stage="pt", length=400).batches()
    assert (batch["lengths"], batch["answers"][0].endswith(" word")) == ([400], True)

    arguments = job(data, stage="pt", length=400)
    text = run_command(["preview", "--", "swift", "pt", *arguments.arguments()], arguments)[1]
    assert "word word⟧" in text
    assert "<|im_start|>" not in text


@pytest.mark.parametrize(
    ("problem", "labels"),
    [
        ("single_label_classification", [0, 2, 1, 1]),
        ("multi_label_classification", [[0, 2], [1], [], [2]]),
        ("regression", [0.5, -1.0, 0.0, 3.0]),
    ],
)
def test_classification_gives_stocks_tensors_and_losses(train, tmp_path, problem, labels):
    image = photo(tmp_path / "a.jpg")
    rows = [dialogue("<image>Which?" + "?" * row, images=[image], label=label) for row, label in enumerate(labels)]
    settings = {"task_type": "seq_cls", "problem_type": problem, "num_labels": 1 if problem == "regression" else 3}
    data = write(tmp_path / "a.jsonl", rows)
    fields = {"batch": 2, "shuffle": False, "step_seconds": None, "workers": 0}
    settings |= {"val_dataset": data, "eval_strategy": "epoch"}
    stock, ours = (train(data, plugin=plugin, settings=settings, **fields) for plugin in (False, True))
    assert ours.tensors() == stock.tensors()
    assert ours.tensors("eval") == stock.tensors("eval") != []
    for figure in "loss", "eval_loss", "eval_acc":
        assert ours.logged(figure) == pytest.approx(stock.logged(figure), rel=1e-4)


def test_a_class_that_is_missing_or_unknown_is_a_bad_row_and_a_long_row_keeps_its_class(train, job, tmp_path):
    rows = [dialogue("One?", label=1), dialogue("Two?", label=2), dialogue("Three?")]
    rows.append(dialogue("<image>Four?", images=[photo(tmp_path / "a.jpg", (700, 700))], label=0))
    data = write(tmp_path / "a.jsonl", rows + [dialogue("Five?", label=label) for label in (0.7, "cat", [0, 1], "1")])
    fields = {"length": 200, "settings": {"task_type": "seq_cls", "num_labels": 2}, "options": {"max_bad_fraction": 1}}
    lines = {line["row"]: line for line in train(data, **fields).ledger()}
    reasons = {row: line["reason"] for row, line in lines.items()}
    assert reasons == {2: "no labels", 3: "media shrunk"} | dict.fromkeys([1, 4, 5, 6], "malformed record")
    assert all("label" in lines[row]["detail"] for row in (1, 2, 4, 5, 6))
    assert "label: 0" in run_tool(job(data, **fields), "preview", "--row", 3)[1]


def exported(job, training, validation):
    """The two folders that `swift export --to_cached_dataset` writes."""
    made = job(training)
    words, out = made.arguments(), made.out / "cached"
    flags = [word for name in ("--model", "--model_type", "--template") for word in words[words.index(name) :][:2]]
    flags += ["--dataset", training, "--val_dataset", validation, "--dataset_shuffle", "false", "--output_dir", out]
    command = [made.bin / "swift", "export", "--to_cached_dataset", "true", *flags]
    subprocess.run(command, env=made.environment(), check=True)
    return out / "train", out / "val"


def test_a_cached_dataset_gives_stocks_tensors_and_its_long_rows_follow_overflow(train, job, tmp_path):
    small, large = photo(tmp_path / "a.jpg"), photo(tmp_path / "b.jpg", (700, 700))
    training = write(tmp_path / "a.jsonl", [chat(tag, images=[small]) for tag in tags("a", 3)])
    cached, held_out = exported(job, training, write(tmp_path / "v.jsonl", [chat("v-0", images=[large])]))
    data = write(tmp_path / "b.jsonl", [chat("b-0", images=[small])])
    settings = {"cached_dataset": cached, "cached_val_dataset": held_out, "eval_strategy": "epoch"}
    stock, ours = (train(data, plugin=plugin, shuffle=False, settings=settings) for plugin in (False, True))
    assert ours.tags() == [*tags("a", 3), "b-0"]
    assert (ours.tensors(), ours.tensors("eval")) == (stock.tensors(), stock.tensors("eval"))
    status, text = run_tool(job(data, settings=settings), "compare", "--json")
    assert (status, json.loads(text)["rows"]["identical"]) == (0, 5)

    alone = train(length=200, settings={"dataset": None, "cached_dataset": [f"{cached}#2", held_out]})
    assert len(alone.tags()) == 3
    assert [(line["source"], line["reason"]) for line in alone.ledger()] == [(str(held_out), "media shrunk")]


def test_a_cache_of_split_rows_is_refused(attempt, tmp_path):
    Dataset.from_list([{"input_ids": [1, 2], "labels": [1, 2], "lengths": [2]}]).save_to_disk(tmp_path / "train")
    run = attempt(settings={"dataset": None, "cached_dataset": tmp_path / "train"})
    assert run.status
    assert "holds tokens and no messages" in run.log


@pytest.mark.parametrize("tool", ["check", "preview", "compare"])
def test_the_tools_take_a_config_that_is_written_for_gpus(job, tmp_path, tool):
    made = job(write(tmp_path / "a.jsonl", [chat("a-0", images=[photo(tmp_path / "a.jpg", (700, 700))])]))
    words = made.arguments()
    config = {name: words[words.index(f"--{name}") + 1] for name in ("model", "model_type", "template", "dataset")}
    config |= {"attn_impl": "flash_attn", "use_liger_kernel": True, "packing": True, "deepspeed": "zero3"}
    config |= {"torch_dtype": "bfloat16", "quant_bits": 4, "quant_method": "bnb", "optim": "adamw_bnb_8bit"}
    config["ENV"] = {"MAX_PIXELS": 280 * 280, "NPROC_PER_NODE": 8, "CUDA_VISIBLE_DEVICES": "0,1"}
    (tmp_path / "sft.yaml").write_text(json.dumps(config))
    status, text = run_command([tool, str(tmp_path / "sft.yaml"), *["--verbose"] * (tool == "check")], made)
    assert status == 0
    assert {"check": "8 ranks", "preview": "x 100]", "compare": "1 identical"}[tool] in text
