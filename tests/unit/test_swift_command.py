"""ms-swift's commands and config files, as users write them."""

import json
import os

import pytest

from vlm_data_plugin import StreamError
from vlm_data_plugin.cli.swift_command import expand_command

CONFIG = {"ENV": {"MAX_PIXELS": 1000, "FPS": 1}, "model": "m", "dataset": ["a", "b#5"], "columns": {"q": "query"}}
FLAGS = ["--model", "m", "--dataset", "a", "b#5", "--columns", '{"q": "query"}']


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    ("words", "command"),
    [
        ("", "sft"),
        ("swift pt", "pt"),
        ("/usr/bin/swift rlhf", "rlhf"),
        ("--rlhf_type=dpo", "rlhf"),
        ("megatron pt", "megatron pt"),
        ("--global_batch_size 8", "megatron sft"),
    ],
)
def test_the_subcommand_is_named_or_follows_from_the_flags(words, command):
    assert expand_command([*words.split(), "--model", "pt"])[0] == command


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_a_config_becomes_flags_and_its_variables_replace_none(tmp_path, name, encoding):
    (tmp_path / name).write_text(json.dumps(CONFIG), encoding)
    words = ["FPS=2", "swift", "sft", str(tmp_path / name), "--model", "other"]
    assert expand_command(words) == ["sft", *FLAGS, "--model", "other"]
    assert (os.environ["MAX_PIXELS"], os.environ["FPS"]) == ("1000", "2")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("megatron export", "export is not part of"),
        ("swift infer", "infer is not part of"),
        ("gone.yaml", "gone.yaml cannot be read"),
    ],
)
def test_what_is_no_such_command_is_refused(words, message):
    with pytest.raises(StreamError, match=message):
        expand_command([*words.split(), "--model", "m"])
