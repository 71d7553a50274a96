"""A parquet file, read in place.

Parquet decodes only by row groups. So the first reader of a group unpacks it into the cache, a few rows at a time,
where every worker and rank of the node can then read any one row.
"""

import bisect
import itertools
import os
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from vlm_data_plugin.errors import BadRow, StreamError
from vlm_data_plugin.sources.base import Location, Record
from vlm_data_plugin.sources.features import Features
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.place import Place

_SLICE_BYTES = 2**17
_READ_BYTES = 8 * 2**20
_FOOTER_END_BYTES = 8  # its length, and the magic word


class ParquetFile:
    def __init__(self, place: Place, cache: Cache, parses_json: bool) -> None:
        self._place = place
        self._cache = cache
        try:
            with place.open() as file:
                parquet = pq.ParquetFile(file)
                metadata, self.features = parquet.metadata, Features(parquet.schema_arrow, parses_json)
        except pa.ArrowInvalid as error:
            raise StreamError(f"{place.name} is not a whole parquet file ({error}). Copy it again.") from None
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        self.groups = [(group.num_rows, group.total_byte_size) for group in groups]
        self._starts = [0, *itertools.accumulate(rows for rows, _ in self.groups)]
        self._footer_bytes = metadata.serialized_size + _FOOTER_END_BYTES
        self.fingerprint = self._footer_digest()

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> Record:
        group = bisect.bisect_right(self._starts, row) - 1
        key = f"{self._place.name} {self._place.version} {group}"
        path = self._cache.passing(key, ".v1.arrow", partial(self._unpack, group))
        number, offset = divmod(row - self._starts[group], self._slice_rows(group))
        with pa.OSFile(str(path)) as file:
            rows = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False)).get_batch(number)
            return self.features.decode(rows.slice(offset, 1).to_pylist()[0])

    def locate(self, row: int) -> Location:
        return Location(self._place.name, row)

    def home(self, row: int) -> str:
        return os.path.dirname(self._place.base)

    def _slice_rows(self, group: int) -> int:
        rows, size = self.groups[group]
        return int(min(max(_SLICE_BYTES * rows // max(size, 1), 1), 256))

    def _unpack(self, group: int, path: Path) -> None:
        if self._place.now() != self._place and self._footer_digest() != self.fingerprint:
            raise self._place.changed("was rewritten")
        rows = self._slice_rows(group)
        try:
            with self._place.open() as file:
                parquet = pq.ParquetFile(file, buffer_size=_READ_BYTES, pre_buffer=False)
                with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, parquet.schema_arrow) as out:
                    for batch in parquet.iter_batches(rows, [group], use_threads=False):
                        out.write_batch(batch)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise BadRow("malformed record", f"row group {group} is damaged ({error}).") from None
        finally:
            pa.default_memory_pool().release_unused()

    def _footer_digest(self) -> str:
        """The footer has the size and the range of values of every column in every group."""
        with self._place.open() as file:
            file.seek(-self._footer_bytes, os.SEEK_END)
            return xxhash.xxh3_128_hexdigest(file.read(self._footer_bytes))
