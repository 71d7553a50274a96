"""`vlm-stream compare` on the demo datasets that come with LLaMA-Factory's source."""

import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support.cache import CACHE
from tests.support.jobs import HOST
from tests.support.warm import run_tool

pytestmark = pytest.mark.slow

SWIFT = HOST == "swift"
SFT = ["identity", "alpaca_en_demo", "alpaca_zh_demo", "glaive_toolcall_en_demo", "glaive_toolcall_zh_demo"]
SFT += ["mllm_demo", "mllm_video_demo"]
PAIRS = ["dpo_en_demo", "dpo_zh_demo"]
# ms-swift has no reading of `chosen` and `rejected`, so its users register one.
REGISTRATION = """
from swift.dataset import DatasetMeta, MessagesPreprocessor, register_dataset

class Pairs(MessagesPreprocessor):
    def preprocess(self, row):
        row["messages"].append(row.pop("chosen"))
        return super().preprocess(row) | {{"rejected_response": row.pop("rejected")["value"]}}

for path in {paths}:
    register_dataset(DatasetMeta(dataset_path=path, preprocess_func=Pairs()))
"""


@pytest.fixture(scope="module")
def demos():
    folder = CACHE / f"demos-{HOST}"
    if not folder.exists():
        pip = Path(os.environ.get("UV", "uv")).with_name("pip")
        wanted = ["--no-deps", "--no-binary", "llamafactory", "llamafactory==0.9.5"]
        subprocess.run([pip, "download", "--quiet", "--dest", folder, *wanted], check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as source:
            source.extractall(folder, filter="data")
    return folder / "llamafactory-0.9.5" / "data"


CASES = [("sft", SFT, "qwen2_5_vl"), ("dpo", PAIRS, "qwen2_5_vl")]
CASES += [("sft", ["mllm_audio_demo"], "qwen2_audio")] * SWIFT  # LLaMA-Factory reads sound only with FFmpeg


@pytest.mark.parametrize(("stage", "names", "family"), CASES)
def test_the_demos_equal_stock(job, demos, tmp_path, stage, names, family):
    paths = [str(demos / f"{name}.json") for name in names]
    settings = {"dataset": paths} if SWIFT else {"dataset_dir": demos, "dataset": ",".join(names)}
    if SWIFT and stage == "dpo":
        (tmp_path / "pairs.py").write_text(REGISTRATION.format(paths=paths))
        settings["external_plugins"] = tmp_path / "pairs.py"
    env = {"ROOT_IMAGE_DIR": str(demos), "FPS_MAX_FRAMES": "8", "VIDEO_MAX_PIXELS": "50176"}
    status, printed = run_tool(job(stage=stage, family=family, settings=settings, env=env), "compare", "--json")
    report = json.loads(printed)
    assert (status, report["unexplained"], report["splits"]) == (0, [], [])
    assert report["on_purpose"].keys() <= {"long row"}
    assert all(source["rows"]["identical"] + source["rows"]["fitted"] for source in report["sources"])
