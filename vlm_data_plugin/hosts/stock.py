"""The host's own data path, for `compare`. It uses none of our readers, and runs in a process of its own."""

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
    """Which rows stock trains on and evaluates.

    Datasets go by the names that the config gives them, and their rows by their number in the host's table.
    """

    lengths: dict[str, int] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # with the host's error
    rows: dict[tuple[str, str], list[int]] = field(default_factory=dict)  # by split and dataset, before any mixing
    sampled: set[str] = field(default_factory=set)  # the datasets whose rows are drawn at random
    holds_out: bool = False  # whether the validation rows come out of the training datasets
    differences: set[Difference] = field(default_factory=set)


@dataclass
class StockRow:
    """What stock makes of one row. It is filled in as far as the host gets."""

    host: str
    record: Record | None = None
    messages: Sequence[Message] = ()  # once they are converted, as are `media`
    media: Mapping[str, int] = field(default_factory=dict)  # how many of each kind
    batch: Batch = None  # of this row alone, however long it is
    error: str | None = None
    recompresses: bool = False  # whether it would have altered a JPEG, which it was kept from doing


class Stock(ABC):
    """The host's data path, with none of the plugin in it. Call `splits` once, and then `row` for any row.

    A subclass parses the config in its constructor, and calls the host for each of `load`, `split` and `encode`.
    """

    host: str

    def __init__(self) -> None:
        self.tables: dict[str, datasets.Dataset] = {}
        self.found = StockSplits()

    @abstractmethod
    def load(self, name: str) -> datasets.Dataset:
        """The table of a dataset, before it is converted or sampled."""

    @abstractmethod
    def split(self, numbers: Mapping[str, datasets.Dataset]) -> None:
        """Samples and splits these tables of row numbers, and notes the result in `found`."""

    @abstractmethod
    def encode(self, name: str, table: datasets.Dataset, is_evaluation: bool, found: StockRow) -> None:
        """Converts, encodes and collates the table's one row."""

    def splits(self, lengths: Mapping[str, int]) -> StockSplits:
        """`lengths` stand in for those of datasets that the host cannot load."""
        for name, length in lengths.items():
            try:
                self.tables[name] = self.load(name)
                length = len(self.tables[name])
            except Exception as error:
                self.found.unreadable[name] = _described(error)
            self.found.lengths[name] = length
        datasets.disable_caching()  # or each row would leave files in the user's cache
        datasets.disable_progress_bars()
        self.split({name: _row_numbers(length) for name, length in self.found.lengths.items()})
        return self.found

    def row(self, name: str, number: int, is_evaluation: bool, seed: int) -> StockRow:
        """Whatever the host raises becomes the row's `error`."""
        found = StockRow(self.host)

        def losslessly(to_bytes: Callable[[Image.Image], bytes], image: Image.Image) -> bytes:
            is_lossy = image.format in ("JPEG", "MPO", "WEBP", "AVIF")
            found.recompresses |= is_lossy
            return to_bytes(image.copy() if is_lossy else image)  # with no format, it becomes a PNG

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
    """Calls a `Stock` that lives in a fork of this process, as it was when this was made."""

    def __init__(self, make: Callable[[], Stock]) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        self._started = self._pool.submit(_make, make)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def splits(self, lengths: Mapping[str, int]) -> StockSplits:
        found: StockSplits = self._call("splits", lengths)
        return found

    def row(self, name: str, number: int, is_evaluation: bool, seed: int) -> StockRow:
        found: StockRow = self._call("row", name, number, is_evaluation, seed)
        return found

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            self._started.result()
            return pickle.loads(self._pool.submit(_call, method, *arguments).result())
        except Exception as error:  # the host raises any type, and its process may be killed
            raise StreamError(
                f"Stock cannot run this config, so there is nothing to compare. {_described(error)}"
            ) from error


_made: list[Stock] = []  # the fork's one instance, which has to outlast each call


def _make(make: Callable[[], Stock]) -> None:
    _made.append(make())


def _call(method: str, *arguments: Any) -> bytes:
    """As bytes, since the pool would send tensors through /dev/shm, which may be too small."""
    return pickle.dumps(getattr(_made[0], method)(*arguments))


def _row_numbers(length: int) -> datasets.Dataset:
    return datasets.Dataset.from_dict({"row": np.arange(length)})


def _described(error: BaseException) -> str:
    while isinstance(error, datasets.exceptions.DatasetGenerationError) and error.__cause__:
        error = error.__cause__
    return " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_ERROR]
