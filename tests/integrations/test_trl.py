"""TRL's SFTTrainer with `attach`, against TRL by itself."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from datasets import Dataset, Image, List, load_dataset
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

from tests.support.chat_templates import template_for
from tests.support.data import photo, tags
from tests.support.installs import ROOT
from tests.support.jobs import Result, free_port
from vlm_data_plugin import ChatEncoder, StreamError, attach, open_dataset


@pytest.fixture
def model_for(models, tmp_path):
    def make(family="qwen3_vl"):
        folder = shutil.copytree(models / family, tmp_path / family)
        (folder / "chat_template.jinja").write_text(template_for(family))
        return str(folder)

    return make


def table(folder, count, form="messages", typed=False):
    """Every third row has no image. TRL does not read the column `system`."""
    rows = []
    for number, tag in enumerate(tags("a", count)):
        images = [photo(folder / f"{tag}-{each}.jpg", (64 + 32 * number, 64)) for each in range(number % 3)]
        texts = "One?", "1", "Two?" + " Really?" * number, f"{tag}: 2"
        turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        for turn in turns if typed else ():
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        if typed:
            turns[2]["content"] += [{"type": "image"}] * len(images)
        split = {"messages": turns} if form == "messages" else {"prompt": turns[:3], "completion": turns[3:]}
        rows.append(split | {"images": images, "system": "linux"})
    return Dataset.from_list(rows).cast_column("images", List(Image()))


def trainer_for(model, folder, dataset, **settings):
    settings = {
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": 3,
        "max_length": None,
    } | settings
    args = SFTConfig(folder / "out", use_cpu=True, bf16=False, report_to="none", save_strategy="no", **settings)
    return SFTTrainer(model, args, train_dataset=dataset, eval_dataset=dataset)


def batches_of(trainer):
    loader = trainer.get_train_dataloader()
    return [{name: value.clone() for name, value in batch.items()} for batch in loader]


@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])
@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("form", ["messages", "completion"])
def test_rows_get_trls_own_tokens_and_pixels_and_a_completion_its_labels(model_for, tmp_path, family, form, typed):
    trainer = trainer_for(model_for(family), tmp_path, table(tmp_path, 7, form, typed), pad_to_multiple_of=8)
    expected = batches_of(trainer)
    attach(trainer, workers=1)
    found = batches_of(trainer)
    assert len(found) == len(expected) == 3
    for ours, theirs in zip(found, expected, strict=True):
        if form == "messages":
            learnt = trainer.processing_class.decode(ours["labels"][0][ours.pop("labels")[0] >= 0])
            assert learnt.startswith("1")
            assert "?" not in learnt
            del theirs["labels"]
        assert ours.keys() == theirs.keys()
        assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def test_completions_train_and_evaluate_with_trls_own_losses(model_for, tmp_path):
    model, dataset, losses = model_for(), table(tmp_path, 6, "completion"), []
    for attaches in False, True:
        trainer = trainer_for(model, tmp_path, dataset, num_train_epochs=1, logging_steps=1, eval_strategy="epoch")
        if attaches:
            attach(trainer, workers=1)
        trainer.train()
        losses.append([log[key] for log in trainer.state.log_history for key in ("loss", "eval_loss") if key in log])
    assert len(losses[0]) == 3
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_a_dataset_of_ones_own_can_be_packed(model_for, tmp_path):
    folder, dataset = model_for(), table(tmp_path, 9)
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    trainer = trainer_for(model, tmp_path, dataset, num_train_epochs=1, per_device_train_batch_size=1)
    encoder = ChatEncoder(processor, 512, pack_for=model)
    trainer.train_dataset = open_dataset(dataset, encoder, shuffle=False)
    attach(trainer, workers=1)
    assert trainer.train().global_step < 5
    assert json.loads((tmp_path / "out/vlm_stream/summary.json").read_text())["train"]["rows"] == 9
    assert trainer.evaluate()["eval_loss"] > 0


def test_what_cannot_be_obeyed_is_refused(model_for, tmp_path):
    model = model_for()
    with pytest.raises(StreamError, match="completion_only_loss=False"):
        attach(trainer_for(model, tmp_path, table(tmp_path, 2, "completion"), completion_only_loss=False))
    trainer = trainer_for(model, tmp_path, table(tmp_path, 2))
    trainer.data_collator = lambda records: records
    with pytest.raises(StreamError, match="a data_collator of your own"):
        attach(trainer)


def test_the_example_trains_on_two_ranks_with_rows_of_text_in_the_mix(model_for, job, tmp_path):
    """Every weight must get a gradient here, so a batch with no image would stop the run."""
    (tmp_path / "data").mkdir()
    table(tmp_path, 12).to_parquet(tmp_path / "data/train.parquet")
    assert len(load_dataset(str(tmp_path / "data"))["train"]) == 12
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port()]
    flags = ["--model", model_for(), "--data", tmp_path / "data", "--output_dir", tmp_path, "--num_train_epochs", 1]
    flags += ["--per_device_train_batch_size", 1, "--use_cpu", "--bf16", False, "--ddp_find_unused_parameters", False]
    command = [*launch, ROOT / "examples/trl_sft.py", *flags, "--report_to", "none"]
    subprocess.run(list(map(str, command)), env=job(out=tmp_path, step_seconds=None).environment(), check=True)
    run = Result(tmp_path, 0)
    assert sorted(run.tags()) == sorted(tags("a", 12))
    assert all("pixel_values" in batch for batch in run.tensors())
    assert (tmp_path / "checkpoint-6/vlm_stream_state.json").exists()
