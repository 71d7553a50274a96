"""The record of a run, and what `vlm-stream report` finds in that record."""

import itertools
import json
import math
import random
import re

import pytest

from tests.support.data import chat, photo, tags, write, write_parquet, write_shard
from tests.support.letters import dataset_of, rows_file
from vlm_data_plugin import DataLoader
from vlm_data_plugin.cli.main import main
from vlm_data_plugin.loader.step_record import StepRecord, read_record
from vlm_data_plugin.report.training.history import History
from vlm_data_plugin.report.training.outliers import find_spikes, typical_losses, worst_rows
from vlm_data_plugin.rows.component import short_names
from vlm_data_plugin.types import BatchRow


def record_run(out, paths, loss_of, steps, media=0):
    """Each step has one row of each dataset."""
    components, record = dataset_of(paths).components, StepRecord(out / "vlm_stream", 0, 1)
    record.start_after(0)
    for step in range(1, steps + 1):
        rows = [
            BatchRow(number, (step - 1) % len(each.source), 20, media, 10) for number, each in enumerate(components)
        ]
        record.add_rows(step, components, rows, [loss_of(step, row) for row in rows])
    record.flush()
    return out / "vlm_stream"


def test_a_loader_records_each_step_once_and_a_resume_cuts_the_record_back(tmp_path):
    def loader():
        return DataLoader(dataset_of(rows_file(tmp_path, 12), in_process=True), 2, output_dir=tmp_path)

    first = loader()
    next(iter(first))
    batches = list(itertools.islice(first, 2))
    state = first.state_dict()
    list(first)
    second = loader()
    second.load_state_dict(state)
    batches.append(next(iter(second)))
    with (tmp_path / "vlm_stream" / "steps-rank0.jsonl").open("a") as file:
        file.write('{"format":1,"step":4,"rows":[[0,')
    lines = list(read_record(tmp_path / "vlm_stream"))
    assert [(line.step, [f"a-{row.row}" for row in line.rows]) for line in lines] == list(enumerate(batches, 1))


def test_wrong_rows_stand_out_from_a_falling_loss_and_from_a_harder_dataset(tmp_path):
    chance, wrong = random.Random(0), {40, 90, 91, 150, 299}

    def loss_of(step, row):
        usual = (3 * math.exp(-step / 15) + 0.1 + 2 * row.component) + chance.gauss(0, 0.02)
        return usual + 1.5 * (row.component == 0 and row.record in wrong)

    history = History(record_run(tmp_path, [rows_file(tmp_path, 300, name=name) for name in "ab"], loss_of, 300))
    typical = typical_losses(history)
    worst = worst_rows(history, typical)[:5]
    assert (set(history.rows["row"][worst]), set(history.dataset[worst])) == (wrong, {0})
    spikes = find_spikes(history, typical)
    assert {spike.step - 1 for spike in spikes} >= wrong - {40}
    assert all(history.rows["row"][spike.rows[0]] in wrong for spike in spikes)


@pytest.mark.parametrize("save", [write, write_parquet, write_shard])
def test_the_page_has_the_text_and_the_image_of_a_row_whose_loss_was_not_a_number(tmp_path, save):
    rows = [chat(tag, images=[photo(tmp_path / "a.jpg")]) for tag in tags("a", 3)]
    rows[1]["messages"][1]["content"] = "<b>a-1"
    name = {write: "a.jsonl", write_parquet: "a.parquet", write_shard: "a.tar"}[save]
    save(tmp_path / name, rows)
    record_run(tmp_path, [tmp_path / name], lambda step, row: math.nan if row.record == 1 else 1, 3, media=1)
    assert main(["report", str(tmp_path)]) == 0
    (article,) = re.findall("<article.*?</article>", (tmp_path / "vlm_stream" / "report.html").read_text(), re.DOTALL)
    for part in f"{name} row 1", "NaN or infinite", "assistant: &lt;b&gt;a-1", "data:image/jpeg":
        assert part in article


def test_a_report_names_what_it_cannot_read_and_overwrites_no_dataset(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "has no record of training steps" in capsys.readouterr().err
    data = rows_file(tmp_path, 5)
    folder = record_run(tmp_path / "v0-20260101-120000", [data], lambda step, row: 1 + (step == 5), 5)
    assert main(["report", str(tmp_path), "--html", str(data)]) == 2
    data.unlink()
    assert main(["report", str(tmp_path)]) == 0
    assert "cannot be opened" in (folder / "report.html").read_text()
    (folder / "steps-rank1.jsonl").write_text(json.dumps({"format": 2}))
    assert main(["report", str(tmp_path)]) == 2
    assert "newer vlm-data-plugin" in capsys.readouterr().err


def test_a_row_is_not_shown_once_its_file_has_lost_rows(tmp_path):
    folder = record_run(tmp_path, [rows_file(tmp_path, 9)], lambda step, row: 1 + (step == 5), 9)
    for rows, is_shown, note in (9, True, None), (12, True, "has changed since"), (8, False, "has lost rows since"):
        rows_file(tmp_path, rows)
        assert main(["report", str(tmp_path)]) == 0
        page = (folder / "report.html").read_text()
        assert ("assistant: a-4" in page) == is_shown
        assert note in page if note else "since this row" not in page


def test_short_names_are_distinct_and_safe_in_a_metric():
    names = [
        "ocr",
        "/data/chat.jsonl#500",
        "/x/train.jsonl",
        "/y/train.jsonl",
        "s3://bucket/shards/",
        "/z/a.json",
        "/z/a.tar",
    ]
    assert list(short_names(names).values()) == ["ocr", "chat", "x_train", "y_train", "shards", "a_5", "a_6"]
