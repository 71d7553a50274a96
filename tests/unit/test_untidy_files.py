"""Annotation files as users save them give the rows of a clean file, or a message that names the cause."""

import gzip
import json
from unittest.mock import patch

import pyarrow as pa
import pytest

from tests.support.data import write
from tests.support.fuzzing import fuzz
from tests.unit.test_sources import opened, read_all
from vlm_data_plugin.errors import BadRow, StreamError
from vlm_data_plugin.sources import json_file, json_index
from vlm_data_plugin.sources.files import files_at

ROWS = [
    {"text": '图片里有什么 ["{\\', "n": 1},
    {"text": "一只猫\u2028在睡觉\u0085", "n": "one"},
    {"text": "这是第三行", "n": None},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=4)
SAVED = {
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian with no mark": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("text", [LINES, ARRAY, "\n".join(json.dumps(row, indent=2) for row in ROWS)])
@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", ["a.JSON", "a.jsonl.gz"])
def test_the_content_decides_and_not_the_name(tmp_path, text, form, name):
    (tmp_path / name).write_bytes(SAVED[form](text))
    assert files_at(str(tmp_path)) == [str(tmp_path / name)]
    assert read_all(opened(tmp_path / name)) == ROWS


@pytest.mark.parametrize("text", [LINES, "{}\n" * 20 + LINES, ARRAY])
@pytest.mark.parametrize("encoding", ["gbk", "big5hkscs", "shift_jis"])
@pytest.mark.parametrize("chunk_bytes", [2**20, 50])
def test_a_legacy_encoding_is_refused_with_its_remedy(tmp_path, monkeypatch, text, encoding, chunk_bytes):
    monkeypatch.setattr(json_index, "_CHUNK_BYTES", chunk_bytes)
    (tmp_path / "a.json").write_bytes(text.encode(encoding, "ignore"))
    with pytest.raises((BadRow, StreamError), match="is not UTF-8") as caught:
        read_all(opened(tmp_path / "a.json"))
    assert "`iconv -f GB18030 -t UTF-8 old.jsonl > new.jsonl`" in str(caught.value)


def test_a_stray_byte_spoils_only_its_row(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES.encode() * 9 + b'{"text": "\xff"}\n')
    source = opened(tmp_path / "a.jsonl")
    assert source.read(26) == ROWS[2]
    with pytest.raises(BadRow, match=r"byte 10 of the record is not UTF-8.*iconv"):
        source.read(27)


def test_a_cut_gzip_file_is_named(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode())[:-20])
    with pytest.raises(StreamError, match=r"a\.jsonl\.gz is damaged or cut off"):
        opened(tmp_path / "a.jsonl.gz")


def test_stray_files_in_a_folder_give_no_rows(tmp_path):
    for name in ".DS_Store", "._a.jsonl", "README.md", "dataset_info.json", "cat.jpg", "images.tar", "a.jsonl.bak":
        (tmp_path / name).write_text("{}")
    data = write(tmp_path / "a.jsonl", ROWS)
    assert files_at(str(tmp_path)) == [str(data)]


def test_a_record_over_the_limit_is_refused_unread(tmp_path):
    source = opened(write(tmp_path / "a.jsonl", [{"text": "x" * 10**4}, ROWS[0]]))
    with patch.object(json_file, "MOST_RECORD_BYTES", 1000):
        assert source.read(1) == ROWS[0]
        with pytest.raises(BadRow, match="over the limit"):
            source.read(0)


@pytest.mark.slow
def test_an_array_over_4_gib(tmp_path):
    with (tmp_path / "a.json").open("w") as file:
        file.write("[")
        file.writelines(f'{{"n": {number}, "text": "{"x" * 2**20}"}},\n' for number in range(4100))
        file.write('{"n": "last"}]')
    source = opened(tmp_path / "a.json")
    assert [source.read(row)["n"] for row in (0, 2050, 4099, 4100)] == [0, 2050, 4099, "last"]
    (tmp_path / "a.json").unlink()


def test_a_short_spell_of_fuzzing():
    assert fuzz(seconds=2)


@pytest.mark.parametrize(
    ("rows", "others"),
    [
        (["0.tar", "1.tar"], ["0_stats.json", "_info.json", "_index.parquet", "sizes.json"]),
        (["_part1.jsonl", "a.jsonl"], ["images.tar", "images_stats.json"]),
        (["_part1.jsonl", "state.json", "x_stats.json"], ["~$a.json", "dataset_dict.json"]),
    ],
)
def test_sidecars_stay_out_only_next_to_tar_files(tmp_path, rows, others):
    for name in rows + others:
        (tmp_path / name).touch()
    assert files_at(str(tmp_path)) == [str(tmp_path / name) for name in rows]
