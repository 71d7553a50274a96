import json
import shutil
import subprocess
import sys

from transformers import AutoConfig, AutoProcessor

from tests.support.cache import cached_workload
from tests.support.chat_templates import template_for
from tests.support.installs import ROOT
from tests.support.jobs import read_lines


def tiny_target_and_draft(models, folder):
    target = shutil.copytree(models / "qwen3_vl", folder / "target")
    processor, config = AutoProcessor.from_pretrained(target), AutoConfig.from_pretrained(target).text_config
    processor.chat_template = template_for("qwen3_vl")
    processor.image_processor.max_pixels = processor.image_processor.size["longest_edge"] = 4096**2
    processor.save_pretrained(target)
    sizes = ["hidden_size", "intermediate_size", "head_dim", "num_attention_heads", "num_key_value_heads", "vocab_size"]
    draft = {name: getattr(config, name) for name in sizes} | {"num_hidden_layers": 1, "draft_vocab_size": 500}
    draft |= {"architectures": ["Eagle3LlamaForCausalLM"], "model_type": "llama", "target_model_type": "qwen3_vl"}
    draft |= {"rope_scaling": {"type": "default", "mrope_interleaved": True, "mrope_section": [2, 3, 3]}}
    (folder / "draft.json").write_text(json.dumps(draft | {"aux_hidden_states_layer_ids": [0, 0, 0]}))
    return ["--target", target, "--draft_config", folder / "draft.json"]


def train_example(job, models, folder, rows, length, **fields):
    """The batches, and what was seen of its memory."""
    flags = [*tiny_target_and_draft(models, folder), "--data", cached_workload("ocr", rows), "--output_dir", folder]
    flags += ["--per_device_train_batch_size", 1, "--num_train_epochs", 1, "--dataloader_num_workers", 16]
    flags += ["--use_cpu", "--report_to", "none", "--max_length", length]
    capped = [sys.executable, ROOT / "tests" / "support" / "capped.py", "--memory", 4, "--"]
    command = [*capped, sys.executable, ROOT / "examples" / "angelslim_eagle3.py", *flags]
    env = job(out=folder, **fields).environment() | {"VLM_STREAM_MEMORY_LIMIT": "4GiB"}
    seen = json.loads(subprocess.check_output(list(map(str, command)), env=env, cwd=folder).splitlines()[-1])
    return read_lines(folder / "rank0.jsonl"), seen


def test_page_scans_load_at_8192_under_4_gib_with_no_row_lost(job, models, tmp_path):
    batches, seen = train_example(job, models, tmp_path, rows=24, length=8192)
    assert seen["oom_kills"] == 0
    assert sorted(tag for batch in batches for tag in batch["tags"]) == sorted(f"ocr-{row}" for row in range(24))
    assert all(7300 < batch["lengths"][0] <= 8192 for batch in batches)
    assert {line["reason"] for line in read_lines(tmp_path / "vlm_stream" / "rows-rank0.jsonl")} == {"media shrunk"}


def test_the_draft_model_really_trains(job, models, tmp_path):
    batches, _ = train_example(job, models, tmp_path, rows=2, length=2048, step_seconds=None)
    assert len(batches) == 2
    assert (tmp_path / "model.safetensors").exists()
