"""Reads single rows from a table that the host loaded (from a hub, parquet, CSV or a registered dataset)."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import xxhash

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.hashing import RecordHash, hash_record
from vlm_data_plugin.types import ClassNumber, Location, Record

if TYPE_CHECKING:
    from datasets import Dataset

_FINGERPRINT_ROWS = 256


class Table:
    """A source for the rows of a `datasets.Dataset`.

    Images are returned decoded. Audio and video are returned as they are stored.

    Args:
        dataset: The table to read, which is not modified.
        name: The path or hub name that the user specified.
        keeps_transform: Whether to apply a transform that was set with `set_transform` or `with_transform`.
    """

    def __init__(self, dataset: "Dataset", name: str, keeps_transform: bool = False) -> None:
        self._dataset = dataset.with_format(None)  # returns a copy
        if keeps_transform and dataset.format["type"] == "custom":
            self._dataset.set_format(**dataset.format)
        _leave_undecoded(self._dataset.info.features)
        self._name = name
        self._classes = {column: each.names for column, each in dataset.features.items() if hasattr(each, "names")}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the table's length and of rows spread evenly over the table.

        The fingerprint from `datasets` is not used, because it changes with file paths and library versions.
        """
        digest = xxhash.xxh3_128(str(len(self)).encode())
        undecoded = self._dataset.with_format("arrow")
        for row in range(0, len(self), max(1, len(self) // _FINGERPRINT_ROWS)):
            digest.update(ascii(undecoded[row].to_pylist()).encode())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, row: int) -> Record:
        try:
            record = dict(self._dataset[row])
        except (OSError, ValueError, SyntaxError) as error:  # image columns are decoded here
            if getattr(error, "errno", None):
                raise
            raise BadRow(Reason.UNDECODABLE_MEDIA, f"the row's media cannot be decoded ({error}).") from error
        for column, names in self._classes.items():
            if isinstance(record.get(column), int):
                record[column] = ClassNumber.among(names, record[column])
        return record

    def record_hashes(self, rows: Sequence[int], with_media: bool) -> list[RecordHash | None]:
        """Returns the hash of each record, without decoding any media."""
        undecoded = self._dataset.with_format("arrow")
        return [hash_record(undecoded[row].to_pylist()[0], with_media) for row in rows]

    def annotations(self, rows: range) -> Iterator[Record]:
        """Yields each record, without decoding any media."""
        undecoded = self._dataset.with_format("arrow")
        return (undecoded[row].to_pylist()[0] for row in rows)

    def locate(self, row: int) -> Location:
        return Location(self._name, row)

    def home(self, row: int) -> str:
        if os.path.isfile(self._name):
            return os.path.dirname(self._name)
        return self._name if os.path.isdir(self._name) else ""


def _leave_undecoded(feature: Any) -> None:
    """Turns off the decoding of audio and video features, at any depth.

    The hosts read audio and video from files, not from the decoder objects that `datasets` would create.
    """
    if type(feature).__name__ in ("Audio", "Video"):
        feature.decode = False
    elif hasattr(feature, "feature"):
        _leave_undecoded(feature.feature)
    elif isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _leave_undecoded(inner)
