"""`vlm-stream compare` passes what equals stock, names what differs on purpose, and catches the rest."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.cache import ROOT
from tests.support.data import (
    chat,
    clip,
    dialogue,
    photo,
    tags,
    texts,
    turned,
    write,
    write_featured_parquet,
    write_shard,
)
from tests.support.jobs import HOST, IS_LLAMAFACTORY_094, IS_SWIFT_3
from tests.support.warm import run_tool

SWIFT = HOST == "swift"


def wrap(owner, name, wrapper):
    stock = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


def break_the_readers():
    from vlm_data_plugin.sampling.subset import Subset
    from vlm_data_plugin.sources import json_file, parquet_file

    def read(stock, file, row):
        record, name = stock(file, row), Path(file.locate(row).source).stem
        if name in ("altered", "long") and row == 1:
            record["messages"][1]["content"] += " indeed"
        return record | {"images": []} if name == "blind" else record

    wrap(json_file.JsonFile, "read", read)
    wrap(json_file.JsonFile, "__len__", lambda stock, file: stock(file) - file._place.name.endswith("short.jsonl"))
    parquet_file._image_cell = lambda mode, stored: stored
    wrap(Subset, "of", lambda stock, rows, *rest: replace(stock(rows, *rest), start=int(rows == 7)))


def leak_the_held_out_rows():
    from vlm_data_plugin.sampling.subset import Subset

    wrap(Subset, "split", lambda stock, whole, count: (stock(whole, count)[0], whole.sample(count)))


def test_a_fault_in_a_reader_is_caught_and_located(job, tmp_path):
    picture = photo(tmp_path / "a.png")
    data = [
        texts(tmp_path, "altered", 3),
        write(tmp_path / "long.jsonl", [dialogue("Why? " * 400, f"{tag}: so") for tag in tags("a", 2)]),
        write(tmp_path / "blind.jsonl", [chat("a-0", images=[picture])]),
        write_featured_parquet(tmp_path / "lying.parquet", [chat("a-0", images=[turned(tmp_path / "a.jpg", 3)])]),
        texts(tmp_path, "short", 4),
    ]
    status, printed = run_tool(job(*data, length=300), "compare", before=break_the_readers)
    assert status == 1
    lines = printed.partition("Unexplained:\n")[2].splitlines()
    assert "short has 3 rows with the plugin and 4 without" in lines[0].replace(".jsonl", "")
    assert f"{data[0]} row 1 (line 2): input_ids: from token " in lines[1]
    assert "it reads ' indeed<|im_end|>" in lines[1]
    assert f"{data[1]} row 1 (line 2): input_ids" in lines[2]
    assert f"{data[2]} row 0 (line 1): row: stock trains on it, but the plugin skips it" in lines[3]
    assert f"{data[3]} row 0: pixel_values: at [" in lines[4]
    assert "10 rows: 5 identical, 0 fitted, 0 different on purpose, 1 too long, 4 unexplained." in printed
    assert "The splits differ." in printed


@pytest.mark.slow_in_swift
def test_a_split_with_other_rows_is_caught(job, tmp_path):
    data = texts(tmp_path, "a", 7)
    status, printed = run_tool(job(data), "compare", before=break_the_readers)
    assert status == 1
    assert f"{data} row 0 (line 1) is in training 0 time(s) with the plugin and 1 without." in printed
    status, printed = run_tool(job(data, validation=0.3), "compare", "--sample", 1, before=leak_the_held_out_rows)
    assert status == 1
    assert "held-out rows also train" in printed


@pytest.mark.slow_in_swift
def test_deliberate_differences_are_named_and_pass(job, tmp_path):
    Image.fromarray(np.full((64, 96), 40_000, np.uint16)).save(tmp_path / "deep.png")
    picture, video = photo(tmp_path / "a.png"), clip(tmp_path / "a.mpg", 6, rate=25, codec="mpeg2video")
    rows = [
        chat("a-0", images=[picture]),
        chat("a-1", images=[str(tmp_path / "deep.png")]),
        chat("a-2", images=[turned(tmp_path / "a.jpg")]),
        chat("a-3", images=["a.png"]),
        dialogue("What is <|image_pad|>?", "a-4: a token"),
        chat("a-5", images=["gone.png"]),
        chat("a-6", videos=[video]),
    ]
    shard = write_shard(tmp_path / "b.tar", rows[:1])
    made = job(write(tmp_path / "a.jsonl", rows), shard, options={"exif_rotation": "apply"})
    status, printed = run_tool(made, "compare", "--json")
    report = json.loads(printed)
    assert (status, report["unexplained"]) == (0, [])
    expected = {"deep image", "exif rotation", "bad row", "video header"}
    assert {name: found["rows"] for name, found in report["on_purpose"].items()} == dict.fromkeys(expected, 1)
    assert (report["rows"]["identical"], report["rows"]["unusable_in_both"]) == (1, 1)
    assert [source["rows"]["not_compared"] for source in report["sources"]] == [1, 1]
    assert "a.jsonl row 3 (line 4): stock fails: " in report["sources"][0]["first_not_compared"]


def change_a_prompt():
    from vlm_data_plugin.hosts import records

    wrap(
        records,
        "as_text",
        lambda stock, value: stock(value.replace("What", "Who") if isinstance(value, str) else value),
    )


@pytest.mark.slow_in_swift
def test_videos_in_qwen3_vl_are_excused_only_for_what_their_container_can_cause(job, tmp_path):
    plain, odd = clip(tmp_path / "a.mp4"), clip(tmp_path / "a.mpg", 6, rate=25, codec="mpeg2video")
    rows = [chat("a-0", videos=videos) for videos in ([plain], [odd], [plain, clip(tmp_path / "b.mp4", 2, rate=3)])]
    made = job(write(tmp_path / "a.jsonl", rows), family="qwen3_vl", length=8192)
    status, printed = run_tool(made, "compare")
    assert status == 0
    # 0.9.4 spaces all frames alike, so the second video's timestamps are the first one's in any case.
    assert f"(video header: 1{'' if SWIFT or IS_LLAMAFACTORY_094 else ', several videos: 1'})" in printed
    assert "does not match the host" not in (made.out / "log.txt").read_text()
    status, printed = run_tool(made, "compare", before=change_a_prompt)
    assert status == 1
    assert "3 rows: 0 identical, 0 fitted, 0 different on purpose, 3 unexplained." in printed


@pytest.mark.skipif(not SWIFT, reason="it is about ms-swift")
def test_settings_that_change_the_batch_raise_no_false_alarm(job, tmp_path):
    rows = [chat("a-0", images=[photo(tmp_path / "a.png")]) | {"id": 1}, chat("a-1")]
    settings = {"remove_unused_columns": False, "packing": True, "attn_impl": "flash_attn"}
    status, printed = run_tool(job(write(tmp_path / "a.jsonl", rows), settings=settings), "compare")
    assert (status, "2 rows: 2 identical" in printed) == (0, True)


@pytest.mark.skipif(not SWIFT, reason="it is about ms-swift")
def test_pairs_that_differ_only_in_their_images(job, tmp_path):
    pair = chat("a-0", images=[photo(tmp_path / "a.png")])
    rows = [pair | {"rejected_images": [name]} for name in (photo(tmp_path / "b.png"), "b.png")]
    status, printed = run_tool(job(write(tmp_path / "a.jsonl", rows), stage="dpo"), "compare")
    assert (status, "1  identical\n        1  not compared, such as" in printed) == (0, True)


@pytest.mark.skipif(SWIFT, reason="it is about LLaMA-Factory")
def test_a_file_that_stock_takes_for_a_pattern_is_no_fault_of_ours(job, tmp_path):
    texts(tmp_path / "parts", "a", 2)
    status, printed = run_tool(job(write(tmp_path / "parts" / "x[1].jsonl", [chat("x-0")]).parent), "compare")
    assert (status, "3 rows: 3 identical" in printed, "folder files" in printed) == (0, True, True)


@pytest.mark.slow_in_swift
def test_random_splits_are_compared_by_size_and_the_sample_is_for_each_source(job, tmp_path):
    made = job(texts(tmp_path, "a", 30), texts(tmp_path, "b", 11), validation=0.2)
    status, printed = run_tool(made, "compare", "--sample", 2)
    assert status == 0
    assert "8 rows: 8 identical, 0 fitted, 0 different on purpose. The splits agree." in printed


@pytest.mark.slow_in_swift
def test_nothing_to_compare_is_no_proof(job, tmp_path):
    made = job(write_shard(tmp_path / "a.tar", [chat("a-0", images=[photo(tmp_path / "a.png")])]))
    assert run_tool(made, "compare") == (2, "")
    assert "there is nothing to compare" in (made.out / "log.txt").read_text()


@pytest.mark.skipif(not IS_SWIFT_3, reason="ms-swift 4.0 needs the older libraries of this environment")
def test_compare_runs_on_a_version_between_those_that_are_tested(job, tmp_path):
    install = [ROOT / ".envs/uv/bin/uv", "pip", "install", "--python", sys.executable, "--no-deps", "ms-swift==4.0.0"]
    subprocess.run([*install, "--quiet", "--target", tmp_path / "packages"], check=True)
    made = job(write(tmp_path / "a.jsonl", [chat("a-0", images=[photo(tmp_path / "a.jpg")])]))
    env = made.environment() | {"PYTHONPATH": str(tmp_path / "packages")}
    command = [made.bin / "vlm-stream", *made.tool_arguments("compare")]
    assert "1 identical" in subprocess.check_output(command, env=env, cwd=tmp_path, text=True)
