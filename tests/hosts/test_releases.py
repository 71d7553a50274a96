"""What a release stored opens in this version. The files in tests/released were written by that release."""

import json
import shutil
from pathlib import Path

from tests.data import chat, dialogue, tags, write
from tests.hosts.test_resume import SAVING, resuming
from tools.jobs import read_lines

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0" / "fitted"
SETTINGS = {"length": 128, "batch": 2, "options": {"max_bad_fraction": 1}}


def rows():
    made = [chat(tag) for tag in tags("a", 8)]
    made[1] = dialogue("Long " * 300, "a-1: so")
    made[4] = chat("a-4", images=["gone.jpg"])
    return made


def test_a_checkpoint_and_its_ledger_resume_with_the_same_rows(train, tmp_path):
    data = write(tmp_path / "a.jsonl", rows())
    run = train(data, settings=SAVING, **SETTINGS)  # for the weights
    shutil.copy(RELEASED / "vlm_stream_state.json", run.out / "checkpoint-5")
    shutil.copy(RELEASED / "rows-rank0.jsonl", run.out / "vlm_stream")
    (run.out / "rank0.jsonl").unlink()
    resumed = train(data, out=run.out, settings=resuming(run, 5), **SETTINGS)

    assert resumed.tags() == json.loads((RELEASED / "rows.json").read_text())[10:]
    stored = read_lines(RELEASED / "rows-rank0.jsonl")
    kept = [line for line in stored if line["step"] <= 5]
    assert resumed.ledger()[: len(kept)] == kept
    again = [line for line in resumed.ledger() if "substitute_for" not in line]
    for name in "row", "line", "action", "reason", "epoch", "step", "format":
        assert [line[name] for line in again] == [line[name] for line in stored]
    assert (resumed.summary()["train"]["rows"], resumed.summary()["train"]["skipped"]) == (16, 2)
