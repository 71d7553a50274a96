"""Builds one source for a dataset: opens each file according to its format, and joins or slices the files' rows."""

import bisect
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import xxhash
from tqdm import tqdm

from vlm_data_plugin.errors import BadRow, Outage, StreamError, UnusableRow
from vlm_data_plugin.hashing import RecordHash, hash_record
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.sources.folders import announce_unused_files, data_files, is_readable
from vlm_data_plugin.sources.json_file import JsonFile
from vlm_data_plugin.sources.tar_shard import TarShard
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.outages import reading, with_retries
from vlm_data_plugin.storage.remote import describe_url, is_url, list_url, redact
from vlm_data_plugin.storage.stored_file import StoredFile
from vlm_data_plugin.types import Location, Record

S = TypeVar("S")
T = TypeVar("T")
Span = list[int]  # the index of a file, and a start and a stop among the rows of that file

_URLS_AT_ONCE = 16
_FEWEST_ROWS_PER_THREAD = 16


class Place(NamedTuple):
    """A record's file and its row there, with the fingerprint and the number of rows that this file has."""

    source: str
    row: int
    fingerprint: str
    rows: int


class Files:
    """A source that concatenates the records of JSON, parquet and tar files.

    The constructor indexes every file, and raises StreamError if a file cannot be read. Every file is then known to
    have worked, so the file is its own witness if a later read fails.

    Args:
        addresses: The paths or URLs of the files, in the order of their rows.
        cache: Stores the indexes and the local copies.
        parses_json: Whether to parse the parquet columns that are declared as JSON and stored as text.
    """

    def __init__(self, addresses: Sequence[str], cache: Cache, parses_json: bool = True) -> None:
        opened = _open_all(addresses, cache, parses_json)
        self._files = [file for _, file in opened]
        self._cache_keys = [place.cache_key for place, _ in opened]
        self._public_names = [place.name for place, _ in opened]
        self.version = repr(self._cache_keys)
        self._cache = cache
        self.addresses = addresses
        self._addresses = [address if is_url(address) else os.path.abspath(address) for address in addresses]
        self._names = [os.path.basename(redact(address)) for address in addresses]
        self.features = [file.features for file in self._files if hasattr(file, "features")]  # one per parquet file
        self._starts = [0, *itertools.accumulate(map(len, self._files))]
        self.fingerprint = xxhash.xxh3_128_hexdigest("".join(file.fingerprint for file in self._files).encode())
        self.groups = [group for file in self._files for group in getattr(file, "groups", ())]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> Record:
        number, row = self._find(row)
        return self._use(number, lambda file: file.read(row))

    def locate(self, row: int) -> Location:
        number, row = self._find(row)
        return self._use(number, lambda file: file.locate(row))

    def home(self, row: int) -> str:
        number, row = self._find(row)
        return self._files[number].home(row)

    def place_of(self, row: int) -> Place:
        """Returns the file of a record and the record's row in that file, without reading the record."""
        number, row = self._find(row)
        return Place(self._public_names[number], row, self._files[number].fingerprint, len(self._files[number]))

    def annotations(self, rows: range) -> Iterator[Record | None]:
        """Yields each record without its embedded media, or None for a broken record."""
        for number, (start, stop) in enumerate(itertools.pairwise(self._starts)):
            own = range(max(rows.start, start) - start, min(rows.stop, stop) - start)
            if own:
                with reading(self._addresses[number], str(self._cache.root)):
                    yield from annotations(self._files[number], own)

    def record_sizes(self, rows: Sequence[int]) -> list[int]:
        """Returns the size in bytes of each record, or 0 for a record in a file whose index has no sizes."""
        places = list(map(self._find, rows))
        sizes: dict[tuple[int, int], int] = {}
        for number, group in itertools.groupby(sorted(places), key=lambda place: place[0]):
            own = list(group)
            sizes.update(zip(own, record_sizes(self._files[number], [row for _, row in own]), strict=True))
        return [sizes[place] for place in places]

    def record_hashes(self, rows: Sequence[int], with_media: bool) -> list[RecordHash | None]:
        """Returns the hash of each record, or None for a broken record.

        The result is cached, so that the other ranks of the node and later runs do not read the records again.
        """
        wanted: list[tuple[int, list[int]]] = []
        for number, places in itertools.groupby(map(self._find, sorted(rows)), key=lambda place: place[0]):
            own = [row for _, row in places]
            parts = _URLS_AT_ONCE if is_url(self._addresses[number]) else 1  # each remote row may need requests
            size = max(math.ceil(len(rows) / parts), _FEWEST_ROWS_PER_THREAD)
            wanted += [(number, own[start : start + size]) for start in range(0, len(own), size)]

        def hash_file(number: int, own_rows: list[int]) -> list[RecordHash | None]:
            with _reporting(self._addresses[number]):
                return with_retries(lambda: self._use(number, lambda file: record_hashes(file, own_rows, with_media)))

        def build(path: Path) -> None:
            parts = _side_by_side(self._addresses, lambda part: hash_file(*part), wanted, "Hashing records")
            path.write_text(json.dumps(list(itertools.chain(*parts))))

        key = repr((self._cache_keys, wanted, with_media))
        path = self._cache.evictable_or_temporary(key, ".v2.hashes", build)
        try:
            hashes = dict(zip(sorted(rows), json.loads(Path(path).read_bytes()), strict=True))
        except FileNotFoundError:
            raise Outage(f"{path} was deleted from the cache while it was in use") from None
        return [hashes[row] and RecordHash(*hashes[row]) for row in rows]

    @property
    def has_known_features(self) -> bool:
        """Whether the records are certain to equal the records that `datasets` would return."""
        return all(features.are_known for features in self.features)

    @property
    def file_rows(self) -> list[tuple[str, int]]:
        """The name of each file, without its folder, and the number of rows that the file contributes."""
        counts = [stop - start for start, stop in itertools.pairwise(self._starts)]
        return list(zip(self._names, counts, strict=True))

    def rows_in(self, spans: Sequence[Span]) -> list[range]:
        """Returns the row numbers that each span covers."""
        return [range(self._starts[file] + start, self._starts[file] + stop) for file, start, stop in spans]

    def _use(self, number: int, read: Callable[[Source], T]) -> T:
        """Calls `read` with one of the files. Such a read also needs the file's index or copy in the cache."""
        with reading(self._addresses[number], str(self._cache.root)):
            return read(self._files[number])

    def _find(self, row: int) -> tuple[int, int]:
        """Returns the number of the file that contains the row, and the row's number in that file."""
        number = bisect.bisect_right(self._starts, row) - 1
        return number, row - self._starts[number]


def place_of(source: Source, row: int) -> Place:
    """Returns the file of a record and the record's row in that file, without reading the record."""
    if isinstance(source, Files | Slices):
        return source.place_of(row)
    where = source.locate(row)
    return Place(where.source, where.row, source.fingerprint, len(source))


def annotations(source: Source, rows: range) -> Iterator[Record | None]:
    """Yields each record without decoding or unpacking any embedded media, or None for a broken record."""

    def read(row: int) -> Record | None:
        try:
            return source.read(row)
        except BadRow:
            return None

    yield from source.annotations(rows) if hasattr(source, "annotations") else map(read, rows)


def record_sizes(source: Source, rows: Sequence[int]) -> list[int]:
    """Returns the size in bytes of each record, without reading the records. A size is 0 if no index stores it."""
    sizes: list[int] = source.record_sizes(rows) if hasattr(source, "record_sizes") else [0] * len(rows)
    return sizes


def record_hashes(source: Source, rows: Sequence[int], with_media: bool) -> list[RecordHash | None]:
    """Returns the `hash_record` of each record, or None for a broken record.

    `with_media` says whether media bytes that are embedded in a record are part of its hash.
    """

    def read_and_hash(row: int) -> RecordHash | None:
        try:
            return hash_record(source.read(row), with_media)
        except BadRow:
            return None

    return (
        source.record_hashes(rows, with_media) if hasattr(source, "record_hashes") else list(map(read_and_hash, rows))
    )


def files_at(address: str) -> list[str]:
    """Returns `[address]` for a data file, or the data files of a folder, and logs the files that are left out.

    If there is no file in a format that the plugin reads directly, returns an empty list for a local path, and raises
    StreamError for a URL.
    """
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
    """Returns `[address]` for a file in a supported format, or all the files of a folder in the order of its listing.

    Returns an empty list for any other address.
    """
    if is_url(address) and not is_readable(address):
        with _reporting(address):
            is_folder = not address.startswith("http") and _is_remote_folder(address)
            return list_url(address) if is_folder else []
    if os.path.isdir(address):
        return [entry.path for entry in os.scandir(address) if not _is_no_file(entry)]
    return [address] if is_readable(address) else []


def _is_no_file(entry: os.DirEntry[str]) -> bool:
    """Returns whether the entry is a folder or a broken link.

    A pipe counts as a file, so that opening the pipe later raises an error that explains the problem.
    """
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
    """Applies `action` to each item of `files` with a progress bar, and uses threads if any address is a URL.

    Reading a URL is mostly waiting, so threads help. For files on a disk, threads would only be slower.
    """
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
def _reporting(address: str) -> Iterator[None]:
    """Turns an error in opening a file into StreamError. No single row causes such an error, so the run must stop."""
    try:
        yield
    except (OSError, UnusableRow) as error:
        raise StreamError(
            f"{redact(address)} cannot be opened: {str(error).rstrip('.')}. Check the path and its storage."
        ) from None


class Slices:
    """A source that consists of some ranges of another source's rows.

    Rows are numbered from 0 across all the slices. `locate` still reports a row's number in its own file.
    """

    def __init__(self, source: Source, slices: Sequence[range], name: str) -> None:
        self.whole = source
        self.name = name  # such as train[:90%]
        self._slices = slices
        self._starts = [0, *itertools.accumulate(map(len, slices))]
        bounds = [(each.start, each.stop) for each in slices]
        self.fingerprint = xxhash.xxh3_128_hexdigest(f"{source.fingerprint} {bounds}".encode())
        self.groups = getattr(source, "groups", ())
        if isinstance(source, Files):
            self.version = f"{source.version} {bounds}"
            # This attribute lets a resumed run distinguish repaired files from changed slices
            self.file_rows = [*source.file_rows, (f"rows {bounds}", len(self))]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> Record:
        return self.whole.read(self._find(row))

    def locate(self, row: int) -> Location:
        return self.whole.locate(self._find(row))

    def home(self, row: int) -> str:
        return self.whole.home(self._find(row))

    def place_of(self, row: int) -> Place:
        """Returns the file of a record and the record's row in that file, without reading the record."""
        return place_of(self.whole, self._find(row))

    def annotations(self, rows: range) -> Iterator[Record | None]:
        """Yields each record without its embedded media, or None for a broken record."""
        for start, own in zip(self._starts, self._slices, strict=False):
            yield from annotations(self.whole, own[max(rows.start - start, 0) : max(rows.stop - start, 0)])

    def record_sizes(self, rows: Sequence[int]) -> list[int]:
        """Returns the size in bytes of each record, or 0 if no index stores the size."""
        return record_sizes(self.whole, list(map(self._find, rows)))

    def record_hashes(self, rows: Sequence[int], with_media: bool) -> list[RecordHash | None]:
        """Returns the hash of each record, or None for a broken record."""
        return record_hashes(self.whole, list(map(self._find, rows)), with_media)

    def _find(self, row: int) -> int:
        """Returns the row's number in the whole source."""
        number = bisect.bisect_right(self._starts, row) - 1
        return self._slices[number][row - self._starts[number]]


class Grown(Slices):
    """Files that have gained rows since a run began. The new rows are numbered after all the older rows.

    Args:
        files: The files as they are now.
        spans: Cover all rows of `files`, oldest first. Each has the index of a file, and a start and a stop in that
            file.
    """

    def __init__(self, files: Files, spans: Sequence[Span]) -> None:
        super().__init__(files, files.rows_in(spans), "")
        self.fingerprint, self.file_rows, self.spans = files.fingerprint, files.file_rows, spans
