"""The files that can be read in place, one or a folder of them, as one source."""

import bisect
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import xxhash

from vlm_data_plugin.errors import StreamError, UnusableRow
from vlm_data_plugin.log import announce
from vlm_data_plugin.sources.base import Blocks, Location, Record, Source
from vlm_data_plugin.sources.json_file import JsonFile
from vlm_data_plugin.sources.tar_shard import TarShard
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.place import Place
from vlm_data_plugin.storage.remote import describe_url, is_url, list_url, redact

_READABLE = re.compile(r"\.(?:(?:json|jsonl|ndjson)(?:\.(?:gz|zst|zstd))?|parquet|tar)$", re.IGNORECASE)
_NOT_ROWS = re.compile(r"[._~].*|(dataset_infos?|dataset_dict|state|sizes|.*_stats)\.json", re.IGNORECASE)
_MAY_BE_ROWS = (".csv", ".tsv", ".arrow", ".txt", ".gz", ".tgz", ".bz2", ".xz")
_SHUFFLE_WINDOW_BYTES = 4 * 2**30


class Files:
    def __init__(self, addresses: Sequence[str], cache: Cache) -> None:
        self._files = [_open(address, cache) for address in addresses]
        self._starts = [0, *itertools.accumulate(map(len, self._files))]
        self.fingerprint = xxhash.xxh3_128_hexdigest("".join(file.fingerprint for file in self._files).encode())
        self.blocks = _blocks_for([group for file in self._files for group in getattr(file, "groups", ())])

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> Record:
        file, row = self._find(row)
        return file.read(row)

    def locate(self, row: int) -> Location:
        file, row = self._find(row)
        return file.locate(row)

    def home(self, row: int) -> str:
        file, row = self._find(row)
        return file.home(row)

    def _find(self, row: int) -> tuple[Source, int]:
        number = bisect.bisect_right(self._starts, row) - 1
        return self._files[number], row - self._starts[number]


def files_at(address: str) -> list[str]:
    """The file itself, or the data files of a folder. Empty if there are none that can be read in place."""
    if is_url(address) and not is_readable(address):
        with _reporting(address):
            is_folder = not address.startswith("http") and describe_url(address)["type"] == "directory"
            found = data_files(list_url(address)) if is_folder else []
        if not found:
            raise StreamError(f"{redact(address)} is not a JSON, JSONL, parquet or tar file, nor a folder of them.")
        return found
    if os.path.isdir(address):
        return data_files([entry.path for entry in os.scandir(address) if entry.is_file()])
    return [address] if is_readable(address) else []


def is_readable(address: str) -> bool:
    return bool(_READABLE.search(redact(address)))


def data_files(addresses: Sequence[str]) -> list[str]:
    """Those of a folder's files that hold rows. Next to JSON or parquet, a tar file holds their media."""
    candidates = sorted(address for address in addresses if not _NOT_ROWS.fullmatch(os.path.basename(address)))
    chosen = list(filter(is_readable, candidates))
    chosen = [address for address in chosen if not address.lower().endswith(".tar")] or chosen
    left_out = [
        os.path.basename(a) for a in candidates if a not in chosen and a.lower().endswith((*_MAY_BE_ROWS, ".tar"))
    ]
    if chosen and left_out:
        announce(f"In {redact(os.path.dirname(chosen[0]))}, no rows are taken from {', '.join(left_out[:5])}.")
    return chosen


def _open(address: str, cache: Cache) -> Any:
    with _reporting(address):
        place = Place.at(address)
        if place.name.lower().endswith(".parquet"):
            from vlm_data_plugin.sources.parquet_file import ParquetFile  # pyarrow is slow to import

            return ParquetFile(place, cache)
        return (TarShard if place.name.lower().endswith(".tar") else JsonFile)(place, cache)


@contextmanager
def _reporting(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnusableRow) as error:
        raise StreamError(f"{redact(address)} cannot be opened: {error}. Check the path and its storage.") from None


def _blocks_for(groups: Sequence[tuple[int, int]]) -> Blocks | None:
    """From the rows and bytes of parquet row groups. None while they all fit in one window."""
    if (total := sum(size for _, size in groups)) <= _SHUFFLE_WINDOW_BYTES:
        return None
    rows = max(sum(rows for rows, _ in groups) // len(groups), 1)
    return Blocks(rows, max(_SHUFFLE_WINDOW_BYTES * len(groups) // total, 2))
