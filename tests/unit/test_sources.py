"""JSON files and their index."""

import json
import multiprocessing
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import write
from vlm_data_plugin.errors import BadRow, StreamError
from vlm_data_plugin.sources import json_file, json_index
from vlm_data_plugin.sources.files import Files
from vlm_data_plugin.storage.cache import Cache

awkward_text = st.text(st.sampled_from('"\\{}[],:\n\r \u2028\u0085é图a'), max_size=8)
values = st.recursive(
    st.none() | st.integers() | awkward_text,
    lambda inner: st.lists(inner) | st.dictionaries(awkward_text, inner),
    max_leaves=6,
)
records = st.lists(st.dictionaries(awkward_text, values, max_size=3), max_size=6)


def opened(path):
    return Files([str(path)], Cache(str(path.parent / "cache")))


def read_all(source):
    return [source.read(row) for row in range(len(source))]


@given(records, st.sampled_from([None, 0, 2, "\t"]), st.integers(4, 40), st.booleans())
def test_an_array_is_read_across_any_chunk_boundary(rows, indent, chunk, escape):
    with tempfile.TemporaryDirectory() as folder, patch.object(json_index, "_CHUNK_BYTES", chunk):
        path = Path(folder, "a.json")
        path.write_text(json.dumps(rows, indent=indent, ensure_ascii=escape), encoding="utf-8")
        assert read_all(opened(path)) == rows


@given(records, st.sampled_from(["\n", "\r\n", "\n\n", "\n  \n"]), st.integers(4, 40), st.booleans())
def test_lines_are_read_across_any_chunk_boundary(rows, newline, chunk, ends_with_newline):
    with tempfile.TemporaryDirectory() as folder, patch.object(json_index, "_CHUNK_BYTES", chunk):
        path = Path(folder, "a.jsonl")
        text = newline.join(json.dumps(row, ensure_ascii=False) for row in rows) + newline * ends_with_newline
        path.write_bytes(text.encode())
        source = opened(path)
        assert read_all(source) == rows
        assert [source.locate(i).line for i in range(len(rows))] == [
            1 + i * newline.count("\n") for i in range(len(rows))
        ]


def test_rows_are_located_within_their_own_file(tmp_path):
    paths = [
        write(tmp_path / "a.jsonl", [{}, {}]),
        write(tmp_path / "b.jsonl", []),
        write(tmp_path / "c.json", [{"x": 1}] * 2),
    ]
    assert str(Files(list(map(str, paths)), Cache(str(tmp_path))).locate(3)) == f"{paths[2]} row 1 (line 5)"


@pytest.mark.parametrize("line", ['{"a": ', "[1]", '"text"', '{"a": ' * 5000])
def test_a_broken_line_spoils_only_itself(tmp_path, line):
    source = opened(write(tmp_path / "a.jsonl", [{"a": 0}, line, {"a": 2}]))
    assert source.read(2) == {"a": 2}
    with pytest.raises(BadRow, match="the record"):
        source.read(1)


@pytest.mark.parametrize("text", ['[{"a": 1},\n{"a": 2', '[{"a": 1},\n{"a": "x}\n]'])
def test_a_broken_array_names_the_file_and_line(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(StreamError, match=r"a\.json is not a whole JSON array: .* line 2"):
        opened(tmp_path / "a.json")


def test_the_index_is_reused_until_the_file_changes(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"a": 1}])
    before = opened(path).fingerprint
    with patch.object(json_file, "write_index", side_effect=AssertionError):
        assert opened(path).fingerprint == before
    changed = opened(write(path, [{"a": 2}]))
    assert (changed.read(0), changed.fingerprint == before) == ({"a": 2}, False)


def count_builds(path):
    with patch.object(json_file, "write_index", wraps=json_index.write_index) as build:
        return len(opened(path)), build.call_count


def test_of_many_ranks_one_builds(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"a": i} for i in range(50_000)])
    with multiprocessing.get_context("fork").Pool(4) as ranks:
        rows, builds = zip(*ranks.map(count_builds, [path] * 4), strict=True)
    assert (set(rows), sum(builds)) == ({50_000}, 1)


def test_a_deleted_cache_or_a_touch_is_harmless_mid_run(tmp_path):
    source = opened(path := write(tmp_path / "a.jsonl", [{"a": 1}]))
    shutil.rmtree(tmp_path / "cache")
    assert source.read(0) == {"a": 1}
    os.utime(path, (0, 0))
    assert source.read(0) == {"a": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, 4), "went from 18 to 4 bytes"),
        (lambda path: write(path.with_name("b"), [{"a": 3}, {"a": 4}]).replace(path), "was rewritten"),
    ],
)
def test_a_file_that_changes_mid_run_is_an_error(tmp_path, change, message):
    source = opened(path := write(tmp_path / "a.jsonl", [{"a": 1}, {"a": 2}]))
    change(path)
    with pytest.raises(StreamError, match=f"a.jsonl {message} during the run"):
        source.read(1)


@pytest.mark.parametrize(
    ("opening", "between", "closing"), [("", "\n", ""), ("\ufeff", "\r\n\r\n", "\r\n"), ("[\n", " ,\n", "\n]\n")]
)
def test_records_that_are_read_together_are_the_records_that_are_read_alone(tmp_path, opening, between, closing):
    records = [{"number": number, "text": "é" * (number % 7)} for number in range(1300)]
    records[700]["text"] = "long" * 3 * 2**20
    texts = [json.dumps(record, ensure_ascii=False) for record in records]
    for number in 3, 511, 800:
        texts[number], records[number] = '{"number": oops}', None
    (tmp_path / "a.json").write_bytes((opening + between.join(texts) + closing).encode())
    source = Files([str(tmp_path / "a.json")], Cache(str(tmp_path / "cache")))
    for rows in range(1300), range(510, 515), range(1299, 1300), range(0):
        assert list(source.annotations(rows)) == records[rows.start : rows.stop]
