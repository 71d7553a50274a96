"""Tiny models and workloads, made once and kept in the checkout's .cache folder."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import xxhash
from filelock import FileLock

from tests.support.jobs import FAMILIES, HOST, model_folder

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache"


def cached_models() -> Path:
    recipe = xxhash.xxh32_hexdigest(
        (ROOT / "tests" / "support" / "tiny_models.py").read_bytes() + " ".join(FAMILIES).encode()
    )
    folder = CACHE / f"models-{HOST}-{version('transformers')}-{recipe}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = folder.with_name(f"{folder.name}.part")
            _run("tests.support.tiny_models", draft, *map(model_folder, FAMILIES))
            draft.rename(folder)
    return folder


def cached_workload(name: str, rows: int) -> Path:
    folder = CACHE / "workloads"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not any(folder.glob(f"{name}_{rows}.*")):
            _run("tests.support.workloads", folder, f"{name}:{rows}")
            (made,) = folder.glob(f"{name}.*")
            made.rename(made.with_stem(f"{name}_{rows}"))
    return next(folder.glob(f"{name}_{rows}.*"))


def _run(module: str, *arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)], check=True, cwd=ROOT, stdout=subprocess.DEVNULL
    )
