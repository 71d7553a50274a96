"""Generated rows of every format, in every kind of storage, against stock."""

import json

import pytest

from tests.formats import PAIRS, SFT, STORAGES, SWIFT, write_datasets
from tools.warm import run_tool


@pytest.mark.parametrize("rows_each", [4, pytest.param(64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("formats", [SFT, PAIRS], ids=["sft", "pairs"])
def test_no_row_differs_from_stock_without_a_reason(job, tmp_path, formats, rows_each):
    fields = write_datasets(tmp_path / "data", formats, rows_each, seed=rows_each)
    status, printed = run_tool(job(**fields), "compare", "--json")
    report = json.loads(printed)
    assert (status, report["unexplained"], report["splits"]) == (0, [], [])
    assert sum(report["rows"].values()) == len(formats) * len(STORAGES) * rows_each
    assert report["rows"]["unusable_in_both"] == 0
    assert report["on_purpose"].keys() <= {
        "long row",
        "embedded jpeg",
        "record as written",
        "folder files",
        "untidy row",
    }
    # LLaMA-Factory takes no typed parts. Stock must have a say on all the rest.
    untidy = report["on_purpose"].get("untidy row", {"rows": 0})["rows"]
    assert untidy == (0 if SWIFT or formats is PAIRS else len(STORAGES) * rows_each)
