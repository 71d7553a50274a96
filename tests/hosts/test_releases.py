"""What a release stored opens in this version. The files in tests/released were written by that release."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from tests.hosts.test_resume import SAVING, resuming
from tests.support.data import chat, dialogue, photo, tags, texts, write
from tests.support.jobs import HOST, read_lines
from tests.support.releases import CHECKPOINT_STEP, RUNS, job_fields, results_of, steps_of
from tests.support.warm import run_warm

STORED = Path(__file__).parents[1] / "released" / "b6c5c86"
RELEASED = STORED / "fitted"
SETTINGS = {"length": 128, "batch": 2, "options": {"max_bad_fraction": 1}}


def rows():
    made = [chat(tag) for tag in tags("a", 8)]
    made[1] = dialogue("Long " * 300, "a-1: so")  # the release trimmed this prompt, and the row is now skipped
    made[4] = chat("a-4", images=["gone.jpg"])
    return made


def test_a_checkpoint_and_its_ledger_resume_with_the_same_rows(train, tmp_path):
    data = write(tmp_path / "a.jsonl", rows())
    run = train(data, settings=SAVING, **SETTINGS)  # for the weights
    shutil.copy(RELEASED / "vlm_stream_state.json", run.out / "checkpoint-5")
    shutil.copy(RELEASED / "rows-rank0.jsonl", run.out / "vlm_stream")
    (run.out / "rank0.jsonl").unlink()
    resumed = train(data, out=run.out, settings=resuming(run, 5), **SETTINGS)

    then = json.loads((RELEASED / "rows.json").read_text())[10:]
    assert [now for now, tag in zip(resumed.tags(), then, strict=True) if tag != "a-1"] == [
        t for t in then if t != "a-1"
    ]
    stored = read_lines(RELEASED / "rows-rank0.jsonl")
    kept = [line for line in stored if line["step"] <= 5]
    assert resumed.ledger()[: len(kept)] == kept
    again = [line for line in resumed.ledger() if "substitute_for" not in line]
    for name in "row", "line", "epoch", "step", "format":
        assert [line[name] for line in again] == [line[name] for line in stored]
    assert (resumed.summary()["train"]["rows"], resumed.summary()["train"]["skipped"]) == (16, 3)


def plain(folder):
    return texts(folder, "a", 20), {}


def pictures(folder):
    rows = [{"file_name": f"{tag}.png", "question": "What?", "answer": f"{tag}: so"} for tag in tags("a", 20)]
    path = write(folder / "pictures" / "metadata.jsonl", rows)
    for row in rows:
        photo(path.with_name(row["file_name"]))
    return path.parent, {}


def parts(folder):
    texts(folder / "parts", "a", 20)
    return write(folder / "parts" / "_b.jsonl", [chat(tag) for tag in tags("b", 10)]).parent, {}


def sliced(folder):
    return texts(folder, "a", 20), {"split": "train[:75%]"}


def resumed_from_the_release(train, tmp_path, make, **settings):
    """What the release trained on after step 3, and the run that goes on from there now."""
    data, entries = make(tmp_path)
    fields = {"batch": 2, "validation": 0.2, "entries": entries}
    run = train(data, settings=SAVING, **fields)  # for the weights
    shutil.copy(STORED / make.__name__ / "vlm_stream_state.json", run.out / "checkpoint-3")
    resumed = train(data, settings=resuming(run, 3, **settings), **fields)
    return json.loads((STORED / make.__name__ / "rows.json").read_text()), run, resumed


@pytest.mark.parametrize("make", [plain, pictures] if HOST == "swift" else [plain])
@pytest.mark.slow_in_swift
def test_the_order_and_the_validation_rows_are_kept_whatever_the_reader(train, tmp_path, make):
    then, _, resumed = resumed_from_the_release(train, tmp_path, make)
    assert resumed.tags() == then["train"][6:]
    assert resumed.tags("eval")[:4] == then["eval"]
    assert ("the trainer now loads it" in resumed.log) == (make is pictures)
    assert "The order is new" not in resumed.log


CORRECTIONS = [(parts, "_b.jsonl is now read")]
CORRECTIONS += [(sliced, "train[:75%] is now obeyed, which leaves 15 of 20 rows")] * (HOST == "llamafactory")


@pytest.mark.parametrize(("make", "change"), CORRECTIONS)
@pytest.mark.slow_in_swift
def test_data_that_is_now_read_otherwise_keeps_the_rows_and_the_split_of_its_run(train, tmp_path, make, change):
    """The corrected data would be split anew, and rows that were held out would train."""
    then, _, resumed = resumed_from_the_release(train, tmp_path, make, **SAVING)
    assert resumed.tags() == then["train"][6:]
    assert resumed.tags("eval")[:4] == then["eval"]
    assert change in resumed.log
    data, entries = make(tmp_path)
    again = train(data, settings=resuming(resumed, 5), batch=2, validation=0.2, entries=entries)
    assert again.tags() == then["train"][10:]


@pytest.mark.parametrize(("make", "change"), CORRECTIONS)
@pytest.mark.slow_in_swift
def test_without_a_split_corrected_data_resumes_at_the_same_step_and_says_what_changed(train, tmp_path, make, change):
    data, entries = make(tmp_path)
    run = train(data, settings=SAVING, batch=2, entries=entries)
    state = json.loads((STORED / make.__name__ / "vlm_stream_state.json").read_text())
    state["order"] |= {"selection": [[20, 0, 20, 20, None, 1, 0]], "mixing": [[20]]}
    (run.out / "checkpoint-3" / "vlm_stream_state.json").write_text(json.dumps(state))
    resumed = train(data, settings=resuming(run, 3), batch=2, entries=entries)
    assert resumed.tags() == run.tags()[6:]
    (warning,) = [line for line in resumed.log.splitlines() if "read the data differently" in line]
    assert change in warning


@pytest.mark.slow_in_swift
def test_the_same_change_under_a_checkpoint_of_this_version_counts_as_added_rows(train, tmp_path):
    run = train(texts(tmp_path / "parts", "a", 20).parent, batch=2, settings=SAVING)
    resumed = train(parts(tmp_path)[0], batch=2, settings=resuming(run, 3))
    assert Counter(run.tags()[:6] + resumed.tags()) == Counter(2 * [*tags("a", 20), *tags("b", 10)])
    assert "has gained 10 rows" in resumed.log


# A fitted row may come out a token longer or shorter in another version.
AFTER_FITTING = ("tokens", "tokens_after", "share_of_tokens")


def has_all_of(now, then, name=""):
    """Whether all that was stored is still there. A later version may add keys."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and has_all_of(now[key], then[key], key) for key in then)
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(has_all_of, now, then))
    if name == "scale":  # it was judged by the tokens alone
        return now == pytest.approx(then, abs=0.02)
    return now == (pytest.approx(then, rel=0.005) if then and name in AFTER_FITTING else then)


def parsed(name, text):
    """Without what counts a substitute that was itself fitted, which version 0.1.0 failed to note."""
    text = text.replace("text trimmed", "answer cut")
    if name.endswith(".jsonl"):
        return [line for line in map(json.loads, text.splitlines()) if "substitute_for" not in line]
    content = json.loads(text)
    counts = {"summary.json": "train", "vlm_stream_state.json": "tally"}.get(name)
    if name == "vlm_stream_state.json":  # two version numbers have gone up, and other hashes replace the landmarks
        content = {key: value for key, value in content.items() if key not in ("format", "readers", "landmarks")}
        content["order"]["selection"] = [fields[:7] for fields in content["order"]["selection"]]
    if counts:
        del content[counts]["fitted"], content[counts]["reasons"]["fitted"]
    return content


def rows_with_their_steps(batches):
    return sorted((step, row) for step, *rows in batches for row in rows)


def runs_with_a_long(part):
    return [(release, name) for release in RUNS for name in RUNS[release] if RUNS[release][name][1] == part]


def stored_by(release, name):
    return {
        path.name: parsed(path.name, path.read_text()) for path in (STORED.parent / release / HOST / name).iterdir()
    }


def whole_and_resumed(job, folder, release, name):
    """Returns the files of a new run, and the run that resumes the release's checkpoint with that run's weights."""
    settings = {}
    if (release, name) == ("b6c5c86", "packed"):  # a new run has such full packs only if it is counted in steps
        settings["max_steps"] = stored_by(release, name)["steps.json"]["train"][-1][0]
    datasets, fields = job_fields(release, name, folder, **settings)
    if release == "b6c5c86":  # which did not balance. The resumed run does, and so moves rows within their step
        fields["options"]["balance"] = "none"
    whole = job(*datasets, out=folder / "run", **fields)
    results = {file: parsed(file, text) for file, text in results_of(whole, folder).items()}

    checkpoint = whole.out / f"checkpoint-{CHECKPOINT_STEP}"
    shutil.copy(STORED.parent / release / HOST / name / "vlm_stream_state.json", checkpoint)
    datasets, fields = job_fields(release, name, folder, resume_from_checkpoint=str(checkpoint))
    return results, run_warm(job(*datasets, **fields)).ok()


def after_the_checkpoint(batches):
    return [batch for batch in batches if batch[0] > CHECKPOINT_STEP]


@pytest.mark.parametrize(("release", "name"), runs_with_a_long("answer"))
@pytest.mark.slow_in_swift
def test_a_run_of_the_release_gives_the_same_steps_and_files_and_resumes(job, tmp_path, release, name):
    stored, (results, resumed) = stored_by(release, name), whole_and_resumed(job, tmp_path, release, name)
    steps, then = results.pop("steps.json"), stored.pop("steps.json")
    assert steps["eval"] == then["eval"]
    assert rows_with_their_steps(steps["train"]) == rows_with_their_steps(then["train"])
    assert name == "balanced" or steps == then  # balancing may move rows within their step
    del stored["check.json"]["useful_share"]
    for files in results, stored:  # so a ledger line may be in the file of another rank
        lines = [line for name in list(files) if name.startswith("rows-") for line in files.pop(name)]
        files["ledger"] = sorted(lines, key=lambda line: (line["step"], line["row"]))
    for file in stored:
        assert has_all_of(results[file], stored[file]), f"{file} was {stored[file]} and is {results[file]}"
    assert steps_of(resumed)["train"] == after_the_checkpoint(steps["train"])
    assert has_all_of(resumed.summary()["train"], stored["summary.json"]["train"])


@pytest.mark.parametrize(("release", "name"), runs_with_a_long("prompt"))
@pytest.mark.slow_in_swift
def test_a_row_that_is_now_skipped_changes_no_other_row_of_a_resumed_run(job, tmp_path, release, name):
    """Row 1 of each dataset had its prompt trimmed. Now a substitute takes its place, or its pack lacks it."""
    stored, (results, resumed) = stored_by(release, name), whole_and_resumed(job, tmp_path, release, name)
    then = stored["steps.json"]["train"]
    for ours, theirs in (
        (results["steps.json"]["train"], then),
        (steps_of(resumed)["train"], after_the_checkpoint(then)),
    ):
        if "packed" in name or "grouped" in name:  # rows may move to other steps
            ours, theirs = ([[0, *batch[1:]] for batch in batches] for batches in (ours, theirs))
        now, before = Counter(rows_with_their_steps(ours)), Counter(rows_with_their_steps(theirs))
        lost, new = before - now, now - before
        assert {tag for _, tag in lost} <= {"a-1", "b-1"}
        if "packed" not in name:
            assert Counter(step for step, _ in new.elements()) == Counter(step for step, _ in lost.elements())
        elif release != "b6c5c86":  # whose run is counted in steps, and so reaches some rows of a further epoch
            assert not new
