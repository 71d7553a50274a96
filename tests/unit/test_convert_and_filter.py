"""`convert` reads records of any form, and `filter` drops records on purpose."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.data import dialogue, tags, write
from tests.support.letters import BROKEN, dataset_of, flat, rows_file
from tests.unit.test_mix_changes import built, held_out_of, loaders_of, train
from vlm_data_plugin import DataLoader, StreamError

FILTER = """
import json, pathlib
HERE = pathlib.Path(__file__).parent
BLOCKED = json.loads((HERE / "blocked.json").read_text())

def keep(record):
    with open(HERE / "calls", "a") as calls:
        calls.write(".")
    return record["messages"][-1]["content"] not in BLOCKED
"""


def number_of(record):
    return int(record["messages"][-1]["content"].partition("-")[2])


def epoch_of(dataset, **fields):
    with DataLoader(dataset, 2, **fields) as loader:
        return flat(loader)


@pytest.mark.parametrize("pack_length", [None, 64])
def test_dropped_rows_are_no_bad_rows_and_cause_no_repeats(tmp_path, pack_length):
    dataset = dataset_of(rows_file(tmp_path, 3000), pack_length, filter=lambda record: number_of(record) % 30 == 0)
    rows = epoch_of(dataset, output_dir=tmp_path)
    assert sorted(flat(rows) if pack_length else rows) == sorted(tags("a", 3000)[::30])
    assert not (tmp_path / "vlm_stream" / "rows-rank0.jsonl").read_text()


def test_a_broken_record_stays_a_bad_row_and_its_substitute_is_no_dropped_row(tmp_path):
    dataset = dataset_of(rows_file(tmp_path, 90, bad=[50, 60]), filter=lambda record: number_of(record) < 3)
    rows = epoch_of(dataset)
    assert (len(rows), set(rows)) == (5, set(tags("a", 3)))


def test_the_pass_is_cached_until_the_data_the_filter_or_a_file_that_it_reads_changes(tmp_path):
    data, code, blocked = rows_file(tmp_path, 10), tmp_path / "code" / "keep.py", tmp_path / "code" / "blocked.json"
    code.parent.mkdir()
    code.write_text(FILTER)
    calls = code.with_name("calls")

    def rows_and_calls():
        calls.write_text("")
        dataset = dataset_of(data, filter=f"{code}:keep", cache_dir=str(tmp_path / "cache"))
        return len(dataset), len(calls.read_text())

    blocked.write_text('["a-1"]')
    assert [rows_and_calls(), rows_and_calls()] == [(9, 10), (9, 0)]
    blocked.write_text('["a-1", "a-2"]')
    assert [rows_and_calls(), rows_and_calls()] == [(8, 10), (8, 0)]
    code.write_text(FILTER.replace("not in", "in"))
    assert [rows_and_calls(), rows_and_calls()] == [(2, 10), (2, 0)]
    rows_file(tmp_path, 12)
    assert rows_and_calls() == (2, 12)
    code.write_text(f"{FILTER}import os\nos.environ.get('LIMIT')")
    assert [rows_and_calls(), rows_and_calls()] == [(10, 12), (10, 12)]


@pytest.mark.parametrize(
    "code",
    [
        "BLOCKED = {each for path in LISTS.iterdir() for each in read(path)}\nkeep = lambda r: tag(r) not in BLOCKED",
        "keep = (lambda blocked: lambda r: tag(r) not in blocked)(sum(map(read, LISTS.iterdir()), []))",
        "keep = lambda r: tag(r) not in sum(map(read, LISTS.iterdir()), [])",
    ],
    ids=["global", "closure", "while it runs"],
)
def test_a_new_list_of_blocked_rows_is_seen_however_it_is_read(tmp_path, code):
    data, lists = rows_file(tmp_path, 10), tmp_path / "lists"
    lists.mkdir()
    (tmp_path / "keep.py").write_text(
        f"import pathlib, pyarrow.parquet as pq\nLISTS = pathlib.Path({str(lists)!r})\n"
        "read = lambda path: pq.read_table(str(path))['id'].to_pylist()\n"
        f"tag = lambda record: record['messages'][-1]['content']\n{code}"
    )
    for number in range(3):
        pq.write_table(pa.table({"id": [f"a-{number}"]}), lists / f"{number}.parquet")
        assert len(dataset_of(data, filter=f"{tmp_path}/keep.py:keep")) == 9 - number


def test_a_filter_on_parquet_unpacks_no_media(tmp_path):
    rows = [dialogue("?", tag, kept=number % 2, blob=b"x" * 100) for number, tag in enumerate(tags("a", 2500))]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=700)
    dataset = dataset_of(tmp_path / "a.parquet", filter=lambda record: record["kept"] and "blob" not in record)
    assert sorted(epoch_of(dataset)) == sorted(tags("a", 2500)[1::2])


def test_the_split_is_drawn_before_filtering_and_a_filter_may_change_at_a_checkpoint(tmp_path):
    data = rows_file(tmp_path, 120)
    held_out = held_out_of(built([data]))
    before = built([data], filter=lambda record: number_of(record) % 3 > 0)
    assert held_out_of(before) == {row for row in held_out if int(row[2:]) % 3}
    first, state = train(loaders_of(before), 1, 10)
    (loader,) = loaders_of(built([data], filter=lambda record: number_of(record) % 3 == 1), state)
    rest, _ = train([loader], 1)
    assert held_out_of(loader.dataset) == {row for row in held_out if int(row[2:]) % 3 == 1}
    assert sorted(rest) == sorted(set(tags("a", 120)[1::3]) - held_out - set(first))


def test_rows_that_a_new_filter_admits_train_in_the_same_epoch(tmp_path):
    data = rows_file(tmp_path, 90)
    first, state = train(loaders_of(built([data], filter=lambda record: number_of(record) % 3 > 0)), 1, 15)
    rest, _ = train(loaders_of(built([data]), state), 1)
    assert sorted(first + rest) == sorted(set(tags("a", 90)) - held_out_of(built([data])))


def test_convert_serves_one_dataset_and_its_filter_sees_the_stored_record(tmp_path):
    own = write(tmp_path / "own.jsonl", [{"q": "?", "a": "own-0"}, {"other": 1}, {"q": "?", "a": "own-2"}])
    functions = {"convert": lambda record: dialogue(record["q"], record["a"]), "filter": lambda record: "q" in record}
    dataset = dataset_of([rows_file(tmp_path, 2), own], per_dataset={str(own): functions})
    assert sorted(epoch_of(dataset)) == ["a-0", "a-1", "own-0", "own-2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filter": lambda record: record["gone"]}, r"(?s)a\.jsonl row 1 \(line 2\): the filter failed.*KeyError"),
        ({"filter": lambda record: None}, r"a\.jsonl row 1 \(line 2\): the filter returned None"),
        ({"filter": "nowhere.py:keep"}, "The filter nowhere.py:keep cannot be imported"),
        ({"convert": lambda record: record["gone"]}, r"(?s)a\.jsonl row 1 .*convert failed.*KeyError"),
        ({"convert": lambda record: None}, r"row 1 .*convert returned NoneType.* set the option filter"),
    ],
)
def test_a_failing_function_names_the_row_and_the_next_step(tmp_path, options, message):
    with pytest.raises(StreamError, match=message):
        dataset_of(write(tmp_path / "a.jsonl", [BROKEN, dialogue("?", "a-1")]), **options)
