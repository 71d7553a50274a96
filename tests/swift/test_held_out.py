"""`swift infer --load_data_args true` scores the rows that were held out, with no help from the plugin."""

import json
import re
import subprocess
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.data import chat, photo, tags, texts, turned, write, write_featured_parquet
from tests.support.jobs import read_lines
from vlm_data_plugin.errors import Outage
from vlm_data_plugin.hosts.swift.held_out import HeldOutWriter, _write_lines

ABSENT = "import sys; sys.modules['vlm_data_plugin'] = None; from swift.cli.infer import infer_main; infer_main()"


@pytest.fixture
def run(train, tmp_path):
    lying = turned(tmp_path / "lying.jpg")
    embedded = write_featured_parquet(tmp_path / "a.parquet", [chat(tag, images=[lying]) for tag in tags("a", 8)])
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        grey = np.asarray(Image.open(photo(tmp_path / "b.png", mode="L")))
        Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
        archive.write(tmp_path / "deep.png", "b.png")
    packed = write(tmp_path / "b.jsonl", [chat(tag, images=["images.zip/b.png"]) for tag in tags("b", 8)])
    return train(
        embedded, packed, texts(tmp_path, "c", 8), validation=0.25, batch=6, settings={"save_strategy": "epoch"}
    )


def test_the_checkpoint_names_the_held_out_rows_and_training_from_it_holds_them_out(run, train, tmp_path):
    (path,) = json.loads((run.out / "checkpoint-3" / "args.json").read_text())["val_dataset"]
    rows = read_lines(Path(path))
    assert [row["messages"][1]["content"].partition(":")[0] for row in rows] == run.tags("eval")[:6]
    saved = [Image.open(rows[number]["images"][0]["path"]) for number in (0, 2)]
    assert saved[0].tobytes() == ImageOps.exif_transpose(Image.open(tmp_path / "lying.jpg")).tobytes()
    assert saved[1].tobytes() == Image.open(tmp_path / "b.png").convert("RGB").tobytes()

    loading = {"adapters": run.out / "checkpoint-3", "load_args": True, "load_data_args": True, "dataset": None}
    again = train(validation=0.25, batch=6, settings=loading)
    assert sorted(again.tags()) == sorted(run.tags())


def test_training_on_without_the_plugin_stops_before_a_held_out_row_trains(run, attempt):
    loading = {"adapters": run.out / "checkpoint-3", "load_args": True, "load_data_args": True, "dataset": None}
    stock = attempt(validation=0.25, batch=6, plugin=False, settings=loading)
    assert stock.status
    assert "vlm-stream must stay on with --load_data_args" in stock.log
    assert stock.batches() == []


@pytest.mark.slow
def test_swift_infer_scores_them_and_no_others(run, job, tmp_path):
    made = job()
    command = [made.bin / "python", "-c", ABSENT, "--adapters", run.out / "checkpoint-3", "--load_data_args", "true"]
    command += ["--max_new_tokens", "1", "--device_map", "cpu", "--result_path", tmp_path / "scored.jsonl"]
    subprocess.run(command, env=made.environment(), cwd=run.out, check=True)
    scored = read_lines(tmp_path / "scored.jsonl")
    names = [re.match(r"\w-\d", row["labels"])[0] for row in scored]
    assert sorted(names) == sorted(run.tags("eval")[:6])
    assert not set(names) & set(run.tags())
    assert sum(bool(row.get("images")) for row in scored) == 4


def test_images_after_many_megabytes_of_text_can_still_be_loaded(tmp_path):
    rows = [chat("a-0") | {"channel": "x" * 10**4}] * 1200 + [chat("a-1", images=[{"bytes": None, "path": "a.jpg"}])]
    assert _write_lines(tmp_path / "a.jsonl", iter(rows)) == 1201
    table = datasets.load_dataset("json", data_files=str(tmp_path / "a.jsonl"), cache_dir=tmp_path, split="train")
    assert sum(bool(images) for images in table["images"]) == 1


def test_an_outage_puts_the_rows_off_until_the_next_checkpoint(tmp_path):
    def records(dataset):
        if is_away:
            raise Outage("The disk is gone")
        yield chat("a-0")

    writer = HeldOutWriter(tmp_path / "held_out.jsonl")
    writer._records = records
    for is_away in True, False:
        writer.write([None])
        assert (tmp_path / "held_out.jsonl").exists() != is_away
