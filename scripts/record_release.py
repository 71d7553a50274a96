"""Records what a release stores, for the tests that open it. Run it once in each host's environment.

git archive COMMIT vlm_data_plugin | tar --extract --directory FOLDER
PYTHONPATH=FOLDER:. python scripts/record_release.py COMMIT

The runs of a release are listed under its commit in tests/support/releases.py.
"""

import json
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import vlm_data_plugin
from tests.support.cache import ROOT, cached_models
from tests.support.jobs import HOST, Job
from tests.support.letters import batches_until, released_loader
from tests.support.releases import CHECKPOINT_STEP, RUNS, job_fields, results_of


def main(release: str) -> None:
    if Path(vlm_data_plugin.__file__).is_relative_to(ROOT):
        raise SystemExit("This is the checkout's own code. Put the release on PYTHONPATH.")
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    stored = ROOT / "tests" / "released" / release
    for name in RUNS[release]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            datasets, fields = job_fields(release, name, folder)
            _store(stored / HOST / name, results_of(Job(cached_models(), folder / "run", datasets, **fields), folder))
    _store(stored / "dataloader", {"rows.json": _dataloader_run(None), "packs.json": _dataloader_run(64)})


def _dataloader_run(pack_length: int | None) -> str:
    """Returns the batches of two epochs, and the state after the first few of them, as JSON."""
    batches = []
    with tempfile.TemporaryDirectory() as scratch, released_loader(Path(scratch), pack_length) as loader:
        for batch in batches_until(loader, 2):
            batches.append(batch)
            if len(batches) == CHECKPOINT_STEP:
                state = loader.state_dict()
        return json.dumps({"state": state, "batches": batches}).replace(scratch, "/data")


def _store(folder: Path, files: Mapping[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    print(f"Recorded {folder.relative_to(ROOT)}")


if __name__ == "__main__":
    main(sys.argv[1])
