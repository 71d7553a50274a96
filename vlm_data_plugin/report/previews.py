"""One row in full, or the rows of one step in brief."""

import bisect
import itertools
import os
from collections.abc import Sequence
from dataclasses import replace

from vlm_data_plugin.config import suggest
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.fit.placeholders import reveal
from vlm_data_plugin.hosts.rehearsal import Rehearsal
from vlm_data_plugin.log import printable
from vlm_data_plugin.media.item import Media, Shape, describe
from vlm_data_plugin.order.selection import Selection
from vlm_data_plugin.pipeline.dataset import LazyDataset
from vlm_data_plugin.pipeline.ledger import Outcome, format_tokens
from vlm_data_plugin.pipeline.part import Part
from vlm_data_plugin.pipeline.sample import Sample
from vlm_data_plugin.pipeline.survey import Surveyor
from vlm_data_plugin.report.census import collate_alone
from vlm_data_plugin.report.steps import Steps
from vlm_data_plugin.report.tokens import render_tokens
from vlm_data_plugin.sources.base import Location

_CHARACTERS_SHOWN = 60


def describe_row(run: Rehearsal, source: str | None, row: int, in_colour: bool) -> tuple[str, bool]:
    """The text, and whether the row is usable."""
    datasets = [dataset for dataset in (run.training, *run.evaluation) if dataset]
    dataset, part, number = _find(datasets, source, row)
    part = replace(part, selection=Selection(len(part.source), number, number + 1, 1))
    alone = LazyDataset([part], dataset.encoder, dataset.config, seed=dataset.schedule.seed)

    def show(sample: Sample) -> str:
        collate_alone(alone, run.collate, sample)
        lines, features = [printable(_medium(media)) for media in sample.row.media], sample.features
        for side in ("chosen_", "rejected_") if "chosen_input_ids" in features else ("",):
            tokens, labels = features.get(f"{side}input_ids", ()), features.get(f"{side}labels", ())
            labels = labels if len(labels) == len(tokens) else ()
            lines += ["", *[f"{side[:-1]}:"] * bool(side), render_tokens(tokens, labels, run.tokenizer, in_colour)]
        return "\n".join(lines)

    ((outcome, shown),) = Surveyor(alone, alone.load, show).findings([0], workers=1)
    heading = printable(_fate(part.source.locate(number), outcome))
    legend = "Green text is learnt." if in_colour else "Text in ⟦ ⟧ is learnt."
    return (f"{heading}\n{shown}\n\n{legend}", True) if shown else (heading, False)


def describe_step(run: Rehearsal, step: int, ranks: int, workers: int) -> str:
    if not (dataset := run.training):
        raise StreamError("The config has no training dataset, and so no steps.")

    def answer(sample: Sample) -> str:
        collate_alone(dataset, run.collate, sample)
        return " ".join(reveal(sample.row.texts()[-1]).split())[:_CHARACTERS_SHOWN]

    steps = Steps(run, dataset, ranks, workers)
    if not steps.per_epoch:
        raise StreamError("The rows do not fill one batch, so there are no steps. Turn off dataloader_drop_last.")
    surveyor = Surveyor(dataset, dataset.load, answer, replaces=not dataset.encoder.pack_length)
    lines = [f"Step {step:,} on {ranks} rank{'s' * (ranks > 1)}, with {steps.per_epoch:,} steps in an epoch:"]
    for group, rows in enumerate(steps.rows_at(step)):
        for epoch, places in itertools.groupby(rows, lambda row: row[0]):
            for outcome, text in surveyor.findings([position for _, position in places], workers, epoch):
                fate = _fate(dataset.locate(dataset.schedule.row_at(epoch, outcome.position)), outcome)
                lines += [f"rank {group * run.peers}: {fate}", *[f"    {text}"] * bool(text)]
    return printable("\n".join(lines))


def _fate(where: Location, outcome: Outcome) -> str:
    if not (note := outcome.note):
        return f"{where}, {outcome.tokens:,} tokens"
    if note.action == "fitted":
        before = format_tokens(note.facts["tokens_before"])
        return f"{where}, {outcome.tokens:,} tokens, fitted from {before} ({note.reason})"
    if substitute := note.facts.get("substitute"):
        own = _fate(Location(**substitute), outcome._replace(note=outcome.substitute_note))
        return f"{own}, in place of {where} ({note.reason})"
    return f"{where} is skipped ({note.reason}): {note.facts['detail']}"


def _medium(media: Media) -> str:
    def size(shape: Shape) -> str:
        return f"{shape.width} x {shape.height}" + f" x {shape.frames:,} frames" * (shape.frames > 1)

    name = "a list of frames" if isinstance(media.source, list) else describe(media.source)
    return f"{media.kind}: {name} " + " -> ".join(size(shape) for shape in (media.shape, media.target) if shape)


def _find(datasets: Sequence[LazyDataset], name: str | None, row: int) -> tuple[LazyDataset, Part, int]:
    parts = [(dataset, part) for dataset in datasets for part in dataset.parts]
    if not parts:
        raise StreamError("The config names no dataset.")
    for dataset, part in parts:
        if rows := range(len(part.source)) if name in (None, part.name) else _rows_of_file(part, str(name)):
            if not 0 <= row < len(rows):
                raise StreamError(f"{name or part.name} has rows 0 to {len(rows) - 1:,}, and no row {row:,}.")
            return dataset, part, rows[row]
    raise StreamError(f"The config has no source {name}. {suggest(str(name), {part.name for _, part in parts})}")


def _rows_of_file(part: Part, name: str) -> range:
    """A dataset's files are in the order of their names."""
    rows, name = range(len(part.source)), os.path.abspath(name) if os.path.exists(name) else name

    def file_of(row: int) -> str:
        return part.source.locate(row).source

    return rows[bisect.bisect_left(rows, name, key=file_of) : bisect.bisect_right(rows, name, key=file_of)]
