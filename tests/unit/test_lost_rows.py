"""Each dataset is judged by its own lost rows."""

import itertools
import json

import pytest

from tests.support.data import dialogue, tags, write
from tests.support.letters import dataset_of, flat, rows_file
from vlm_data_plugin import DataLoader, StreamError


def with_long_rows(folder, count, long, name="b"):
    rows = [dialogue("?" * (99 if i in long else 1), tag) for i, tag in enumerate(tags(name, count))]
    return write(folder / f"{name}.jsonl", rows)


def epoch(paths, folder=None, **options):
    return flat(DataLoader(dataset_of(paths, **options), 10, workers=1, output_dir=folder))


def test_a_small_dataset_with_many_bad_rows_stops_a_mixture_unless_it_has_its_own_allowance(tmp_path):
    paths = [rows_file(tmp_path, 2000), rows_file(tmp_path, 60, bad=range(0, 60, 2), name="b")]
    with pytest.raises(StreamError, match=r"drawn from \S+b\.jsonl \(\d+%\) were unusable"):
        epoch(paths)
    seen = epoch(paths, per_dataset={str(paths[1]): {"max_bad_fraction": 0.7}})
    assert sorted(tag for tag in seen if tag[0] == "a") == sorted(tags("a", 2000))
    assert {tag for tag in seen if tag[0] == "b"} == set(tags("b", 60)[1::2])


@pytest.mark.parametrize(("every", "stops"), [(5, False), (3, True)])
def test_a_run_stops_when_over_a_quarter_of_a_dataset_is_too_long(tmp_path, every, stops):
    path = with_long_rows(tmp_path, 600, range(0, 600, every))
    if stops:
        with pytest.raises(StreamError, match=r"over a quarter .* set the length limit to 104\."):
            epoch(path)
    else:
        assert len(set(epoch(path))) == 480


@pytest.mark.parametrize("options", [{"overflow": "skip"}, {"max_bad_fraction": 0.3}], ids=str)
def test_a_user_who_accepts_the_loss_is_told_how_often_the_other_rows_repeat(tmp_path, caplog, options):
    assert len(set(epoch(with_long_rows(tmp_path, 200, range(0, 200, 2)), **options))) == 100
    (warning,) = (message for message in caplog.messages if "each remaining row trains about" in message)
    assert "b.jsonl" in warning


def test_rows_that_are_drawn_as_substitutes_count_too(tmp_path):
    loader = DataLoader(dataset_of(with_long_rows(tmp_path, 600, range(100, 600))), 1, workers=1)
    with pytest.raises(StreamError, match="skipped for their length"):
        list(itertools.islice(loader, 9))  # it takes ten lost rows to stop a run


@pytest.mark.parametrize("fault", ["broken", dialogue("?" * 99, "b")], ids=["broken", "too long"])
def test_no_other_dataset_stands_in_for_one_that_has_no_usable_row(tmp_path, fault):
    paths = [rows_file(tmp_path, 600), write(tmp_path / "b.jsonl", [fault] * 5)]
    with pytest.raises(StreamError, match=r"No usable row was found to take its place, .* from \S+b\.jsonl"):
        epoch(paths, overflow="skip")


def test_the_summary_counts_each_dataset(tmp_path):
    paths = [rows_file(tmp_path, 100), with_long_rows(tmp_path, 20, [3, 4])]
    epoch(paths, tmp_path)
    counts = json.loads((tmp_path / "vlm_stream" / "summary.json").read_text())["train"]["datasets"]
    assert [(counts[str(path)]["rows"], counts[str(path)]["skipped"]) for path in paths] == [(100, 0), (20, 2)]
