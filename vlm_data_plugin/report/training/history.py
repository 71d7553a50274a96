"""Reads the record of a run into arrays, which stay small for a run of many millions of rows."""

import contextlib
import json
import math
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.step_record import RecordedFile, read_record

_COLUMNS = ("step", "rank", "file", "row", "tokens", "media", "labels")
_BROKEN_LOSS = 1e6  # stands for NaN and infinity, so that such a row sorts first


class History:
    """Every row that has trained, in the order of the steps.

    Attributes:
        folder: The plugin's folder of the run.
        files: The annotation files.
        datasets: The names of the datasets.
        rows: A structured array with the fields `step`, `rank`, `file`, `row`, `tokens`, `media` and `labels`.
        dataset: The index in `datasets` of each row.
        loss: The mean loss of each row, or NaN if that is not known.
        is_broken: Whether the loss of each row was NaN or infinite.
        logged: Each logged figure by step. Of several ranks, the highest value counts.
        summary: The run's summary of its training rows. It is empty until the run has saved or ended.

    Raises:
        StreamError: If no step has been recorded yet.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.logged: defaultdict[str, dict[int, float]] = defaultdict(dict)
        numbers: dict[RecordedFile, int] = {}
        integers, losses = array("i"), array("f")
        for rank, step, rows, logged in read_record(folder):
            for name, value in logged.items():
                self.logged[name][step] = max(value, self.logged[name].get(step, value))
            for row in rows:
                file = numbers.setdefault(row.file, len(numbers))
                integers.extend((step, rank, file, row.row, row.tokens, row.media, row.labels))
                losses.append(math.nan if row.loss is None else row.loss if math.isfinite(row.loss) else _BROKEN_LOSS)
        if not losses:
            raise StreamError(f"{folder} has no steps yet. A run records its steps whenever it logs or saves.")
        table = np.frombuffer(integers, np.dtype([(name, np.intc) for name in _COLUMNS]))
        order = np.argsort(table["step"], kind="stable")
        self.rows, self.loss = table[order], np.frombuffer(losses, np.float32)[order]
        self.is_broken = self.loss >= _BROKEN_LOSS
        self.files = list(numbers)
        # A dataset may have been renamed at a checkpoint, so a file belongs to the dataset that has used it last.
        last_steps = np.zeros(len(self.files), np.int64)
        np.maximum.at(last_steps, self.rows["file"], self.rows["step"])
        names = {self.files[file].source: self.files[file].dataset for file in np.argsort(last_steps)}
        self.datasets = sorted(set(names.values()))
        self.dataset = np.array([self.datasets.index(names[file.source]) for file in self.files])[self.rows["file"]]
        self.summary: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError, KeyError):
            self.summary = json.loads((folder / "summary.json").read_bytes())["train"]

    @property
    def has_row_losses(self) -> bool:
        """Whether the loss of any single row is known."""
        return not np.isnan(self.loss).all()

    def mean_losses(self, groups: NDArray[Any], chosen: NDArray[np.bool_] | bool = True) -> NDArray[np.float64]:
        """Returns the loss per label of the `chosen` rows in each group, or NaN. `groups` numbers each row's group."""
        labels = self.rows["labels"] * (chosen & ~np.isnan(self.loss) & ~self.is_broken)
        with np.errstate(invalid="ignore"):
            return np.bincount(groups, np.nan_to_num(self.loss) * labels) / np.bincount(groups, labels)
