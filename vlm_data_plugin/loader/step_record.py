"""Writes and reads the record of what trained: the rows of every step, with their losses where those are known.

Each rank appends JSON lines to a file of its own. docs/monitoring.md describes the format. The record has the position
of each row, and none of its text.
"""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.ledger import Ledger
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.sources.files import Place, place_of
from vlm_data_plugin.storage.remote import is_url, redact
from vlm_data_plugin.types import BatchRow

FORMAT = 1

_STEM = "steps"


class RecordedFile(NamedTuple):
    """An annotation file of a dataset, with the folders in which the run looked for its media."""

    dataset: str
    source: str
    media_roots: tuple[str, ...]
    fingerprint: str
    rows: int

    def has_lost_rows(self, now: Place) -> bool:
        """Returns whether the file has fewer rows now, so that a recorded row number may mean another record."""
        return now.rows < self.rows


class RecordedRow(NamedTuple):
    """A row that trained. `row` counts within the file, and `loss` is the mean over the row's `labels`, or None."""

    file: RecordedFile
    row: int
    tokens: int
    media: int
    labels: int
    loss: float | None


class RecordedStep(NamedTuple):
    """One line of one rank: either the rows of a step, or the figures that were logged after that step."""

    rank: int
    step: int
    rows: Sequence[RecordedRow]
    logged: Mapping[str, float]


class StepRecord(Ledger):
    """The record of one rank. The `add` methods only queue their lines, and `flush` writes them."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        super().__init__(folder, rank, ranks, _STEM)
        self._numbers: dict[tuple[str, str], int] = {}  # the number of each dataset's file that has been declared

    def start_after(self, step: int) -> None:
        """Creates the file, and removes the lines of all steps after `step`."""
        self.start(keep=lambda line: line.get("step", 0) <= step)
        self._numbers = {}

    def add_rows(
        self,
        step: int,
        components: Sequence[MixtureComponent],
        rows: Sequence[BatchRow],
        losses: Sequence[float | None],
    ) -> None:
        """Adds this rank's rows of a step, which counts from 1. `losses` has the mean loss of each row, or None."""
        items = []
        for row, loss in zip(rows, losses, strict=True):
            component = components[row.component]
            where = place_of(component.source, row.record)
            file = self._declared(step, component, where)
            items.append([file, where.row, row.tokens, row.media, row.labels, loss and _short(loss)])
        self._add(step, rows=items)

    def add_figures(self, step: int, logs: Mapping[str, Any]) -> None:
        """Adds the loss and the plugin's own figures from the log entry after a step."""
        wanted = {key: value for key, value in logs.items() if key == "loss" or key.startswith("data_")}
        self._add(step, logged={key: _short(value) for key, value in wanted.items() if isinstance(value, int | float)})

    def _declared(self, step: int, component: MixtureComponent, where: Place) -> int:
        key = component.name, where.source
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers)
            roots = [
                redact(each) if is_url(each) else os.path.abspath(each)
                for each in getattr(component.reader, "media_roots", ())
            ]
            content = {"source": where.source, "fingerprint": where.fingerprint, "file_rows": where.rows}
            self._add(step, file=self._numbers[key], dataset=component.name, media_roots=roots, **content)
        return self._numbers[key]

    def _add(self, step: int, **content: object) -> None:
        line = json.dumps({"format": FORMAT, "step": step, **content}, separators=(",", ":"))
        self.unwritten += f"{line}\n".encode()


def _short(number: float) -> float | str:
    """Returns the number with six digits. JSON has no infinity or NaN, so those become text that `float` reads."""
    return float(f"{number:.6g}") if math.isfinite(number) else str(number)


def has_record(folder: Path) -> bool:
    """Returns whether `folder`, which is the plugin's folder in an output folder, has a record."""
    return any(folder.glob(f"{_STEM}-rank*.jsonl"))


def read_record(folder: Path) -> Iterator[RecordedStep]:
    """Yields the lines of each rank in turn. A line that is cut short, as in a running job, is left out.

    Raises:
        StreamError: If a newer release wrote the record.
    """
    ranks = {path.stem.removeprefix(f"{_STEM}-rank"): path for path in folder.glob(f"{_STEM}-rank*.jsonl")}
    for rank in sorted(filter(str.isdigit, ranks), key=int):
        files: dict[int, RecordedFile] = {}
        with ranks[rank].open("rb") as lines:
            for text in lines:
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    line = json.loads(text)
                    if line["format"] > FORMAT:
                        raise StreamError(f"{ranks[rank]} was written by a newer vlm-data-plugin. Upgrade the plugin.")
                    if "file" in line:
                        files[line["file"]] = RecordedFile(
                            line["dataset"],
                            line["source"],
                            tuple(line["media_roots"]),
                            line["fingerprint"],
                            line["file_rows"],
                        )
                        continue
                    rows = [
                        RecordedRow(files[file], row, tokens, media, labels, loss and float(loss))
                        for file, row, tokens, media, labels, loss in line.get("rows", ())
                    ]
                    logged = {key: float(value) for key, value in line.get("logged", {}).items()}
                    yield RecordedStep(int(rank), line["step"], rows, logged)
