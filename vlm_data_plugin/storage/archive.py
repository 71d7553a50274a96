"""Random access to the members of a tar or zip file, through an index in the cache. Nothing is extracted."""

import contextlib
import errno
import json
import os
import posixpath
import sqlite3
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from vlm_data_plugin.errors import BadRow, Reason, StreamError
from vlm_data_plugin.hashing import RecordHash, hash_record
from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.storage.cache import Cache, require_cached
from vlm_data_plugin.storage.stored_file import StoredFile

MOST_MEDIA_BYTES = 4 * 2**30

_MOST_HASHED_BYTES = 16 * 2**20  # of a record
_HASHED_MEDIA_BYTES = 2**12  # from its start, with its size
_ZIP_HEADER = struct.Struct("<26xHH")  # up to the lengths of the name and the extra field
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE members (
    name TEXT PRIMARY KEY, sample INT, start INT, size INT, packed INT, method INT, crc INT, hash INT, text_hash INT
);
CREATE INDEX by_sample ON members (sample);
"""
_TOTALS = """
CREATE TABLE totals AS
SELECT COUNT(*), TOTAL(start), TOTAL(size), TOTAL(crc * (1 + sample % 1009)), TOTAL(hash * (1 + sample % 1009))
FROM members
"""


class _Member(NamedTuple):
    """A row of the index, but for its `sample`."""

    name: str
    start: int  # of its bytes in a tar file, and of its header in a zip file
    size: int
    packed: int  # its size as it is stored
    method: int | None  # of compression; None in a tar file
    crc: int  # in a tar file, the checksum of its header
    hash: int | None = None  # in a tar file; these two are a `RecordHash` for a .json member
    text_hash: int | None = None


class Archive:
    """A zip or uncompressed tar file, on a disk or at a URL. It is indexed when it is made, and holds nothing open."""

    def __init__(self, place: StoredFile, cache: Cache) -> None:
        self.place = place
        self._cache = cache
        (self.totals,) = self.query("SELECT * FROM totals")  # these stay the same when the file is only touched

    def query(self, sql: str, *values: str | int) -> list[tuple[Any, ...]]:
        """Asks the index, whose main table is `members`.

        `sample` numbers the runs of members whose names agree up to the first dot, as in WebDataset.
        """
        index = self._cache.derived(self.place.name, self.place.cache_key, ".v3.members", self._build)
        try:
            members = sqlite3.connect(f"{index.as_uri()}?immutable=1", uri=True)
        except sqlite3.OperationalError:
            require_cached(str(index))
            raise
        with contextlib.closing(members):
            return members.execute(sql, values).fetchall()

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def read(self, name: str) -> bytes:
        """Returns the bytes of a member.

        Raises FileNotFoundError if there is no such member, BadRow if the member is too large or damaged, and
        StreamError if the archive has been replaced.
        """
        try:
            return self._read(name)
        finally:  # so that the check covers all that was read
            place = self.place.now()
            if place != self.place:
                logger.debug("Opening %s again, since it was touched.", place.name)
                if Archive(place, self._cache).totals != self.totals:
                    raise place.changed("was rewritten")
                self.place = place

    def _find(self, name: str) -> _Member | None:
        listed = _normalised(name)
        # Many zip tools write UTF-8 names without saying so, and those are listed as if they were code page 437.
        garbled = listed.encode().decode("cp437")
        found = self.query("SELECT start, size, packed, method, crc FROM members WHERE name IN (?, ?)", listed, garbled)
        return _Member(name, *found[0]) if found else None

    def _read(self, name: str) -> bytes:
        label, member = f"{self.place.name}/{name}", self._find(name)
        if member is None:
            raise FileNotFoundError(errno.ENOENT, "no such file", label)
        if member.size > MOST_MEDIA_BYTES:
            raise BadRow(Reason.TOO_LARGE, f"{label} is over the limit of {format_bytes(MOST_MEDIA_BYTES)}.", label)
        with self.place.open() as file:
            file.seek(member.start)
            if member.method is None:
                return file.read(member.size)
            entry = zipfile.ZipInfo(name)
            entry.file_size, entry.compress_size = member.size, member.packed
            entry.compress_type, entry.CRC = member.method, member.crc
            try:
                name_bytes, extra_bytes = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
                file.seek(name_bytes + extra_bytes, os.SEEK_CUR)
                return zipfile.ZipExtFile(file, "r", entry).read(member.size)
            except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError) as error:
                raise BadRow(Reason.UNDECODABLE_MEDIA, f"{label} cannot be unpacked ({error}).", label) from None

    def _build(self, path: Path) -> None:
        list_members = _zip_members if self.place.name.lower().endswith(".zip") else _tar_members
        with self.place.open(2**20, retries=True) as file, contextlib.closing(sqlite3.connect(path)) as index:
            try:
                index.executescript(_SCHEMA)
                index.executemany(
                    "REPLACE INTO members VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", _numbered(list_members(file))
                )
                index.execute(_TOTALS)
                index.commit()
            except sqlite3.OperationalError as error:
                if "disk is full" in str(error):  # SQLite gives no errno
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
                raise
            except (tarfile.TarError, zipfile.BadZipFile) as error:
                raise StreamError(
                    f"{self.place.name} cannot be listed ({error}). It must be a whole zip or uncompressed tar file."
                ) from None


class Shard(str):
    """The path or URL of the tar file that a record comes from, with that file's members at hand."""

    archive: Archive


def _tar_members(file: BinaryIO) -> Iterator[_Member]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        extents = {}
        for member in iter(archive.next, None):
            archive.members.clear()  # type: ignore[attr-defined]  # or tarfile keeps every header in memory
            if member.isfile():
                extents[member.name] = member.offset_data, member.size
            # tar stores a second name for the same file as a link.
            target = member.linkname if member.islnk() else member.name
            if target in extents:
                start, size = extents[target]
                yield _Member(member.name, start, size, size, None, member.chksum, *_hash_at(file, member, start, size))


def _hash_at(file: BinaryIO, member: tarfile.TarInfo, start: int, size: int) -> RecordHash | tuple[()]:
    """Hashing while the headers are scanned saves a request for each member later. Broken JSON has no hash."""
    file.seek(start)
    if not member.name.lower().endswith(".json"):
        return RecordHash(xxhash.xxh32_intdigest(file.read(min(size, _HASHED_MEDIA_BYTES)), seed=size))
    try:
        return (size <= _MOST_HASHED_BYTES and hash_record(json.loads(file.read(size)))) or ()
    except (ValueError, RecursionError):
        return ()


def _zip_members(file: BinaryIO) -> Iterator[_Member]:
    for entry in zipfile.ZipFile(file).infolist():
        if not entry.is_dir():
            yield _Member(
                entry.filename,
                entry.header_offset,
                entry.file_size,
                entry.compress_size,
                entry.compress_type,
                entry.CRC,
            )


def _numbered(members: Iterator[_Member]) -> Iterator[tuple[str | int | None, ...]]:
    """The rows of the index: each member that is not hidden, with the number of its sample."""
    sample, previous_key = -1, None
    for member in members:
        name = _normalised(member.name)
        folder, base = posixpath.split(name)
        if base.startswith("."):  # such as the ._ files that macOS adds
            continue
        key = folder, base.partition(".")[0]
        if key != previous_key:
            sample += 1
            previous_key = key
        yield name, sample, *member[1:]


def _normalised(name: str) -> str:
    """Without a leading `./`, and with bytes that are not UTF-8 spelt out, since SQLite refuses those."""
    return posixpath.normpath(name).encode(errors="backslashreplace").decode()
