"""Runs whose stored files and order of rows every later version has to reproduce.

`scripts/record_release.py` runs them with a release installed, and keeps the results in
tests/released/COMMIT.
"""

import json
import random

from tests.support.data import chat, dialogue, photo, tags, write
from tests.support.jobs import HOST, PROBE
from tests.support.warm import run_tool, run_warm

CHECKPOINT_STEP = 3

_PACKING = {"packing": True}
if HOST == "swift":
    _PACKING["external_plugins"] = PROBE / "without_flash_attention.py"

_GROUPED = {"batch": 2, "workers": 1, "settings": {"group_by_length": True}}
_PACKED = {"batch": 2, "ranks": 2, "settings": _PACKING}

# For each release, by its commit: the sizes of each run's datasets, the long part of row 1, and the fields of the job.
# Both releases trimmed a long prompt, and such a row is now skipped. A long answer is cut as it always was.
RUNS = {
    "b6c5c86": {
        "plain": ({"a": 21}, "prompt", {"batch": 2, "accumulation": 2}),
        "mixed": ({"a": 30, "b": 9}, "prompt", {"batch": 2, "ranks": 2, "shares": [0.6, 0.4]}),
        "held_out": ({"a": 20, "b": 12}, "prompt", {"batch": 3, "validation": 0.25}),
        "packed": ({"a": 70}, "prompt", _PACKED),
    },
    "63d496b": {
        "balanced": ({"a": 40}, "answer", {"batch": 2, "accumulation": 2, "ranks": 2}),
        "grouped": ({"a": 24}, "answer", _GROUPED),
        "grouped_long_prompt": ({"a": 24}, "prompt", _GROUPED),
        "packed": ({"a": 70}, "answer", _PACKED),
        "packed_long_prompt": ({"a": 70}, "prompt", _PACKED),
    },
}


def job_fields(release, name, folder, **settings):
    """The datasets of a run, written into `folder`, and the other fields of its job."""
    sizes, long_part, fields = RUNS[release][name]
    datasets = [
        write(folder / f"{source}.jsonl", _rows(folder, source, size, long_part)) for source, size in sizes.items()
    ]
    saving = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": CHECKPOINT_STEP, "save_only_model": False}
    settings = saving | fields.get("settings", {}) | settings
    return datasets, fields | {"length": 256, "options": {"max_bad_fraction": 1}, "settings": settings}


def results_of(job, folder):
    """What the job stores and trains on, by file name, with `folder` spelt as /data."""
    run = run_warm(job).ok()
    report = run_tool(job, "check", "--json", "--ranks", job.ranks)[1]
    files = {
        "vlm_stream_state.json": (run.out / f"checkpoint-{CHECKPOINT_STEP}" / "vlm_stream_state.json").read_text(),
        "steps.json": json.dumps(steps_of(run)),
        "check.json": report,
        **{path.name: path.read_text() for path in (run.out / "vlm_stream").iterdir()},
    }
    return {name: text.replace(str(folder), "/data") for name, text in files.items()}


def steps_of(run):
    """For each split, every batch as its step and its rows."""
    return {split: [[batch["step"], *batch["tags"]] for batch in run.batches(split)] for split in ("train", "eval")}


def _rows(folder, source, size, long_part):
    """Media has relative paths, so that the files have the same bytes wherever they are."""
    photo(folder / "small.png", (56, 84))
    photo(folder / "large.png", (560, 560))
    chance = random.Random(source)
    rows = [dialogue("why " * chance.randrange(1, 30), f"{tag}: so") for tag in tags(source, size)]
    if long_part == "prompt":
        rows[1] = dialogue("Long " * 400, f"{source}-1: so")
    else:
        rows[1] = dialogue("Why?", f"{source}-1: " + "long " * 400)
    rows[2] = chat(f"{source}-2", images=["small.png"])
    rows[4] = chat(f"{source}-4", images=["gone.png"])
    rows[6] = chat(f"{source}-6", images=["large.png"])
    rows[7] = '{"messages": [{"role": "us'
    return rows
