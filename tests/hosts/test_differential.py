"""Generated rows of every format, in every kind of storage, against stock."""

import json
import re

import pytest

from tests.support.formats import AUDIO, PAIRS, SFT, STORAGES, SWIFT, write_datasets
from tests.support.jobs import FAMILIES, IS_LLAMAFACTORY_094, IS_SWIFT_3
from tests.support.warm import run_tool

WITH_OMNI = pytest.mark.skipif("qwen2_5_omni" not in FAMILIES, reason="this version of the host is not run with it")


@pytest.mark.parametrize("rows_each", [4, pytest.param(64, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "formats",
    [
        SFT,
        pytest.param(PAIRS, marks=pytest.mark.slow_in_swift),
        pytest.param(AUDIO, marks=[pytest.mark.slow, WITH_OMNI]),
    ],
    ids=["sft", "pairs", "audio"],
)
def test_no_row_differs_from_stock_without_a_reason(job, tmp_path, formats, rows_each):
    if formats is AUDIO:  # Qwen2.5-Omni computes features of 300 seconds for every file, at 2 CPU seconds a row
        rows_each = min(rows_each, 12)
    fields = write_datasets(tmp_path / "data", formats, rows_each, seed=rows_each)
    status, printed = run_tool(job(**fields), "compare", "--json")
    report = json.loads(printed)
    assert (status, report["unexplained"], report["splits"]) == (0, [], [])
    assert sum(report["rows"].values()) == len(formats) * len(STORAGES) * rows_each
    assert report["on_purpose"].keys() <= {
        "long row",
        "embedded jpeg",
        "record as written",
        "folder files",
        "untidy row",
        "tool messages",
        *["bad row"] * IS_SWIFT_3,  # it drops `tool_calls`, so the plugin refuses such rows
    }
    # Stock must have a say on every row, but for those that it is known to crash on.
    beyond_stock = () if SWIFT else ("typed", "tool_media", *["openai"] * IS_LLAMAFACTORY_094)
    for source in report["sources"]:
        if not source["name"].startswith(beyond_stock):
            assert (source["rows"]["unusable_in_both"], source["rows"]["not_compared"]) == (0, 0)
            assert "untidy row" not in source["on_purpose"]
            assert "bad row" not in source["on_purpose"] or re.search("/(openai|tool_media)_", source["name"])
