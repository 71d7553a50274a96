"""Records what a release stores, for tests/hosts/test_releases.py. Run it once in each host's environment.

git archive COMMIT vlm_data_plugin | tar --extract --directory FOLDER
PYTHONPATH=FOLDER python -m scripts.record_release
"""

import os
import tempfile
from pathlib import Path

import vlm_data_plugin
from tests.support.cache import ROOT, cached_models
from tests.support.jobs import HOST, Job
from tests.support.releases import RUNS, job_fields, results_of


def main() -> None:
    if Path(vlm_data_plugin.__file__).is_relative_to(ROOT):
        raise SystemExit("This is the checkout's own code. Put the release on PYTHONPATH.")
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    for name in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            datasets, fields = job_fields(name, folder)
            results = results_of(Job(cached_models(), folder / "run", datasets, **fields), folder)
        stored = ROOT / "tests" / "released" / vlm_data_plugin.__version__ / HOST / name
        stored.mkdir(parents=True)
        for file, text in results.items():
            (stored / file).write_text(text)
        print(f"Recorded {stored.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
