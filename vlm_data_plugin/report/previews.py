"""One row in full, or the rows of one step in brief.

A row's tokens as text, with what is learnt marked and each stretch of media folded.
"""

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from vlm_data_plugin.config import suggest
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.hosts.dry_run import DryRun
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.log import counted, printable
from vlm_data_plugin.report.source_stats import collate_alone
from vlm_data_plugin.report.steps import Steps
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import Sample
from vlm_data_plugin.rows.row_visitor import RowVisitor
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.types import IGNORED_LABEL, Location, Media, Outcome, Shape, describe, format_tokens

_CHARACTERS_SHOWN = 60

_SHORTEST_FOLD = 4


def describe_row(run: DryRun, source: str | None, row: int, in_colour: bool) -> tuple[str, bool]:
    """The text, and whether the row is usable."""
    datasets = [dataset for dataset in (run.training, *run.evaluation) if dataset]
    dataset, part, number = _find(datasets, source, row)
    part = replace(part, subset=Subset(len(part.source), number, number + 1, 1))
    alone = LazyDataset([part], dataset.encoder, dataset.config, seed=dataset.sampler.seed)

    def show(sample: Sample) -> str:
        collate_alone(alone, run.collate, sample)
        lines, features = [printable(_medium(media)) for media in sample.row.media], sample.features
        for side in ("chosen_", "rejected_") if "chosen_input_ids" in features else ("",):
            tokens, labels = features.get(f"{side}input_ids", ()), features.get(f"{side}labels", ())
            labels = labels if len(labels) == len(tokens) else ()
            lines += ["", *[f"{side[:-1]}:"] * bool(side), render_tokens(tokens, labels, run.tokenizer, in_colour)]
        return "\n".join(lines)

    ((outcome, shown),) = scan_rows(RowVisitor(alone, show), [0], workers=1)
    heading = printable(_fate(part.source.locate(number), outcome))
    legend = "Green text is learnt." if in_colour else "Text in ⟦ ⟧ is learnt."
    return (f"{heading}\n{shown}\n\n{legend}", True) if shown else (heading, False)


def describe_step(run: DryRun, step: int, ranks: int, workers: int) -> str:
    if not (dataset := run.training):
        raise StreamError("The config has no training dataset, and so no steps.")

    def answer(sample: Sample) -> str:
        collate_alone(dataset, run.collate, sample)
        return " ".join(reveal_placeholders(sample.row.texts()[-1]).split())[:_CHARACTERS_SHOWN]

    steps = Steps(run, dataset, ranks, workers)
    if not steps.per_epoch:
        raise StreamError("The rows do not fill one batch, so there are no steps. Turn off dataloader_drop_last.")
    visitor = RowVisitor(dataset, answer, substitutes=not dataset.encoder.pack_length)
    lines = [f"Step {step:,} on {counted(ranks, 'rank')}, with {steps.per_epoch:,} steps in an epoch:"]
    for rank_slice in steps.rank_slices:
        for epoch, draws in itertools.groupby(steps.draws_at(step, rank_slice), lambda draw: draw.epoch):
            positions = [draw.position % len(dataset) for draw in draws]
            for outcome, text in scan_rows(visitor, positions, workers, epoch):
                where = dataset.locate(dataset.sampler.row_at(epoch, outcome.position))
                lines.append(f"rank {rank_slice.rank * run.peers}: {_fate(where, outcome)}")
                if text:
                    lines.append(f"    {text}")
    return printable("\n".join(lines))


def _fate(where: Location, outcome: Outcome) -> str:
    if not (note := outcome.entry):
        return f"{where}, {outcome.tokens:,} tokens"
    if note.action == "fitted":
        before = format_tokens(note.facts["tokens_before"])
        return f"{where}, {outcome.tokens:,} tokens, fitted from {before} ({note.reason})"
    if substitute := note.facts.get("substitute"):
        own = _fate(Location(**substitute), outcome._replace(entry=outcome.substitute_entry))
        return f"{own}, in place of {where} ({note.reason})"
    return f"{where} is skipped ({note.reason}): {note.facts['detail']}"


def _medium(media: Media) -> str:
    def size(shape: Shape) -> str:
        return f"{shape.width} x {shape.height}" + f" x {shape.frames:,} frames" * (shape.frames > 1)

    name = "a list of frames" if isinstance(media.source, list) else describe(media.source)
    return f"{media.kind}: {name} " + " -> ".join(size(shape) for shape in (media.shape, media.target) if shape)


def _find(datasets: Sequence[LazyDataset], name: str | None, row: int) -> tuple[LazyDataset, MixtureComponent, int]:
    parts = [(dataset, part) for dataset in datasets for part in dataset.components]
    if not parts:
        raise StreamError("The config names no dataset.")
    for dataset, part in parts:
        if rows := range(len(part.source)) if name in (None, part.name) else _rows_of_file(part, str(name)):
            if not 0 <= row < len(rows):
                raise StreamError(f"{name or part.name} has rows 0 to {len(rows) - 1:,}, and no row {row:,}.")
            return dataset, part, rows[row]
    raise StreamError(f"The config has no source {name}. {suggest(str(name), {part.name for _, part in parts})}")


def _rows_of_file(part: MixtureComponent, name: str) -> range:
    """A dataset's files are in the order of their names."""
    rows, name = range(len(part.source)), os.path.abspath(name) if os.path.exists(name) else name

    def file_of(row: int) -> str:
        return part.source.locate(row).source

    return rows[bisect.bisect_left(rows, name, key=file_of) : bisect.bisect_right(rows, name, key=file_of)]


def render_tokens(tokens: Sequence[int], labels: Sequence[int], tokenizer: Any, in_colour: bool) -> str:
    learnt_as, folded_as = ("\033[32;1m{}\033[0m", "\033[2m{}\033[0m") if in_colour else ("⟦{}⟧", "{}")
    special, text = set(tokenizer.get_added_vocab().values()), ""
    is_learnt = [label != IGNORED_LABEL for label in labels] or [False] * len(tokens)
    for learnt, places in itertools.groupby(range(len(tokens)), is_learnt.__getitem__):
        pieces = []
        for stretch, is_media in _stretches([tokens[place] for place in places], special):
            if is_media:
                pieces.append(folded_as.format(f"[{_decode(stretch[:1], tokenizer)} x {len(stretch):,}]"))
            else:
                pieces.append(_decode(stretch, tokenizer))
        text += learnt_as.format("".join(pieces)) if learnt else "".join(pieces)
    return text


def _stretches(tokens: Sequence[int], special: set[int]) -> Iterator[tuple[list[int], bool]]:
    """Media is a run of one special token, which may go on after a single other, such as a line break."""
    runs = [list(run) for _, run in itertools.groupby(tokens)]
    is_media = [len(run) >= _SHORTEST_FOLD and (run[0] in special or run[0] < 0) for run in runs]
    for i in range(1, len(runs) - 1):
        is_media[i] |= len(runs[i]) == 1 and is_media[i - 1] and runs[i - 1] == runs[i + 1]
    for folded, places in itertools.groupby(range(len(runs)), is_media.__getitem__):
        yield [token for place in places for token in runs[place]], folded


def _decode(tokens: Sequence[int], tokenizer: Any) -> str:
    """ms-swift has negative ids for some media."""
    groups = itertools.groupby(tokens, lambda token: token < 0)
    return printable("".join(str(list(group)) if odd else tokenizer.decode(list(group)) for odd, group in groups))
