"""A resumed run goes on with the rows that the uninterrupted one saw."""

import json
import random
import shutil
import subprocess
import sys

import pytest

from tests.support.data import chat, photo, tags, texts, write
from tests.support.edits import EDITS, FORMATS, MUST_RESUME, edited, record, save
from tests.support.jobs import HOST, IS_SWIFT_3

SAVING = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1, "save_only_model": False}


def resuming(run, step, **settings):
    return {"num_train_epochs": 2, "resume_from_checkpoint": run.out / f"checkpoint-{step}", **settings}


def starting_from(weights):
    return {"adapters" if HOST == "swift" else "adapter_name_or_path": weights}


def rows_after(run, step):
    return [tag for batch in run.batches() if batch["step"] > step for tag in batch["tags"]]


def rows_by_step(run, after=0):
    """Another layout of the same global batch balances a step's rows in another way."""
    return sorted((batch["step"], tag) for batch in run.batches() if batch["step"] > after for tag in batch["tags"])


@pytest.fixture
def data(tmp_path):
    return texts(tmp_path, "a", 6), texts(tmp_path, "b", 4)


def test_from_every_step_with_other_workers_and_accumulation(train, data):
    whole = train(*data, batch=2, accumulation=2, settings=SAVING)
    assert len(whole.tags()) == 20
    for step in range(1, 6):
        batch = [1, 2, 4][step % 3]
        resumed = train(*data, batch=batch, accumulation=4 // batch, workers=step % 4, settings=resuming(whole, step))
        assert rows_by_step(resumed) == rows_by_step(whole, after=step)
        assert resumed.summary()["train"]["rows"] == 20


@pytest.mark.slow_in_swift
@pytest.mark.parametrize("steps", [[2], pytest.param([1, 3, 4, 5], marks=pytest.mark.slow)])
def test_on_another_number_of_ranks(train, data, steps):
    one, two = train(*data, batch=2, accumulation=2, settings=SAVING), train(*data, batch=2, ranks=2, settings=SAVING)
    assert rows_by_step(one) == rows_by_step(two)
    for step in steps:
        rest = rows_by_step(one, after=step)
        assert rows_by_step(train(*data, batch=4, workers=3, settings=resuming(two, step))) == rest
        assert rows_by_step(train(*data, accumulation=2, ranks=2, settings=resuming(one, step))) == rest


def test_skipped_rows_are_not_loaded_and_the_ledger_has_each_line_once(train, tmp_path):
    pictures = [photo(tmp_path / f"{i}.jpg", (700, 700)) for i in range(4)]
    data = write(tmp_path / "a.jsonl", [chat(f"a-{i}", images=[picture]) for i, picture in enumerate(pictures)])
    once = {"num_train_epochs": 1}
    whole = train(data, shuffle=False, length=256, settings=SAVING | once)
    ledger = whole.ledger()
    assert len(ledger) == 4
    for gone in pictures[:2]:
        shutil.move(gone, tmp_path / "elsewhere")
    resumed = train(data, shuffle=False, length=256, out=whole.out, settings=resuming(whole, 2) | once)
    assert resumed.tags()[4:] == ["a-2", "a-3"]
    assert resumed.ledger() == ledger


@pytest.mark.slow_in_swift
def test_a_changed_order_is_refused_unless_the_user_ignores_the_order(train, attempt, tmp_path, data):
    whole = train(*data, batch=4, settings=SAVING)
    seed = attempt(*data, batch=4, settings=resuming(whole, 1, seed=7, data_seed=7))
    batch = attempt(*data, batch=2, settings=resuming(whole, 1))
    write(data[1], [chat(tag) for tag in tags("c", 3)])
    content = attempt(*data, batch=4, settings=resuming(whole, 1))
    for run, cause in (
        (seed, "seed was 42 and is now 7"),
        (batch, "was 4 and is now 2"),
        (content, "had 4 rows and now has 3"),
    ):
        assert run.status
        assert cause in run.log
        assert "set ignore_data_skip" not in run.log
        assert run.batches() == []
    assert "c-0" in train(*data, batch=4, settings=resuming(whole, 1, ignore_data_skip=True)).tags()


def test_a_stock_checkpoint_resumes_with_a_warning(train, data):
    resumed = train(*data, batch=4, settings=resuming(train(*data, batch=4, plugin=False, settings=SAVING), 4))
    assert "was made without this loader" in resumed.log
    assert [batch["step"] for batch in resumed.batches()] == [5, 6]


@pytest.mark.parametrize("ignore_data_skip", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stock_checkpoint_with_a_validation_split_is_refused(train, attempt, data, ignore_data_skip):
    stock = train(
        *data, batch=4, validation=0.2, plugin=False, settings=SAVING | {"eval_strategy": "steps", "eval_steps": 2}
    )
    resumed = attempt(*data, batch=4, validation=0.2, settings=resuming(stock, 2, ignore_data_skip=ignore_data_skip))
    assert resumed.status
    assert "would choose a different validation split" in resumed.log
    assert resumed.batches() == []
    without_split = attempt(*data, batch=4, settings=resuming(stock, 4, ignore_data_skip=ignore_data_skip))
    assert without_split.status
    assert "was made without vlm-stream" in without_split.log
    new_run = attempt(*data, batch=4, validation=0.2, settings=starting_from(stock.out / "checkpoint-2"))
    assert new_run.status
    assert "would use some of those rows for validation" in new_run.log


def test_a_new_run_scores_no_row_that_its_weights_have_trained_on(train, attempt, tmp_path):
    records = list(map(record, tags("a", 20)))
    data = save(tmp_path / "a.jsonl", records)
    first = train(data, batch=4, validation=0.2, settings=SAVING if HOST == "swift" else {})
    weights = starting_from(first.out / "checkpoint-4" if HOST == "swift" else first.out)
    assert set(train(data, batch=4, validation=0.2, settings=weights).tags("eval")) == set(first.tags("eval"))
    second = train(
        texts(tmp_path, "b", 20), batch=4, validation=0.2, settings=weights | (SAVING if HOST == "swift" else {})
    )
    assert second.tags("eval")
    weights = starting_from(second.out / "checkpoint-4" if HOST == "swift" else second.out)
    numbered = [row | {"id": number} for number, row in enumerate(records[::-1])]
    reordered = attempt(save(tmp_path / "renamed.jsonl", numbered), batch=4, validation=0.2, settings=weights)
    assert "would use some of those rows for validation" in reordered.log
    assert reordered.batches() == []


@pytest.mark.parametrize("only_model", [False, *[pytest.param(True, marks=pytest.mark.slow)] * (HOST == "swift")])
def test_the_validation_split_holds_when_the_order_is_ignored(train, tmp_path, only_model):
    whole = train(texts(tmp_path, "a", 20), batch=4, validation=0.2, settings=SAVING)
    settings = resuming(whole, 4, ignore_data_skip=True, seed=7, data_seed=7, resume_only_model=only_model or None)
    resumed = train(texts(tmp_path, "a", 30), batch=8, validation=0.2, settings=settings | {"num_train_epochs": 3})
    assert set(resumed.tags("eval")) == set(whole.tags("eval"))
    assert set(resumed.tags()) == set(tags("a", 30)) - set(whole.tags("eval"))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_after_a_random_edit_a_resume_is_refused_or_trains_no_held_out_record(train, attempt, tmp_path, suffix):
    rng, records, fields = random.Random(suffix), list(map(record, tags("a", 60))), {"batch": 12, "validation": 0.2}
    data = save(tmp_path / f"a.{suffix}", records)
    whole = train(data, settings=SAVING, **fields)
    for edit in rng.sample(EDITS, len(EDITS)):
        save(data, edited(records, [edit, "append"][: rng.randint(1, 2)], rng))
        resumed = attempt(data, settings=resuming(whole, 4, ignore_data_skip=rng.random() < 0.5), **fields)
        if resumed.status:
            assert edit not in MUST_RESUME
            assert "cannot be resumed at the next unseen row" in resumed.log
        else:
            assert len(resumed.tags()) >= 36
            assert not set(resumed.tags()) & set(whole.tags("eval"))


def test_the_summary_is_current_at_each_checkpoint_and_the_ledger_follows_into_a_new_folder(attempt, train, tmp_path):
    data = write(
        tmp_path / "a.jsonl", [chat(tag, images=["gone.png"] * (tag in ("a-1", "a-6"))) for tag in tags("a", 8)]
    )
    fields = {"batch": 2, "shuffle": False, "options": {"max_bad_fraction": 1}}
    killed = attempt(data, settings=SAVING, env={"PROBE_SIGNAL": "KILL 3"}, **fields)
    assert (killed.summary()["train"]["rows"], killed.summary()["train"]["skipped"]) == (4, 1)
    resumed = train(data, settings=resuming(killed, 2, num_train_epochs=1), **fields)
    assert [(line["row"], line["step"]) for line in resumed.ledger()] == [(1, 1), (6, 4)]


@pytest.mark.slow
def test_a_checkpoint_exports_where_the_plugin_is_not_installed(train, models, tmp_path, data):
    checkpoint = train(*data, family="internvl", batch=10, settings=SAVING).out / "checkpoint-2"
    assert not [path for path in checkpoint.iterdir() if b"vlm_data_plugin" in path.read_bytes()]
    if HOST == "llamafactory":
        settings = {
            "model_name_or_path": models / "internvl",
            "adapter_name_or_path": checkpoint,
            "template": "intern_vl",
        }
        settings = json.loads(json.dumps(settings | {"export_dir": tmp_path / "merged"}, default=str))
        export = f"from llamafactory.train.tuner import export_model; export_model({settings})"
    else:
        flags = ["--adapters", str(checkpoint), "--merge_lora", "true", "--output_dir", str(tmp_path / "merged")]
        export = f"from swift.{'llm' if IS_SWIFT_3 else 'pipelines'} import export_main; export_main({flags})"
    uninstall = (
        "import sys; sys.meta_path = [f for f in sys.meta_path if 'vlm_data_plugin' not in f.__module__];"
        "sys.modules.update({name: None for name in sys.modules if name.startswith('vlm_data_plugin')});"
    )
    subprocess.run([sys.executable, "-c", uninstall + export], check=True, cwd=tmp_path)
    assert list((tmp_path / "merged").glob("*.safetensors"))


@pytest.mark.slow_in_swift
def test_a_repaired_and_longer_file_resumes_with_its_new_rows_and_its_validation_rows(train, tmp_path):
    rows = [chat(tag) for tag in tags("a", 20)]
    data = write(tmp_path / "a.jsonl", rows), texts(tmp_path, "b", 10)
    fields = {"batch": 4, "validation": 0.2}
    whole = train(*data, settings=SAVING, **fields)
    write(data[0], [*rows[:5], chat("c-5"), *rows[6:], *map(chat, tags("new", 7))])
    resumed = train(*data, settings=resuming(whole, 2), **fields)

    def repaired(seen):
        return ["c-5" if tag == "a-5" else tag for tag in seen]

    assert sorted(resumed.tags()) == sorted(repaired(rows_after(whole, 2)) + 2 * tags("new", 7))
    assert resumed.tags("eval") == repaired(whole.tags("eval"))
    assert "has gained 7 rows. Each dataset continues" in resumed.log


@pytest.mark.slow_in_swift
def test_bad_rows_save_the_last_finished_step_and_a_repair_goes_on_from_it(attempt, train, tmp_path):
    rows = [chat(tag, images=[str(tmp_path / "late.jpg")] * (8 <= i < 36)) for i, tag in enumerate(tags("a", 60))]
    rows[0] = chat("a-0", images=[photo(tmp_path / "a.jpg")])
    data, fields = write(tmp_path / "a.jsonl", rows), {"ranks": 2, "accumulation": 2, "shuffle": False}
    saving = SAVING | {"num_train_epochs": 1, "save_steps": 1000}
    stopped = attempt(data, settings=saving, **fields)
    assert stopped.status
    assert stopped.batches()[-1]["step"] == 3  # the next would bring the tenth bad row, counting the substitutes
    assert f"Its last finished step is saved in {stopped.out / 'checkpoint-3'}" in stopped.log

    photo(tmp_path / "late.jpg")
    rows[12:16] = ["broken"] * 4  # with those before them, these would stop it again
    write(data, rows)
    resumed = train(data, settings=resuming(stopped, 3, num_train_epochs=1), **fields)
    assert resumed.tags()[4:] == tags("a", 60)[16:]
    assert resumed.summary()["train"]["skipped"] == 8


@pytest.mark.slow_in_swift
def test_a_stop_in_evaluation_saves_the_step_before_it(attempt, tmp_path):
    training = texts(tmp_path, "a", 6)
    held_out = write(tmp_path / "b.jsonl", [chat("b-0"), "broken"])
    settings = {"val_dataset": held_out} if HOST == "swift" else {"dataset": "a", "eval_dataset": "b"}
    settings |= SAVING | {"save_steps": 1000, "eval_strategy": "steps", "eval_steps": 2}
    datasets = [training] if HOST == "swift" else [training, held_out]
    options = {"max_bad_fraction": 0, "in_process": True}  # or a worker would find the row before the evaluation does
    run = attempt(*datasets, ranks=2, settings=settings, options=options)
    assert run.log.count("The run stops at the first bad row") == 2
    assert json.loads((run.out / "checkpoint-2" / "vlm_stream_state.json").read_text())["tally"]["rows"] == 4
    assert (run.out / "checkpoint-2" / "trainer_state.json").exists()


@pytest.mark.skipif(HOST == "swift", reason="it has no slices")
def test_a_slice_can_be_repaired_but_not_moved(train, attempt, tmp_path):
    data, first, second = texts(tmp_path, "a", 8), {"split": "train[:4]"}, {"split": "train[4:]"}
    whole = train(data, batch=2, entries=first, settings=SAVING)
    assert "has changed" in attempt(data, batch=2, entries=second, settings=resuming(whole, 2)).log.splitlines()[-1]
    write(data, map(chat, tags("b", 8)))
    resumed = train(data, batch=2, entries=first, options={"trust_row_order": True}, settings=resuming(whole, 2))
    assert resumed.tags() == [tag.replace("a", "b") for tag in rows_after(whole, 2)]
