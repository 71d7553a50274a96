"""Makes one source of a dataset: opens its files, each by its format, and joins or slices their rows."""

import bisect
import copy
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import xxhash
from tqdm import tqdm

from vlm_data_plugin.errors import BadRow, StreamError, UnusableRow
from vlm_data_plugin.hashing import RecordHash, hash_record
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.sources.folders import announce_unused_files, data_files, is_readable
from vlm_data_plugin.sources.json_file import JsonFile
from vlm_data_plugin.sources.tar_shard import TarShard
from vlm_data_plugin.storage.cache import Cache, Evicted, require_cached
from vlm_data_plugin.storage.disk_watch import require_folders
from vlm_data_plugin.storage.remote import describe_url, is_url, list_url, redact
from vlm_data_plugin.storage.retries import is_read_failure, with_retries
from vlm_data_plugin.storage.server_watch import require_answer
from vlm_data_plugin.storage.stored_file import StoredFile
from vlm_data_plugin.types import Blocks, Location, Record

S = TypeVar("S")
T = TypeVar("T")

_SHUFFLE_WINDOW_BYTES = 4 * 2**30
_URLS_AT_ONCE = 16
_FEWEST_ROWS_PER_THREAD = 16


class Files:
    """A source of the records of JSON, parquet and tar files, one file after another.

    Making it indexes every file, and raises StreamError for one that cannot be read. Every file has then worked, so
    a read raises Outage if its folder or its server is away.
    """

    def __init__(self, addresses: Sequence[str], cache: Cache, parses_json: bool = True) -> None:
        """`parses_json` is about the columns of parquet files that hold JSON as text."""
        opened = _open_all(addresses, cache, parses_json)
        self._files = [file for _, file in opened]
        self._cache_keys = [place.cache_key for place, _ in opened]
        self._cache = cache
        self.addresses = addresses
        self._addresses = [address if is_url(address) else os.path.abspath(address) for address in addresses]
        self._names = [os.path.basename(redact(address)) for address in addresses]
        self.features = [file.features for file in self._files if hasattr(file, "features")]  # of each parquet file
        self._starts = [0, *itertools.accumulate(map(len, self._files))]
        self.fingerprint = xxhash.xxh3_128_hexdigest("".join(file.fingerprint for file in self._files).encode())
        row_groups = [group for file in self._files for group in getattr(file, "groups", ())]
        self.blocks = _blocks_for(row_groups)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> Record:
        return self._ask(row, lambda file, number: file.read(number))

    def locate(self, row: int) -> Location:
        return self._ask(row, lambda file, number: file.locate(number))

    def home(self, row: int) -> str:
        number, row = self._find(row)
        return self._files[number].home(row)

    def record_sizes(self, rows: Sequence[int]) -> list[int]:
        places = list(map(self._find, rows))
        sizes: dict[tuple[int, int], int] = {}
        for number, group in itertools.groupby(sorted(places), key=lambda place: place[0]):
            own = list(group)
            sizes.update(zip(own, record_sizes(self._files[number], [row for _, row in own]), strict=True))
        return [sizes[place] for place in places]

    def record_hashes(self, rows: Sequence[int], with_media: bool) -> list[RecordHash | None]:
        """Keeps the result in the cache, so that the ranks of a node and later runs do not read the records again."""
        wanted: list[tuple[int, list[int]]] = []
        for number, places in itertools.groupby(map(self._find, sorted(rows)), key=lambda place: place[0]):
            own = [row for _, row in places]
            parts = _URLS_AT_ONCE if is_url(self._addresses[number]) else 1  # each row may cost requests
            size = max(math.ceil(len(rows) / parts), _FEWEST_ROWS_PER_THREAD)
            wanted += [(number, own[start : start + size]) for start in range(0, len(own), size)]

        def hash_file(number: int, own_rows: list[int]) -> list[RecordHash | None]:
            with _reporting(self._addresses[number]), _noticing_outages(self._addresses[number]):
                return with_retries(partial(record_hashes, self._files[number], own_rows, with_media))

        def build(path: Path) -> None:
            parts = _side_by_side(self._addresses, lambda part: hash_file(*part), wanted, "Hashing records")
            path.write_text(json.dumps(list(itertools.chain(*parts))))

        path = self._cache.evictable(repr((self._cache_keys, wanted, with_media)), ".v2.hashes", build)
        try:
            hashes = dict(zip(sorted(rows), json.loads(path.read_bytes()), strict=True))
        except FileNotFoundError:
            require_cached(str(path))
            raise
        return [hashes[row] and RecordHash(*hashes[row]) for row in rows]

    @property
    def has_known_features(self) -> bool:
        """Whether its records are sure to be those that `datasets` would give."""
        return all(features.are_known for features in self.features)

    @property
    def file_rows(self) -> list[tuple[str, int]]:
        """The name of each file, without its folder, and the rows that it gives."""
        counts = [stop - start for start, stop in itertools.pairwise(self._starts)]
        return list(zip(self._names, counts, strict=True))

    def first_rows(self, counts: Sequence[int]) -> "Files":
        """A source of only so many rows from the start of each file."""
        shorter = copy.copy(self)
        shorter._starts = [0, *itertools.accumulate(counts)]
        return shorter

    def _ask(self, row: int, question: Callable[[Source, int], T]) -> T:
        """Puts it to the file that has the row."""
        number, row = self._find(row)
        ask = partial(question, self._files[number], row)
        try:
            with _noticing_outages(self._addresses[number]):
                return ask()
        except (FileNotFoundError, Evicted):  # its folder has just come back, or the cache was deleted
            with _noticing_outages(self._addresses[number]):
                return ask()

    def _find(self, row: int) -> tuple[int, int]:
        """The number of the file that has the row, and the row's number in it."""
        number = bisect.bisect_right(self._starts, row) - 1
        return number, row - self._starts[number]


def record_sizes(source: Source, rows: Sequence[int]) -> list[int]:
    """The bytes of each of these records, without reading them. It is 0 where no index tells."""
    sizes: list[int] = source.record_sizes(rows) if hasattr(source, "record_sizes") else [0] * len(rows)
    return sizes


def record_hashes(source: Source, rows: Sequence[int], with_media: bool) -> list[RecordHash | None]:
    """Returns the `hash_record` of each of these records. A broken record has None."""

    def read_and_hash(row: int) -> RecordHash | None:
        try:
            return hash_record(source.read(row), with_media)
        except BadRow:
            return None

    return (
        source.record_hashes(rows, with_media) if hasattr(source, "record_hashes") else list(map(read_and_hash, rows))
    )


def files_at(address: str) -> list[str]:
    """The file itself, or the data files of a folder. Empty if there are none that can be read in place."""
    entries = entries_at(address)
    if entries == [address]:
        return entries
    chosen = data_files(entries)
    if chosen:
        announce_unused_files(address, entries, chosen)
    elif is_url(address):
        raise StreamError(f"{redact(address)} is not a JSON, JSONL, parquet or tar file, nor a folder of them.")
    return chosen


def entries_at(address: str) -> list[str]:
    """A file that can be read in place, or all the files of a folder, in the order of its listing."""
    if is_url(address) and not is_readable(address):
        with _reporting(address):
            is_folder = not address.startswith("http") and _is_remote_folder(address)
            return list_url(address) if is_folder else []
    if os.path.isdir(address):
        return [entry.path for entry in os.scandir(address) if not _is_no_file(entry)]
    return [address] if is_readable(address) else []


def _is_no_file(entry: os.DirEntry[str]) -> bool:
    """A pipe counts as a file, so that opening it says what is wrong with it."""
    return not entry.is_file() and (entry.is_dir() or not os.path.exists(entry))


def _is_remote_folder(url: str) -> bool:
    return with_retries(partial(describe_url, url)).is_folder


def _open_all(addresses: Sequence[str], cache: Cache, parses_json: bool) -> list[tuple[StoredFile, Source]]:
    def open_one(address: str) -> tuple[StoredFile, Source]:
        with _reporting(address):
            place = with_retries(partial(StoredFile.in_this_run, address, cache))
            return place, with_retries(partial(_open, place, cache, parses_json))

    return _side_by_side(addresses, open_one, addresses, "Indexing")


def _side_by_side(addresses: Sequence[str], action: Callable[[S], T], files: Sequence[S], title: str) -> list[T]:
    """Uses threads for URLs, whose time goes in waiting. Threads would only slow files on a disk."""
    with ThreadPoolExecutor(_URLS_AT_ONCE, "vlm-stream index") as threads:
        results = threads.map(action, files) if any(map(is_url, addresses)) else map(action, files)
        return list(tqdm(results, title, len(files), unit="file", delay=0.5, disable=len(files) < 2))


def _open(place: StoredFile, cache: Cache, parses_json: bool) -> Source:
    name = place.name.lower()
    if name.endswith(".parquet"):
        from vlm_data_plugin.sources.parquet_file import ParquetFile  # pyarrow is slow to import

        return ParquetFile(place, cache, parses_json)
    if name.endswith(".tar"):
        return TarShard(place, cache)
    return JsonFile(place, cache)


@contextmanager
def _noticing_outages(address: str) -> Iterator[None]:
    """For reading a file that has been opened."""
    try:
        yield
    except (OSError, BadRow) as error:
        if is_url(address) and is_read_failure(error):
            require_answer(address)
        elif not is_url(address) and isinstance(error, OSError):
            require_folders(address)
        raise


@contextmanager
def _reporting(address: str) -> Iterator[None]:
    """A fault in opening a dataset is no one row's, so it stops the run."""
    try:
        yield
    except (OSError, UnusableRow) as error:
        raise StreamError(
            f"{redact(address)} cannot be opened: {str(error).rstrip('.')}. Check the path and its storage."
        ) from None


def _blocks_for(groups: Sequence[tuple[int, int]]) -> Blocks | None:
    """From the rows and bytes of parquet row groups. None while they all fit in one window."""
    total_bytes = sum(size for _, size in groups)
    if total_bytes <= _SHUFFLE_WINDOW_BYTES:
        return None
    mean_rows = sum(rows for rows, _ in groups) // len(groups)
    groups_in_window = _SHUFFLE_WINDOW_BYTES * len(groups) // total_bytes
    return Blocks(rows=max(mean_rows, 1), at_once=max(groups_in_window, 2))


class Slices:
    """A source of some runs of another's rows.

    Rows are numbered from 0 across the slices, and located by their number in their own file.
    """

    def __init__(self, source: Source, slices: Sequence[range]) -> None:
        self.whole = source
        self._slices = slices
        self._starts = [0, *itertools.accumulate(map(len, slices))]
        bounds = [(each.start, each.stop) for each in slices]
        self.fingerprint = xxhash.xxh3_128_hexdigest(f"{source.fingerprint} {bounds}".encode())
        self.blocks = getattr(source, "blocks", None)
        if isinstance(source, Files):  # so that a repair of the files can be told from a change of the slices
            self.file_rows = [*source.file_rows, (f"rows {bounds}", len(self))]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> Record:
        return self.whole.read(self._find(row))

    def locate(self, row: int) -> Location:
        return self.whole.locate(self._find(row))

    def home(self, row: int) -> str:
        return self.whole.home(self._find(row))

    def record_sizes(self, rows: Sequence[int]) -> list[int]:
        return record_sizes(self.whole, list(map(self._find, rows)))

    def record_hashes(self, rows: Sequence[int], with_media: bool) -> list[RecordHash | None]:
        return record_hashes(self.whole, list(map(self._find, rows)), with_media)

    def _find(self, row: int) -> int:
        """The row's number in the whole source."""
        number = bisect.bisect_right(self._starts, row) - 1
        return self._slices[number][row - self._starts[number]]
