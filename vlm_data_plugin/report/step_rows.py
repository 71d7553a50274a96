"""Lists the rows of training steps for `preview --step`: from a run's record, or as a new run would take them."""

import contextlib
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vlm_data_plugin.errors import StreamError, UnusableRow
from vlm_data_plugin.hosts.spec import RunSpec
from vlm_data_plugin.loader.ledger import Line, line_of
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.loader.step_record import RecordedRow, read_record
from vlm_data_plugin.loader.work import RowVisitor
from vlm_data_plugin.log import counted, printable
from vlm_data_plugin.report.previews import find_row
from vlm_data_plugin.report.sample_text import answer_of, start_of_answer
from vlm_data_plugin.report.steps import Steps
from vlm_data_plugin.report.words import location_of
from vlm_data_plugin.sources.files import place_of
from vlm_data_plugin.types import Location

FORMAT = 1

Listing = dict[str, Any]  # exactly what `--json` prints; docs/check.md describes the keys
ListedRow = dict[str, Any]


def recorded_steps(run: RunSpec, folder: Path, steps: range) -> Listing:
    """Returns the rows that the record in `folder` has for `steps`, which count from 1. Other steps are left out."""
    ledger: defaultdict[tuple[int, str, int], list[Line]] = defaultdict(list)
    for line in _ledger_lines(folder):
        if line.get("split") == "train" and line.get("step") in steps:
            trained = line.get("substitute", line)
            ledger[line["step"], trained["source"], trained["row"]].append(line)
    found = defaultdict(list)
    for rank, step, rows, _ in read_record(folder):
        for row in rows if step in steps else ():
            where, answer = _look_up(run, row)
            listed = _listed(rank, row.file.dataset, where, row.tokens, ledger[step, where.source, where.row], answer)
            loss = row.loss if row.loss is None or math.isfinite(row.loss) else str(row.loss)
            found[step].append(listed | {"tokens_in_loss": row.labels, "loss": loss})
    listing = [{"step": step, "rows": found[step]} for step in sorted(found)]
    return {"format": FORMAT, "record": str(folder), "steps": listing}


def predicted_steps(run: RunSpec, steps: range, ranks: int, workers: int) -> Listing:
    """Returns the rows that a new run would have in `steps`, which count from 1.

    Raises:
        StreamError: If the run has no training steps, or `ranks` is not a multiple of the ranks that share a batch.
    """
    if not run.training:
        raise StreamError("The config has no training dataset, so there are no steps to show.")
    plans = Steps(run, run.training, ranks, workers)
    if not plans.per_epoch:
        raise StreamError("The rows do not fill one batch, so there are no steps. Turn off dataloader_drop_last.")
    dataset = plans.dataset
    show = partial(start_of_answer, dataset=dataset, collate=run.collate)
    visitor = RowVisitor(dataset, show, substitutes=plans.planner.substitutes)
    found: dict[int, list[ListedRow]] = {step: [] for step in steps}
    first, last = ((step - 1) // plans.span for step in (steps[0], steps[-1]))
    for rank, of_rank in enumerate(plans.rows_in(range(first, last + 1))):
        wanted = [(step, draw) for step in steps for draw in of_rank[(step - 1) // plans.span - first]]
        for epoch, group in itertools.groupby(wanted, lambda pair: pair[1].epoch):
            own_steps, positions = zip(*((step, draw.position % len(dataset)) for step, draw in group), strict=True)
            for step, (outcome, answer) in zip(own_steps, scan_rows(visitor, positions, workers, epoch), strict=True):
                lines = list(map(line_of, outcome.entries))
                where = dataset.locate(dataset.sampler.row_at(epoch, outcome.position))
                if lines and "substitute" in lines[0]:
                    where = Location(**lines[0]["substitute"])
                listed = _listed(rank * plans.peers, outcome.dataset, where, outcome.tokens, lines, answer)
                found[step].append(listed | {"tokens_in_loss": outcome.labels, "loss": None})
    listing = [{"step": step, "rows": rows} for step, rows in found.items()]
    per_epoch = plans.per_epoch * plans.span
    return {"format": FORMAT, "record": None, "ranks": ranks, "steps_per_epoch": per_epoch, "steps": listing}


def as_text(listing: Listing) -> str:
    """Returns the listing for the terminal."""
    if listing["record"]:
        origin = f", as recorded in {listing['record']}"
    else:
        origin = (
            f" on {counted(listing['ranks'], 'rank')}, with {counted(listing['steps_per_epoch'], 'step')} in an epoch"
        )
    lines = []
    for step in listing["steps"]:
        lines.append(f"Step {step['step']:,}{origin}:")
        for row in step["rows"]:
            lines.append(f"rank {row['rank']}: {_describe(row)}")
            lines += [f"    {row['answer']}"] * bool(row["answer"])
    return printable("\n".join(lines))


def _listed(
    rank: int, dataset: str, where: Location, tokens: int, ledger: Sequence[Line], answer: str | None
) -> ListedRow:
    """Returns a row of the listing. `ledger` has the lines about this row, and about a row that it has replaced."""
    by_action = {line["action"]: line for line in ledger}
    place = {"source": where.source, "row": where.row, "line": where.line}
    changes = {"fitted": by_action.get("fitted"), "skipped": by_action.get("skipped")}
    return {"rank": rank, "dataset": dataset, **place, "tokens": tokens, **changes, "answer": answer}


def _describe(row: ListedRow) -> str:
    fitted, skipped = row["fitted"], row["skipped"]
    if not row["tokens"]:
        return f"{location_of(row)} is skipped ({skipped['reason']}): {skipped['detail']}"
    text = f"{location_of(row)}, {row['tokens']:,} tokens"
    if row["loss"] is not None:
        text += f", loss {float(row['loss']):.4g}"
    if fitted:
        about = "about " * fitted.get("tokens_before_estimated", False)
        text += f", fitted from {about}{fitted['tokens_before']:,} ({fitted['reason']})"
    return f"{text}, in place of {location_of(skipped)} ({skipped['reason']})" if skipped else text


def _look_up(run: RunSpec, row: RecordedRow) -> tuple[Location, str | None]:
    """Returns a recorded row's location and the start of its answer, as far as the config still has that row."""
    where = Location(row.file.source, row.row)
    with contextlib.suppress(StreamError, UnusableRow):
        _, component, number = find_row([run.training] if run.training else [], row.file.source, row.row)
        now = place_of(component.source, number)
        if now.row == row.row and not row.file.has_lost_rows(now):
            where = component.source.locate(number)
            return where, answer_of(component.row(number))
    return where, None


def _ledger_lines(folder: Path) -> Iterator[Line]:
    for path in folder.glob("rows-rank*.jsonl"):
        with path.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # a running job may have written half a line
                    yield json.loads(line)
