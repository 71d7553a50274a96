"""Picks the longest rows of a run, and has workers make an example of each for the page."""

from collections.abc import Iterator, Sequence

from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.loader.work import RowVisitor
from vlm_data_plugin.report.example_row import ExampleRow, make_example
from vlm_data_plugin.report.source_stats import ROWS_LISTED, SourceStats, all_rows
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.types import Location


def longest_rows(
    dataset: LazyDataset, sources: Sequence[SourceStats], workers: int
) -> Iterator[tuple[Location, ExampleRow]]:
    """The longest first. `sources` are those of this dataset. A row that fails when it is decoded is left out."""
    rows = all_rows(dataset)
    longest = sorted((row for source in sources for row in source.longest), reverse=True)[:ROWS_LISTED]
    positions = [position for _, position in longest]
    for outcome, example in scan_rows(RowVisitor(rows, make_example), positions, workers):
        if example:
            yield rows.locate(rows.sampler.row_at(0, outcome.position)), example
