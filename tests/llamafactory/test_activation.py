"""The ways in which LLaMA-Factory comes to load the plugin."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.data import tags, texts
from tests.support.installs import ROOT, environment_without_the_plugin
from tests.support.jobs import PROBE, Result
from vlm_data_plugin.hosts.flags import take


@pytest.mark.slow
def test_the_patch_trains_where_pth_files_are_not_read(train, tmp_path):
    (package,) = importlib.util.find_spec("llamafactory").submodule_search_locations
    shutil.copytree(package, tmp_path / "src" / "llamafactory")
    patch = ROOT / "patches" / "llamafactory.patch"
    subprocess.run(["git", "apply", "--unidiff-zero", patch], cwd=tmp_path / "src", check=True)
    assert {line[0] for line in patch.read_text().partition("@@\n")[2].splitlines()} == {"+"}
    programs, path = environment_without_the_plugin(tmp_path / "env"), f"{tmp_path / 'src'}:{ROOT}:{PROBE}"
    run = train(texts(tmp_path, "a", 3), bin=programs, env={"PYTHONPATH": path}, command_line=True)
    assert "Loading lazily" in run.log
    assert sorted(run.tags()) == tags("a", 3)


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["USE_V1", "USE_MEGATRON_BRIDGE"])
def test_another_trainer_is_refused_by_name(attempt, tmp_path, variable):
    env = {variable: "1", "ALLOW_EXTRA_KEYS": "1"}
    run = attempt(texts(tmp_path, "a", 1), env=env, command_line=variable == "USE_V1")
    assert run.status
    assert f"vlm-stream cannot run with {variable}" in run.log


def test_flags_are_taken_like_yaml_keys():
    flags = ["--dataset_loader", "vlm_stream", "--streaming", "--lr", "-1", "--buffer-size=8", "--do_train"]
    taken, rest = take(flags, ("dataset_loader", "streaming", "buffer_size").__contains__)
    assert taken == {"dataset_loader": "vlm_stream", "streaming": True, "buffer_size": "8"}
    assert rest == ["--lr", "-1", "--do_train"]


def test_max_samples_takes_the_first_rows_of_each_dataset(train, tmp_path):
    settings = {"max_samples": 2, "include_effective_tokens_per_second": True}
    run = train(texts(tmp_path, "a", 5), texts(tmp_path, "b", 5), settings=settings)
    assert sorted(run.tags()) == tags("a", 2) + tags("b", 2)
    assert run.summary()["train"]["tokens"] == sum(batch["lengths"][0] for batch in run.batches())
    assert "effective_tokens_per_sec" in run.log


@pytest.mark.slow
def test_the_real_smolvlm_learns(tmp_path):
    def python(*arguments, **environment):
        subprocess.run([sys.executable, *arguments], check=True, cwd=tmp_path, env=os.environ | environment)

    example = ROOT / "examples" / "smolvlm"
    python(ROOT / "examples" / "shapes.py", "output/shapes")
    out = tmp_path / "output" / "smolvlm"
    python(example / "train.py", example / "lora.yaml", HF_HUB_OFFLINE="0", PYTHONPATH=str(PROBE), PROBE_OUT=str(out))
    losses = Result(out, 0).logged("loss")
    assert max(losses[-3:]) < min(losses[:2]) / 2
    assert all(64 < batch["lengths"][0] < 100 for batch in Result(out, 0).batches())


@pytest.mark.slow
def test_the_report_finds_wrong_answers_in_a_run_of_the_real_smolvlm(tmp_path):
    def python(*arguments):
        environment = os.environ | {"HF_HUB_OFFLINE": "0"}
        subprocess.run([sys.executable, *arguments], check=True, cwd=tmp_path, env=environment)

    python(  # the model's own bfloat16 is ten times as slow on many CPUs
        "-c",
        "import transformers as t; name = 'HuggingFaceTB/SmolVLM-256M-Instruct';"
        "t.AutoModelForImageTextToText.from_pretrained(name, dtype='float32').save_pretrained('model');"
        "t.AutoProcessor.from_pretrained(name).save_pretrained('model')",
    )
    example, answers = ROOT / "examples" / "smolvlm", []
    for wrong in "0", "5":
        python(ROOT / "examples" / "shapes.py", "output/shapes", wrong)
        answers.append((tmp_path / "output" / "shapes" / "shapes.jsonl").read_text().splitlines())
    wrong_rows = {row for row, (right, now) in enumerate(zip(*answers, strict=True)) if right != now}
    python(
        example / "train.py", example / "lora.yaml", "model_name_or_path=model", "max_steps=200", "learning_rate=1e-3"
    )
    python("-m", "vlm_data_plugin", "report", "output/smolvlm")
    page = (tmp_path / "output" / "smolvlm" / "vlm_stream" / "report.html").read_text()
    worst = re.findall(r"<h3>[^<]* row (\d+)", page.partition("<h2>The spike")[0])[:10]
    assert len(wrong_rows) == 5
    assert len(wrong_rows & set(map(int, worst))) >= 4
