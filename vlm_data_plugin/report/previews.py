"""Builds the text that `preview` prints for one row."""

import bisect
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vlm_data_plugin.config import suggest
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.spec import RunSpec
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.loader.work import RowVisitor
from vlm_data_plugin.log import printable
from vlm_data_plugin.report.sample_text import full_text, save_images
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import Sample
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.types import Location, Outcome, format_tokens


def describe_row(
    run: RunSpec, source: str | None, row: int, in_colour: bool, folder: Path | None = None
) -> tuple[str, bool]:
    """Returns text that shows one row as the model sees it, and whether the row is usable.

    Args:
        run: The run that has the row.
        source: The name of a dataset or a file. None selects the first dataset.
        row: The index of the row within `source`, from 0.
        in_colour: Whether to mark the text with terminal colors instead of brackets.
        folder: If given, the row's images are written to this folder.

    Raises:
        StreamError: If the source or the row does not exist, or an image cannot be written.
    """
    datasets = [dataset for dataset in (run.training, *run.evaluation) if dataset]
    dataset, component, number = find_row(datasets, source, row)
    if component.dropped is not None and component.dropped[number]:
        return printable(f"{component.source.locate(number)} is dropped by the filter."), False
    component = replace(component, subset=Subset(len(component.source), number, number + 1, 1))
    only_row = LazyDataset([component], dataset.encoder, dataset.config, seed=dataset.sampler.seed)

    def show(sample: Sample) -> str:
        text = full_text(sample, dataset=only_row, collate=run.collate, tokenizer=run.tokenizer, in_colour=in_colour)
        saved = save_images(sample, folder, f"row{row}") if folder else []
        return "\n".join([*(printable(f"saved: {path}") for path in saved), text])

    [(outcome, text)] = scan_rows(RowVisitor(only_row, show), [0], workers=1)
    heading = printable(_describe_outcome(component.source.locate(number), outcome))
    if not text:
        return heading, False
    legend = "Green text is in the loss." if in_colour else "Text in ⟦ ⟧ is in the loss."
    return f"{heading}\n{text}\n\n{legend}", True


def _describe_outcome(where: Location, outcome: Outcome) -> str:
    entry = outcome.entry
    if entry is None:
        return f"{where}, {outcome.tokens:,} tokens"
    if entry.action == "fitted":
        before = format_tokens(entry.facts["tokens_before"])
        return f"{where}, {outcome.tokens:,} tokens, fitted from {before} ({entry.reason})"
    return f"{where} is skipped ({entry.reason}): {entry.facts['detail']}"


def find_row(datasets: Sequence[LazyDataset], name: str | None, row: int) -> tuple[LazyDataset, MixtureComponent, int]:
    """Returns the dataset and the component that have a row, and the row's number within the component's source.

    `row` counts within the dataset or file that `name` names.
    """
    candidates = [(dataset, component) for dataset in datasets for component in dataset.components]
    if not candidates:
        raise StreamError("The config names no dataset.")
    for dataset, component in candidates:
        if name is None or name == component.name:
            rows = range(len(component.source))
        else:
            rows = _rows_of_file(component, name)
        if not rows:
            continue
        if not 0 <= row < len(rows):
            raise StreamError(f"{name or component.name} has no row {row:,}. Its rows are 0 to {len(rows) - 1:,}.")
        return dataset, component, rows[row]
    names = {component.name for _, component in candidates}
    raise StreamError(f"The config has no dataset or file named {name}. {suggest(str(name), names)}")


def _rows_of_file(component: MixtureComponent, name: str) -> range:
    """Returns the numbers of the source's rows that are in the file `name`. The range is empty if there are none.

    The files of a dataset are sorted by name, so a binary search finds the rows.
    """

    def file_of(row: int) -> str:
        return component.source.locate(row).source

    if os.path.exists(name):
        name = os.path.abspath(name)
    rows = range(len(component.source))
    return range(bisect.bisect_left(rows, name, key=file_of), bisect.bisect_right(rows, name, key=file_of))
