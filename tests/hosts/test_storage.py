"""The same rows give the same tensors wherever they are stored, and resume at the same row."""

import shutil
from pathlib import Path

import pytest

from tests.hosts.test_resume import SAVING, resuming
from tests.support.data import chat, photo, tags, write, write_parquet, write_shard
from tests.support.servers import s3_bucket, serving


@pytest.fixture
def rows(tmp_path):
    (folder := tmp_path / "data").mkdir()
    pictures = [[photo(folder / f"{row}-{i}.jpg") for i in range(1 + row % 2)] for row in range(5)]
    rows = [chat(tag, images=images) for tag, images in zip(tags("a", 5), pictures, strict=True)]
    write(folder / "a.jsonl", [{**row, "images": [Path(name).name for name in row["images"]]} for row in rows])
    return rows


@pytest.mark.slow_in_swift
def test_jsonl_parquet_tar_and_s3(train, tmp_path, rows):
    expected = train(tmp_path / "data" / "a.jsonl", settings={"num_train_epochs": 2}).tensors()
    parquet = write_parquet(tmp_path / "a.parquet", rows, row_group_size=2)
    with s3_bucket(tmp_path / "data") as env:
        for data in parquet, write_shard(tmp_path / "a.tar", rows), "s3://data/a.jsonl":
            whole = train(data, env=env, settings=SAVING | {"save_steps": 7})
            assert whole.tensors() == expected
            assert train(data, env=env, settings=resuming(whole, 7)).tensors() == expected[7:]


@pytest.mark.slow_in_swift
def test_a_faltering_server_changes_nothing_and_no_signature_is_shown(train, tmp_path, rows):
    expected = train(tmp_path / "data" / "a.jsonl", shuffle=False).tensors()
    with serving(tmp_path / "data", delay=0.02, faults=["short", "error"]) as server:
        for row in (rows := [*rows, chat("a-5", images=["gone.jpg"])]):
            row["images"] = [f"{server.url}/{Path(name).name}?signature=hunter2" for name in row["images"]]
        run = train(write(tmp_path / "a.jsonl", rows), shuffle=False, env={"NO_PROXY": "127.0.0.1"})
    assert run.tensors()[:5] == expected
    assert [(line["row"], line["media"]) for line in run.ledger()] == [(5, f"{server.url}/gone.jpg")]
    assert "hunter2" not in run.log + str(run.ledger())


@pytest.mark.slow
def test_a_run_whose_files_end_after_1000_steps_saves_and_stops_within_15_steps(attempt, tmp_path):
    first = photo(tmp_path / "0.jpg", (28, 28))
    for number in range(1, 1000):
        shutil.copy(first, tmp_path / f"{number}.jpg")
    rows = [chat(tag, images=[str(tmp_path / f"{number}.jpg")]) for number, tag in enumerate(tags("a", 1300))]
    run = attempt(write(tmp_path / "a.jsonl", rows), shuffle=False, settings=SAVING | {"save_steps": 5000})
    (checkpoint,) = run.out.glob("checkpoint-*")
    assert 1000 <= int(checkpoint.name.removeprefix("checkpoint-")) == len(run.batches()) < 1015
    assert "of the latest" in run.log
