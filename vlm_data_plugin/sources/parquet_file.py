"""Reads the rows of a parquet file, and returns the records that `datasets` would return.

Parquet can be decoded only by whole row groups. The first process that needs a row group therefore unpacks the group
into the cache, in small record batches. Every worker and rank of the node can then read any single row cheaply.
"""

import bisect
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from vlm_data_plugin.errors import BadRow, Reason, StreamError
from vlm_data_plugin.hashing import RecordHash, hash_record
from vlm_data_plugin.log import logger
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.stored_file import StoredFile
from vlm_data_plugin.types import ClassNumber, ImageCell, Location, Record, RowGroup

_SLICE_BYTES = 2**17  # the target size of a cached record batch, which is read whole to get one row
_MOST_SLICE_ROWS = 256
_READ_BYTES = 8 * 2**20
_FOOTER_END_BYTES = 8  # a parquet file ends with the footer's length and the magic bytes

_Decode = Callable[[Any], object]  # decodes a stored value that is not null
# A feature as `datasets` serializes it: either a dictionary with a `_type`, or a struct's features by field name.
_Feature = dict[str, Any]

_LISTS = {"LargeList", "List", "Sequence"}
# Features of these types are returned as stored. The hosts take audio and video as files, and do not use documents.
_PLAIN = {
    "Array2D", "Array3D", "Array4D", "Array5D", "Audio", "Nifti", "Pdf", "Translation",
    "TranslationVariableLanguages", "Value", "Video",
}  # fmt: skip
_IMAGE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


class ParquetFile:
    """A source for the rows of one parquet file.

    The constructor reads only the footer, and raises StreamError if the footer is missing or invalid.
    """

    def __init__(self, place: StoredFile, cache: Cache, parses_json: bool) -> None:
        self._place = place
        self._cache = cache
        try:
            with place.open() as file:
                parquet = pq.ParquetFile(file)
                metadata = parquet.metadata
                self.features = ParquetFeatures(parquet.schema_arrow, parses_json)
        except pa.ArrowInvalid as error:
            raise StreamError(f"{place.name} is not a whole parquet file ({error}). Copy it again.") from None
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        self.groups = [RowGroup(group.num_rows, group.total_byte_size) for group in groups]
        self._starts = [0, *itertools.accumulate(group.rows for group in self.groups)]
        self._footer_bytes = metadata.serialized_size + _FOOTER_END_BYTES
        self.fingerprint = self._footer_digest()

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> Record:
        group = self._group_of(row)
        key = f"{self._place.cache_key} {group}"
        path = self._cache.evictable(key, ".v1.arrow", partial(self._unpack, group))
        number, offset = divmod(row - self._starts[group], self._slice_rows(group))
        with pa.OSFile(str(path)) as file:
            rows = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False)).get_batch(number)
            return self.features.decode(rows.slice(offset, 1).to_pylist()[0])

    def locate(self, row: int) -> Location:
        return Location(self._place.name, row)

    def home(self, row: int) -> str:
        return os.path.dirname(self._place.base)

    def record_hashes(self, rows: Sequence[int], with_media: bool) -> list[RecordHash | None]:
        """Returns the hash of each record, or None for a damaged record. `rows` must be in ascending order.

        Binary columns are read only if `with_media` is true.
        """
        hashes = {row: hash_record(record, with_media) for row, record in self._stored_records(rows, with_media)}
        return [hashes.get(row) for row in rows]

    def annotations(self, rows: range) -> Iterator[Record | None]:
        """Yields each record without its binary columns, or None for a damaged record."""
        following = rows.start
        for row, record in self._stored_records(rows, with_media=False):
            yield from [None] * (row - following)
            yield record
            following = row + 1
        yield from [None] * (rows.stop - following)

    def _stored_records(self, rows: Sequence[int], with_media: bool) -> Iterator[tuple[int, Record]]:
        """Yields each of `rows` that is not damaged, with its record. Nothing is unpacked to the cache."""
        with self._reading() as parquet:
            columns = [column.path for column in parquet.schema if with_media or not _holds_bytes(column)]
            for group, wanted in itertools.groupby(rows, self._group_of):
                batches = parquet.iter_batches(
                    self._slice_rows(group) if with_media else _MOST_SLICE_ROWS, [group], columns, use_threads=False
                )
                start = stop = self._starts[group]
                with suppress(BadRow), _blaming_group(group):
                    for row in wanted:
                        while row >= stop:
                            batch = next(batches)
                            start, stop = stop, stop + len(batch)
                        yield row, batch.slice(row - start, 1).to_pylist()[0]

    def _group_of(self, row: int) -> int:
        return bisect.bisect_right(self._starts, row) - 1

    def _slice_rows(self, group: int) -> int:
        """Returns the number of rows per record batch in the row group's cache file."""
        rows, size = self.groups[group]
        fitting = _SLICE_BYTES * rows // max(size, 1)
        return min(max(fitting, 1), _MOST_SLICE_ROWS)

    def _unpack(self, group: int, path: Path) -> None:
        logger.debug("Cache miss for row group %d of %s: unpacking it.", group, self._place.name)
        with (
            self._reading() as parquet,
            _blaming_group(group),
            pa.OSFile(str(path), "wb") as sink,
            pa.ipc.new_file(sink, parquet.schema_arrow) as out,
        ):
            for batch in parquet.iter_batches(self._slice_rows(group), [group], use_threads=False):
                out.write_batch(batch)

    @contextmanager
    def _reading(self) -> Iterator[pq.ParquetFile]:
        """Yields the open file, and afterward raises StreamError if the file was rewritten.

        The check comes last, so that a change during the read is also detected.
        """
        try:
            with self._place.open() as file:
                yield pq.ParquetFile(file, buffer_size=_READ_BYTES, pre_buffer=False)
        finally:
            pa.default_memory_pool().release_unused()
            if self._place.now() != self._place and self._footer_digest() != self.fingerprint:
                raise self._place.changed("was rewritten")

    def _footer_digest(self) -> str:
        """Returns a hash of the footer, which holds the size and the value range of every column in every row group."""
        with self._place.open() as file:
            file.seek(-self._footer_bytes, os.SEEK_END)
            return xxhash.xxh3_128_hexdigest(file.read(self._footer_bytes))


class ParquetFeatures:
    """The `datasets` features that a parquet file declares, and the decoding of stored values by those features.

    Records are decoded as `datasets` decodes them, except for images. An image is only marked as an `ImageCell`, so
    that it can be decoded later.

    Attributes:
        are_declared: Whether the file declares any features.
        are_known: Whether every feature has a type that the plugin reads in the same way as `datasets`.
    """

    def __init__(self, schema: pa.Schema, parses_json: bool) -> None:
        metadata = schema.metadata or {}
        declared = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features")
        self.are_declared = bool(declared)
        self.are_known = True
        self._parses_json = parses_json
        self._decode = self._decoder(pa.struct(schema), declared or {})

    def decode(self, record: Record) -> Record:
        """Returns the record with its values decoded. Raises BadRow if a JSON column holds invalid JSON."""
        return cast(Record, self._decode(record)) if self._decode else record

    def _decoder(self, stored: pa.DataType, feature: _Feature | list[_Feature]) -> _Decode | None:
        """Returns a function that decodes the values of a feature, or None if the values need no decoding."""
        if isinstance(feature, list):
            feature = {"_type": "List", "feature": feature[0]}
        name = feature.get("_type")
        if not isinstance(name, str):  # a struct may have a field named `_type`
            name = None
        if name == "Json" or getattr(stored, "extension_name", None) == "arrow.json":
            return _parsed if self._parses_json and feature.get("decode", True) else None
        if name == "Image":
            is_decoded = stored == _IMAGE_TYPE and feature.get("decode", True)
            return partial(_image_cell, feature.get("mode")) if is_decoded else None
        if name == "ClassLabel":
            return partial(ClassNumber.among, feature.get("names") or ())
        if name and name not in _LISTS:
            self.are_known &= name in _PLAIN
            return None
        if pa.types.is_struct(stored):
            # A `Sequence` of dictionaries is stored as a dictionary of lists.
            inner = {key: [each] for key, each in feature["feature"].items()} if name else feature
            decoders = {field.name: self._decoder(field.type, inner.get(field.name, {})) for field in stored}
            return partial(_each_field, decoders) if any(decoders.values()) else None
        is_list = pa.types.is_list(stored) or pa.types.is_large_list(stored) or pa.types.is_fixed_size_list(stored)
        if not is_list:
            return None
        decode = self._decoder(stored.value_type, feature.get("feature", {}))
        return partial(_each_item, decode) if decode else None


@contextmanager
def _blaming_group(group: int) -> Iterator[None]:
    """Turns an error in decoding a row group into BadRow."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None):  # an errno means that the storage failed, not that the data is damaged
            raise
        raise BadRow(Reason.MALFORMED_RECORD, f"row group {group} is damaged ({error}).") from None


def _holds_bytes(column: pq.ColumnSchema) -> bool:
    return bool(column.physical_type.endswith("BYTE_ARRAY") and column.logical_type.type == "NONE")


def _each_field(decoders: dict[str, _Decode | None], values: Record) -> Record:
    return {name: _unless_null(decoders[name], value) for name, value in values.items()}


def _each_item(decode: _Decode, values: list[object]) -> list[object]:
    return [_unless_null(decode, value) for value in values]


def _unless_null(decode: _Decode | None, value: object) -> object:
    return value if decode is None or value is None else decode(value)


def _image_cell(mode: str | None, stored: Record) -> ImageCell:
    cell = ImageCell(stored)
    cell.mode = mode
    return cell


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRow(
            Reason.MALFORMED_RECORD, f"a Json column holds {text!r:.50}, which is not JSON ({error})."
        ) from None
