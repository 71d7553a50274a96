"""Runs the host's own data path for `compare`, in a separate process and without any of the plugin's readers."""

import multiprocessing
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
from PIL import Image

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.differences import Difference
from vlm_data_plugin.hosts.patches import TransformersPatches
from vlm_data_plugin.rows.seeding import seed_globals
from vlm_data_plugin.types import Batch, Message, Record

_LONGEST_ERROR = 300


@dataclass
class StockSplits:
    """The rows that stock trains on and evaluates.

    A dataset is identified by its name in the config, and a row by its index in the host's table.

    Attributes:
        lengths: The number of rows of each dataset.
        unreadable: The host's error for each dataset that the host cannot load.
        rows: The row indices for each pair of split and dataset, before any mixing.
        sampled: The datasets whose rows are drawn at random.
        holds_out: Whether the validation rows are taken from the training datasets.
        differences: The deliberate differences that came up while loading and splitting.
    """

    lengths: dict[str, int] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    rows: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    sampled: set[str] = field(default_factory=set)
    holds_out: bool = False
    differences: set[Difference] = field(default_factory=set)


@dataclass
class StockRow:
    """Stock's result for one row. If the host fails on the row, the fields of the later stages keep their defaults.

    Attributes:
        host: The name of the host.
        record: The record as the host's table holds it.
        messages: The messages after the host's conversion.
        media: The number of files of each kind after the host's conversion.
        batch: A batch of this row alone, without truncation.
        error: The exception that the host raised, as one line of text.
        recompresses: Whether the host would have altered an image, such as a JPEG, by compressing it again. The
            comparison prevents that compression.
    """

    host: str
    record: Record | None = None
    messages: Sequence[Message] = ()
    media: Mapping[str, int] = field(default_factory=dict)
    batch: Batch = None
    error: str | None = None
    recompresses: bool = False


class Stock(ABC):
    """The host's data path without the plugin. Call `splits` once, and then `row` for any row.

    A subclass parses the config in its constructor, and implements `load`, `split` and `encode` by calling the host.
    """

    host: str

    def __init__(self) -> None:
        self.tables: dict[str, datasets.Dataset] = {}
        self.found = StockSplits()

    @abstractmethod
    def load(self, name: str) -> datasets.Dataset:
        """Returns the table of a dataset, before conversion and sampling."""

    @abstractmethod
    def split(self, numbers: Mapping[str, datasets.Dataset]) -> None:
        """Samples and splits tables of row indices as the host would, and stores the result in `self.found`."""

    @abstractmethod
    def encode(self, name: str, table: datasets.Dataset, is_evaluation: bool, found: StockRow) -> None:
        """Converts, encodes and collates the table's only row, and stores each stage's result in `found`."""

    def splits(self, lengths: Mapping[str, int]) -> StockSplits:
        """Loads the datasets that `lengths` names, and returns the rows that stock puts in each split.

        If the host cannot load a dataset, the dataset's value in `lengths` is used as its number of rows.
        """
        for name, length in lengths.items():
            try:
                self.tables[name] = self.load(name)
                length = len(self.tables[name])
            except Exception as error:
                self.found.unreadable[name] = _described(error)
            self.found.lengths[name] = length
        datasets.disable_caching()  # otherwise each row would leave files in the user's cache
        datasets.disable_progress_bars()
        self.split({name: _row_numbers(length) for name, length in self.found.lengths.items()})
        return self.found

    def row(self, name: str, number: int, is_evaluation: bool, seed: int) -> StockRow:
        """Returns stock's result for row `number` of dataset `name`. An exception in the host becomes its `error`."""
        found = StockRow(self.host)

        def losslessly(to_bytes: Callable[[Image.Image], bytes], image: Image.Image) -> bytes:
            is_lossy = image.format in ("JPEG", "MPO", "WEBP", "AVIF")
            found.recompresses |= is_lossy
            return to_bytes(image.copy() if is_lossy else image)  # a copy has no format, so it is saved as a PNG

        try:
            with TransformersPatches.IMAGE_TO_BYTES.wrapped(losslessly):
                table = self.tables[name].select([number])
                found.record = table[0]
                seed_globals(seed)
                self.encode(name, table, is_evaluation, found)
        except Exception as error:
            found.error = _described(error)
        return found


class StockProcess:
    """A proxy for a `Stock` that lives in a child process.

    The constructor forks the child, so patches that this process applies later do not affect the `Stock`. `splits` and
    `row` raise StreamError if the host cannot run the config or the child dies.
    """

    def __init__(self, make: Callable[[], Stock]) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        self._started = self._pool.submit(_make, make)

    def close(self) -> None:
        """Stops the child process."""
        self._pool.shutdown(cancel_futures=True)

    def splits(self, lengths: Mapping[str, int]) -> StockSplits:
        """Calls `Stock.splits` in the child process."""
        found: StockSplits = self._call("splits", lengths)
        return found

    def row(self, name: str, number: int, is_evaluation: bool, seed: int) -> StockRow:
        """Calls `Stock.row` in the child process."""
        found: StockRow = self._call("row", name, number, is_evaluation, seed)
        return found

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            self._started.result()
            return pickle.loads(self._pool.submit(_call, method, *arguments).result())
        except Exception as error:  # the host may raise any exception, and its process may be killed
            raise StreamError(
                "Stock (the host without vlm-stream) cannot run this config, so there is nothing to compare. "
                f"{_described(error)}"
            ) from error


_made: list[Stock] = []  # the child process's only `Stock`, which must survive from one call to the next


def _make(make: Callable[[], Stock]) -> None:
    _made.append(make())


def _call(method: str, *arguments: Any) -> bytes:
    """Calls a method of the child's `Stock`, and returns the pickled result.

    Without explicit pickling, the pool would send tensors through /dev/shm, which may be too small.
    """
    return pickle.dumps(getattr(_made[0], method)(*arguments))


def _row_numbers(length: int) -> datasets.Dataset:
    return datasets.Dataset.from_dict({"row": np.arange(length)})


def _described(error: BaseException) -> str:
    while isinstance(error, datasets.exceptions.DatasetGenerationError) and error.__cause__:
        error = error.__cause__
    return " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_ERROR]
