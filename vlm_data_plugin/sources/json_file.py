"""Reads the records of a JSONL file or a JSON array by their byte offsets.

A file that is compressed, remote or in UTF-16 is read from a plain UTF-8 copy in the cache. The file is opened again
for each read. This is safe across forks, and a folder with any number of files keeps no file descriptors open.
"""

import errno
import itertools
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from vlm_data_plugin.errors import BadRow, Reason, StreamError
from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.sources.json_index import SUFFIX, Index, Span, write_index
from vlm_data_plugin.sources.json_scanners import WHITESPACE
from vlm_data_plugin.sources.text import HOW_TO_CONVERT, is_plain, write_plain
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.remote import download, is_url
from vlm_data_plugin.storage.stored_file import StoredFile
from vlm_data_plugin.types import Location, Record

MOST_RECORD_BYTES = 256 * 2**20

_CHECK_SECONDS = 5  # the minimum interval between checks of a remote file for changes
_LEADING_BYTES = 2**12  # how much of a record is searched to find the line on which its text starts
_ROWS_PER_READ, _BYTES_PER_READ = 512, 8 * 2**20  # opening the file for each record is slow on network storage


class JsonFile:
    """A source for the records of one JSON file. Reads check that the file has not changed since it was indexed."""

    def __init__(self, place: StoredFile, cache: Cache) -> None:
        self._place = place
        self._cache = cache
        self._next_check = time.monotonic() + _CHECK_SECONDS
        self._data, self._index = self._open(place)
        self.fingerprint = self._index.digest

    def __len__(self) -> int:
        return self._index.rows

    def read(self, row: int) -> Record:
        text, span = self._fetch(row, MOST_RECORD_BYTES)
        if span.stop - span.start > MOST_RECORD_BYTES:
            raise BadRow(Reason.TOO_LARGE, f"the record is over the limit of {format_bytes(MOST_RECORD_BYTES)}.")
        return parse_record(text)

    def annotations(self, rows: range) -> Iterator[Record | None]:
        """Yields each of these consecutive records, or None for a broken record. Small records are read together."""
        for start in range(0, len(rows), _ROWS_PER_READ):
            together = rows[start : start + _ROWS_PER_READ]
            sizes = self.record_sizes(together)
            if sum(sizes) > _BYTES_PER_READ:
                yield from (_unless_broken(partial(self.read, row)) for row in together)
                continue
            text, _ = self._fetch(together[0], _BYTES_PER_READ, last_row=together[-1])
            for first, following in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
                yield _unless_broken(partial(parse_record, text[first : following - self._index.is_array]))

    def locate(self, row: int) -> Location:
        text, span = self._fetch(row, _LEADING_BYTES)
        indent = len(text) - len(text.lstrip(WHITESPACE))
        return Location(self._place.name, row, span.line + text.count(b"\n", 0, indent))

    def home(self, row: int) -> str:
        return os.path.dirname(self._place.base)

    def record_sizes(self, rows: Sequence[int]) -> list[int]:
        """Returns the size in bytes of each record, using only the index."""
        try:
            return self._index.sizes(rows)
        except FileNotFoundError:
            self._reopen()
            return self._index.sizes(rows)

    def _fetch(self, row: int, most_bytes: int, last_row: int | None = None) -> tuple[bytes, Span]:
        """Returns the bytes and the span of a record, or of all records up to `last_row`.

        Only the leading bytes are returned if there are more than `most_bytes`.
        """
        if not 0 <= row < len(self):
            raise IndexError(f"{self._place.name} has no row {row}")
        for _ in range(3):
            place = None
            try:
                span = self._index.span(row)
                if last_row is not None:
                    span = span._replace(stop=self._index.span(last_row).stop)
                size = span.stop - span.start
                with open(self._data, "rb", buffering=0, opener=_without_blocking) as file:
                    wanted = size if size <= most_bytes else _LEADING_BYTES
                    text = os.pread(file.fileno(), wanted, span.start) if file.seekable() else b""
                place = self._now()
                if place == self._place:
                    return text, span
            except FileNotFoundError:
                pass
            self._reopen(place)
        raise self._place.changed("keeps changing")

    def _now(self) -> StoredFile:
        """Returns the file's current identity. The server of a remote file is asked only at intervals.

        A remote file is read from a cached copy, which stays valid even if the original changes. The check is still
        needed, because a new export may have replaced the media files that the records refer to.
        """
        if not is_url(self._place.address):
            return self._place.now()
        started = time.monotonic()
        if started < self._next_check:
            return self._place
        try:
            return self._place.now()
        except OSError:
            return self._place
        finally:  # a slow or dead server must not slow down the reading of rows
            self._next_check = time.monotonic() + max(_CHECK_SECONDS, 20 * (time.monotonic() - started))

    def _reopen(self, place: StoredFile | None = None) -> None:
        """Opens the file again after its timestamp changed or the cache was deleted.

        Raises StreamError if the content has changed too.
        """
        logger.debug("Opening %s again, because its version changed or its index was deleted.", self._place.name)
        place = place or self._now()
        data, index = self._open(place)
        if index.digest != self.fingerprint:
            raise place.changed("was rewritten")
        self._place, self._data, self._index = place, data, index

    def _open(self, place: StoredFile) -> tuple[Path, Index]:
        """Returns the path of a local, plain UTF-8 version of the file, and its index. Makes a copy only if needed."""
        if not is_url(place.address):
            return self._open_local(place, Path(place.address))
        copy = self._cache.derived(place.name, place.cache_key, ".download", partial(_download, place))
        try:
            return self._open_local(place, copy)
        except StreamError:  # the download may be incomplete, which goes unnoticed if the server reports no size
            copy.unlink(missing_ok=True)
            raise

    def _open_local(self, place: StoredFile, data: Path) -> tuple[Path, Index]:
        derived = partial(self._cache.derived, place.name, place.cache_key)
        with data.open("rb") as file:
            if not is_plain(file):
                data = derived(".utf8", partial(write_plain, data, name=place.name))

        def build(path: Path) -> None:
            logger.debug("Indexing %s.", place.name)
            with data.open("rb") as source, path.open("w+b") as out:
                write_index(source, out, place.name)
            if not is_url(place.address) and StoredFile.in_this_run(place.address, self._cache) != place:
                raise StreamError(
                    f"{place.name} changed while it was being indexed. Start again once it is fully written."
                )

        for _ in range(2):
            path = derived(SUFFIX, build)
            index = Index.load(path)
            if index:
                logger.debug("Reading the %d rows of %s through the index %s.", index.rows, place.name, path)
                return data, index
            logger.debug("The index %s is damaged or gone.", path)
            path.unlink(missing_ok=True)
        raise StreamError(
            f"The index of {place.name} keeps being deleted. "
            "Set cache_dir to a folder that is not cleaned automatically."
        )


def _download(place: StoredFile, out: Path) -> None:
    """Downloads the file to `out`.

    Raises a transient error if the response is a web page or has the wrong size, so that the download is retried and
    the bad copy is never cached.
    """
    download(place.address, out, math.inf)
    with out.open("rb") as file:
        if file.read(_LEADING_BYTES).lstrip(WHITESPACE).startswith(b"<"):
            raise OSError(errno.EIO, "the server sent a web page in its place", place.name)
    size = out.stat().st_size
    if place.size and size != place.size:
        place.now()  # raises StreamError if the file has been replaced by a file of a different size
        raise OSError(errno.EIO, f"the server sent {size:,} of its {place.size:,} bytes", place.name)


def _unless_broken(read: Callable[[], Record]) -> Record | None:
    try:
        return read()
    except BadRow:
        return None


def _without_blocking(path: str, flags: int) -> int:
    """Opens the file with O_NONBLOCK, because a normal open would hang if the file had been replaced by a pipe."""
    return os.open(path, flags | os.O_NONBLOCK)


def parse_record(text: bytes) -> Record:
    """Parses the bytes of one record. Raises BadRow unless the bytes are a JSON object in UTF-8."""
    try:
        # Concatenated files can have byte order marks in the middle.
        record = json.loads(text.decode().strip("\ufeff\x1a \t\r\n,"))
    except UnicodeDecodeError as error:
        raise BadRow(
            Reason.MALFORMED_RECORD, f"byte {error.start} of the record is not UTF-8. {HOW_TO_CONVERT}"
        ) from None
    except RecursionError:
        raise BadRow(Reason.TOO_LARGE, "the record is nested too deeply.") from None
    except ValueError as error:
        is_comment = text.lstrip().startswith((b"#", b"/", b"`"))
        hint = " JSON does not allow comments or Markdown code fences." if is_comment else ""
        raise BadRow(Reason.MALFORMED_RECORD, f"the record is not valid JSON ({error}).{hint}") from None
    if not isinstance(record, dict):
        raise BadRow(Reason.MALFORMED_RECORD, f"the record is a {type(record).__name__}, not a JSON object.")
    return record
