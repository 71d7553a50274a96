"""`check` and `preview` say what a real run then does."""

import base64
import io
import itertools
import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image

from tests.hosts.test_bad_rows import bad_rows
from tests.hosts.test_packing import PACKING, varied
from tests.support.data import chat, dialogue, photo, tags, texts, write
from tests.support.jobs import HOST, free_port, read_lines
from tests.support.warm import run_command, run_tool, run_warm

FOR_GPUS = {"bf16": True, "deepspeed": "zero3" if HOST == "swift" else "zero3.json", "use_cpu": False}


@pytest.fixture
def untidy(tmp_path):
    small, large = photo(tmp_path / "small.jpg"), photo(tmp_path / "large.jpg", (760, 700))
    rows = [chat(tag, images=[large if i % 10 == 3 else small]) for i, tag in enumerate(tags("a", 40))]
    rows += [dialogue("Why?", "a-40: " + "long " * 500), *(row for row, _ in bad_rows(tmp_path))]
    return write(tmp_path / "a.jsonl", rows), texts(tmp_path, "b", 9)


def essentials(ledger):
    when = ("epoch", "step", "substitute")
    own = [line for line in ledger if "substitute_for" not in line]
    return sorted(json.dumps({key: line[key] for key in line if key not in when}) for line in own)


@pytest.mark.slow_in_swift
def test_a_deep_check_predicts_the_ledger_of_an_epoch(job, tmp_path, untidy):
    training = job(*untidy, length=400, batch=4, validation=0.1, options={"max_bad_fraction": 1})
    status, printed = run_tool(training, "check", "--deep", "--json", "--ledger", tmp_path / "predicted.jsonl")
    run, report = run_warm(training).ok(), json.loads(printed)
    assert essentials(read_lines(tmp_path / "predicted.jsonl")) == essentials(run.ledger())
    assert (status, report["fitted"], report["skipped"]) == (1, 5, 10)
    assert report["steps_per_epoch"] == len(run.batches())
    longest = max(split["longest_row"] for split in (run.summary()["train"], run.summary()["eval"]))
    assert report["lengths_that_keep_rows_whole"]["100%"] == longest
    assert report["sources"][1]["share_of_rows"] == pytest.approx(
        sum(t[0] == "b" for t in run.tags()) / len(run.tags())
    )


def test_headers_alone_from_a_config_for_gpus_and_a_model_with_no_weights(job, models, tmp_path, untidy):
    for file in models.glob("qwen2_5_vl*/*"):
        if file.suffix != ".safetensors":
            (tmp_path / "models" / file.parent.name).mkdir(parents=True, exist_ok=True)
            (tmp_path / "models" / file.parent.name / file.name).symlink_to(file)
    training = replace(job(*untidy, length=400, settings=FOR_GPUS), models=tmp_path / "models")
    status, printed = run_tool(training, "check", "--ranks", 4, "--verbose")
    assert status == 1
    assert f"{untidy[0]} row 41 (line 42): missing media" in printed
    assert "truncated media" not in printed
    assert "5 of 60 rows would be fitted to the limit of 400 tokens, and 9 skipped." in printed
    assert "An epoch is 15 steps on 4 ranks." in printed


@pytest.mark.slow_in_swift
def test_a_clean_sample_exits_with_0_and_a_wrong_call_with_2(job, tmp_path):
    data = texts(tmp_path, "a", 500)
    status, printed = run_tool(job(data), "check", "--sample", 20, "--json")
    assert (status, json.loads(printed)["checked"], json.loads(printed)["rows"]) == (0, 20, 500)
    before = data.read_bytes()
    assert run_tool(job(data), "check", "--ledger", data)[0] == run_tool(job(data), "check", "--html", data)[0] == 2
    assert run_tool(job(data, settings={"no_such_setting": 1}), "check") == (2, "")
    assert run_tool(job(data), "preview", "--row", 500) == (2, "")
    assert data.read_bytes() == before


def test_the_verdict_comes_first_and_then_a_line_for_each_dataset(job, tmp_path):
    long = write(tmp_path / "a.jsonl", [dialogue("Why?", f"{tag}: " + "long " * 50) for tag in tags("a", 300)])
    short = write(tmp_path / "b.jsonl", [*map(chat, tags("b", 99)), chat("b-99", images=["gone.jpg"])])
    status, printed = run_tool(job(long, short), "check", "--html", tmp_path / "report.html")
    verdict, datasets, _ = (part.splitlines() for part in printed.split("\n\n"))
    assert (status, verdict[0]) == (1, "Training would run, but some rows would be skipped.")
    assert f"{short} row 99 (line 100): missing media" in verdict[-1]
    assert [line.rpartition("skipped ")[2] for line in datasets] == ["0", "1 (missing media: 1)"]
    body = re.sub("<[^>]*>", "", (tmp_path / "report.html").read_text().partition("<body>")[2])
    assert body.startswith(verdict[0])
    assert [len(set(re.findall(rf"{name}-\d+", body))) for name in "ab"] == [5, 5]


def test_the_page_shows_a_crop_at_the_resolution_that_the_model_gets(job, tmp_path):
    page = Image.new("RGB", (756, 756), "white")
    page.paste(Image.effect_noise((200, 200), 80), (540, 540))  # the only place with anything to read
    page.save(tmp_path / "a.png")
    data = write(tmp_path / "a.jsonl", [chat("a-0", images=[str(tmp_path / "a.png")])])
    words = "check", "--html", tmp_path / "report.html", "--ledger", tmp_path / "ledger.jsonl"
    assert "1 of 1 images and videos would lose over half of each side" in run_tool(job(data, length=200), *words)[1]
    ((sizes,),) = (line["sizes"] for line in read_lines(tmp_path / "ledger.jsonl"))
    *_, crop = re.findall(r"base64,([^\"]+)", (tmp_path / "report.html").read_text())
    side = sizes["after"][0]
    expected = page.resize((side, side)).crop((side - 280, side - 280, side, side))
    assert Image.open(io.BytesIO(base64.b64decode(crop))).tobytes() == expected.tobytes()
    assert sizes["scale"] == pytest.approx(side / 756, abs=0.03)


@pytest.mark.slow
def test_torchrun_splits_the_work(job, untidy):
    training = job(*untidy, length=400)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", str(free_port())]
    command = [sys.executable, *launcher, "-m", "vlm_data_plugin", *training.tool_arguments("check", "--json")]
    printed = subprocess.run(command, env=training.environment(), cwd=training.out, capture_output=True).stdout
    assert json.loads(printed) == json.loads(run_tool(training, "check", "--json")[1])


def test_a_preview_marks_what_is_learnt_folds_media_and_disarms_control_codes(job, tmp_path):
    record = dialogue("<image>Red\x1b[31m?", "Yes.", images=[photo(tmp_path / "a.jpg", (280, 280))])
    data = write(tmp_path / "a.jsonl", [chat("a-0"), record])
    status, printed = run_tool(job(texts(tmp_path, "b", 1), data), "preview", "--source", data, "--row", 1)
    assert status == 0
    assert printed.startswith(f"{data} row 1 (line 2), ")
    assert "<|vision_start|>[<|image_pad|> x 100]<|vision_end|>Red\\x1b[31m?" in printed
    assert "assistant\n⟦Yes.<|im_end|>" in printed


@pytest.mark.slow_in_swift
@pytest.mark.parametrize("settings", [{}, pytest.param(PACKING, marks=pytest.mark.slow)], ids=["rows", "packs"])
def test_a_preview_names_the_rows_of_a_step_on_two_ranks(job, tmp_path, settings):
    rows = varied(tmp_path, 21)
    rows[5] = chat("a-5", images=["gone.jpg"])
    settings = settings | {"num_train_epochs": 2}
    training = job(write(tmp_path / "a.jsonl", rows), ranks=2, batch=2, accumulation=2, length=256, settings=settings)
    run = run_warm(training).ok()
    last = run.batches()[-1]["step"]
    for has_record, step in itertools.product([True, False], {last, min(line["step"] for line in run.ledger())}):
        for path in () if has_record else run.out.glob("vlm_stream/steps-rank*"):
            path.unlink()
        printed = run_tool(training, "preview", "--step", step, "--ranks", 2)[1]
        assert ("as recorded in" in printed) == has_record
        for rank in 0, 1:
            batches = [batch for batch in read_lines(run.out / f"rank{rank}.jsonl") if batch["step"] == step]
            named = re.findall(rf"rank {rank}: \S+ row (\d+)(?: \(line \d+\))?, ", printed)
            assert sorted(f"a-{row}" for row in named) == sorted(tag for batch in batches for tag in batch["tags"])


def test_the_doctor_finds_the_host_and_gives_remedies(job, tmp_path):
    def doctor(**env):
        command, env = [sys.executable, "-m", "vlm_data_plugin", "doctor"], job().environment() | env
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert re.search(rf"ok +(ms-)?{HOST} +\d.*ok +hook.* memory .* CPUs ", doctor().stdout, re.DOTALL)
    short = doctor(VLM_STREAM_MEMORY_LIMIT="1GiB")
    assert short.returncode == 1
    assert re.search(r"PROBLEM +memory .*\n +Under 2.0 GiB is free. Give the job more memory", short.stdout)


def test_the_installed_host_has_all_that_the_tables_of_patches_name(job):
    tool = job()
    tool.out.mkdir()
    status, printed = run_command(["doctor", "--patches"], tool)
    patches = [line for line in printed.splitlines() if re.match(r"\w+ +patch ", line)]
    assert status == 0
    assert all(line.startswith("ok") for line in patches)
    assert any(("SwiftSft.train:" if HOST == "swift" else "workflow.get_dataset:") in line for line in patches)
    assert {line.split()[2] for line in patches if "does without" in line} <= {"av.video.frame._thread_local"}
