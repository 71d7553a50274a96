"""Every way of storing the same rows gives the same batches."""

import json
import os

import pytest

from tests.support.data import chat, photo, tags, texts, write
from tests.support.jobs import HOST

ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}


@pytest.fixture
def rows(tmp_path):
    return [chat(tag, images=[photo(tmp_path / f"{tag}.png")]) for tag in tags("a", 4)]


@pytest.mark.slow_in_swift
def test_an_array_and_a_folder_equal_jsonl(train, tmp_path, rows):
    write(tmp_path / "folder" / "0.jsonl", rows[:1])
    write(tmp_path / "folder" / "1.jsonl", rows[1:])
    (tmp_path / "folder" / "notes.md").write_text("A stray file.")
    expected = train(write(tmp_path / "a.jsonl", rows), shuffle=False).tensors()
    for data in write(tmp_path / "a.json", rows), tmp_path / "folder":
        assert train(data, shuffle=False).tensors() == expected


def test_csv_goes_through_the_hosts_table(train, tmp_path):
    data = tmp_path / "a.csv"
    data.write_text("instruction,input,output\n" + "".join(f"Say,it,{tag}: said\n" for tag in tags("a", 3)))
    entries = {"formatting": "alpaca", "columns": ALPACA}
    ours, stock = (train(data, shuffle=False, entries=entries, plugin=plugin) for plugin in (True, False))
    assert ours.tags() == tags("a", 3)
    assert ours.tensors() == stock.tensors()


def test_relative_media_paths_and_read_only_data(train, tmp_path):
    folder = tmp_path / "data"
    data = write(folder / "a.jsonl", [chat("a-0", images=["x.jpg"])])
    photo(folder / "x.jpg")
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.iterdir()]}
    os.chmod(folder, 0o555)
    root = {"settings": {"media_dir": folder}} if HOST == "llamafactory" else {"env": {"ROOT_IMAGE_DIR": str(folder)}}
    assert train(data, **root).tags() == ["a-0"]
    assert before == {path: path.stat().st_mtime_ns for path in [folder, *folder.iterdir()]}


def test_a_wrong_media_folder_is_reported_before_training(attempt, tmp_path):
    data = write(tmp_path / "a.jsonl", [chat(tag, images=[f"pictures/{tag}.jpg"]) for tag in tags("a", 50)])
    run = attempt(data)
    assert run.status
    assert f"{data} row " in run.log
    assert f"Tried {run.out}/pictures/a-" in run.log
    assert ("media_dir" if HOST == "llamafactory" else "ROOT_IMAGE_DIR") in run.log.splitlines()[-1]
    assert run.batches() == []


def test_an_empty_file_is_an_error_that_names_it(attempt, tmp_path):
    run = attempt(texts(tmp_path, "nothing", 0))
    assert run.status
    assert "No rows are left" in run.log
    assert "nothing" in run.log.splitlines()[-1]


TOOLS = json.dumps([{"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}])
CALL = '{"name": "look", "arguments": {}}'
TURNS = [("human", "<image>Look."), ("function_call", CALL), ("observation", "A cat."), ("gpt", "a-0: a cat")]
SHAREGPT = {"role_tag": "from", "content_tag": "value", "user_tag": "human", "assistant_tag": "gpt"}
SHAREGPT |= {"function_tag": "function_call", "observation_tag": "observation"}
FORMATS = {
    "alpaca": (
        {
            "instruction": "<image>Say",
            "input": "it",
            "output": "a-0: said",
            "system": "Be brief.",
            "history": [["Hi", "Ho"]],
        },
        {"formatting": "alpaca", "columns": {**ALPACA, "system": "system", "history": "history", "images": "images"}},
        None,
    ),
    "sharegpt with tools": (
        {
            "conversations": [{"from": role, "value": text} for role, text in TURNS],
            "tools": TOOLS,
            "system": "Be kind.",
        },
        {
            "columns": {"messages": "conversations", "tools": "tools", "system": "system", "images": "images"},
            "tags": SHAREGPT,
        },
        None,
    ),
    "openai": (
        {"messages": [{"role": "system", "content": "Be kind."}, *chat("a-0", images=[0])["messages"]]},
        {"formatting": "openai"},
        None,
    ),
    "column map": (
        {"ask": "<image>Say it", "reply": "a-0: said"},
        {"formatting": "alpaca", "columns": {"prompt": "ask", "query": None, "response": "reply", "images": "images"}},
        json.dumps({"ask": "query", "reply": "response"}),
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_row_formats_equal_stock(train, tmp_path, name):
    record, entries, columns = FORMATS[name]
    data = write(tmp_path / "a.jsonl", [{**record, "images": [photo(tmp_path / "a.jpg")]}])
    settings = {"columns": columns} if HOST == "swift" else {}
    ours, stock = (train(data, entries=entries, settings=settings, plugin=plugin) for plugin in (True, False))
    assert ours.tags() == ["a-0"]
    assert ours.tensors() == stock.tensors()
