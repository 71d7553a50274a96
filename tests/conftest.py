import itertools
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import xxhash
from hypothesis import HealthCheck, settings

from tools.jobs import FAMILIES, HOST, Job, model_folder
from tools.warm import run_warm

ROOT = Path(__file__).parents[1]

collect_ignore = [host for host in ("llamafactory", "swift") if host != HOST]
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=cache, MODELSCOPE_CACHE=cache, VLM_STREAM_CACHE_DIR=cache)
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")


@pytest.fixture(scope="session")
def models():
    recipe = xxhash.xxh32_hexdigest((ROOT / "tools" / "tiny_models.py").read_bytes())
    folder = ROOT / ".cache" / f"models-{HOST}-{version('transformers')}-{recipe}"
    if not folder.exists():
        draft = folder.with_name(f"{folder.name}.part")
        command = [sys.executable, "-m", "tools.tiny_models", draft, *map(model_folder, FAMILIES)]
        subprocess.run(command, check=True, cwd=ROOT)
        draft.rename(folder)
    return folder


@pytest.fixture
def job(models, tmp_path):
    """Makes jobs, each with an output folder of its own."""
    numbers = itertools.count()

    def make(*datasets, **fields):
        return Job(models, fields.pop("out", None) or tmp_path / f"run{next(numbers)}", list(datasets), **fields)

    return make


@pytest.fixture
def attempt(job):
    """Runs a job in the real host, whether or not it succeeds."""

    def run(*datasets, command_line=False, **fields):
        made = job(*datasets, **fields)
        return made.run() if command_line or made.zero else run_warm(made)

    return run


@pytest.fixture
def train(attempt):
    return lambda *datasets, **fields: attempt(*datasets, **fields).ok()
