"""What the log of a run shows, through the hosts' real command lines."""

import re

import pytest

from tests.support.data import chat, tags, write


@pytest.fixture
def one_bad_row(tmp_path):
    rows = [chat(tag, images=[]) for tag in tags("a", 12)]
    rows[8] = chat("a-8", images=["gone.jpg"])
    return write(tmp_path / "a.jsonl", rows)


@pytest.mark.slow_in_swift
def test_a_run_that_stops_ends_with_one_message_and_no_traceback(attempt, one_bad_row):
    fields = {"shuffle": False, "options": {"max_bad_fraction": 0}, "settings": {"disable_tqdm": False}}
    run = attempt(one_bad_row, command_line=True, **fields)
    assert (run.status, run.tags()) == (1, tags("a", 8))
    (message,) = re.findall(r"^\[vlm-stream\] Error: (.*)", run.log, re.S | re.M)
    assert f"{one_bad_row} row 8 (line 9)" in message
    assert "Traceback" not in run.log
    assert "/12 [" in run.log  # the progress bar
    assert [line for line in run.log.split("\n") if "[vlm-stream]" in line[1:]] == []
    assert " -> " not in "".join(re.findall(r"\[vlm-stream\].*", run.log))


@pytest.mark.slow
def test_two_ranks_give_the_message_once_and_torchrun_names_it_as_the_cause(attempt, one_bad_row):
    run = attempt(one_bad_row, ranks=2, command_line=True, options={"overflow": "skp"})
    assert run.status
    assert run.log.count("[vlm-stream] Error: ") == 1
    assert "'skp'" in run.log.partition("Root Cause")[2]
    assert 'vlm_data_plugin/config.py", line' not in run.log


@pytest.mark.slow
def test_the_debug_level_shows_the_traceback(attempt, one_bad_row):
    run = attempt(one_bad_row, command_line=True, options={"max_bad_fraction": 0, "log_level": "debug"})
    assert "vlm_data_plugin.errors.StreamError" in run.log.partition("Traceback")[2]
