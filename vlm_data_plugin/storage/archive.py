"""Reads any member of a tar or zip file by using an index in the cache. The archive is never extracted."""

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
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.stored_file import StoredFile

MOST_MEDIA_BYTES = 4 * 2**30

_MOST_HASHED_BYTES = 16 * 2**20  # a larger .json member gets no hash
_HASHED_MEDIA_BYTES = 2**12  # a media file's hash covers this many leading bytes and the file's size
_ZIP_HEADER = struct.Struct("<26xHH")  # a member's local header; unpacks the lengths of the name and the extra field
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
    """A row of the index's `members` table, without the `sample` column.

    Attributes:
        name: The member's path inside the archive.
        start: The byte offset of the member's data in a tar file, or of the member's header in a zip file.
        size: The uncompressed size in bytes.
        packed: The size in bytes as stored in the archive.
        method: The zip compression method, or None in a tar file.
        crc: The CRC of the data in a zip file, or the checksum of the member's header in a tar file.
        hash: A hash of the content, in a tar file only. For a .json member, this is `RecordHash.whole`.
        text_hash: `RecordHash.text`, only for a .json member of a tar file.
    """

    name: str
    start: int
    size: int
    packed: int
    method: int | None
    crc: int
    hash: int | None = None
    text_hash: int | None = None


class Archive:
    """A zip file or an uncompressed tar file, on a disk or at a URL.

    The constructor builds the index unless the cache has it, and raises StreamError if the members cannot be listed. No
    file stays open between calls.

    Attributes:
        place: The archive file, as it was at the last check for changes.
        totals: The number of members, and sums over their offsets, sizes, checksums and hashes. The totals stay the
            same if only the file's timestamps change, so different totals mean different content.
    """

    def __init__(self, place: StoredFile, cache: Cache) -> None:
        self.place = place
        self._cache = cache
        (self.totals,) = self.query("SELECT * FROM totals")

    def query(self, sql: str, *values: str | int) -> list[tuple[Any, ...]]:
        """Runs an SQL query on the index with `values` as its parameters, and returns all result rows.

        The main table is `members`, which has the columns of `_Member` and a `sample` column. As in WebDataset,
        consecutive members belong to the same sample if their names are equal up to the first dot.
        """
        index = self._cache.derived(self.place.name, self.place.cache_key, ".v3.members", self._build)
        try:
            members = sqlite3.connect(f"{index.as_uri()}?immutable=1", uri=True)
        except sqlite3.OperationalError as error:  # the cache has just been deleted, or its disk is unavailable
            raise OSError(errno.EIO, str(error), str(index)) from None
        with contextlib.closing(members):
            return members.execute(sql, values).fetchall()

    def has(self, name: str) -> bool:
        """Returns whether the archive has a member with this name."""
        return self._find(name) is not None

    def read(self, name: str, most_bytes: int = MOST_MEDIA_BYTES) -> bytes:
        """Returns the uncompressed bytes of a member.

        Raises:
            FileNotFoundError: If there is no such member.
            BadRow: If the member is damaged, or larger than `most_bytes`.
            StreamError: If the archive has been replaced with different content.
        """
        try:
            return self._read(name, most_bytes)
        finally:  # check for changes after reading, so that a change during the read is also detected
            place = self.place.now()
            if place != self.place:
                logger.debug("Opening %s again, because its timestamp or version changed.", place.name)
                if Archive(place, self._cache).totals != self.totals:
                    raise place.changed("was rewritten")
                self.place = place

    def _find(self, name: str) -> _Member | None:
        listed = _normalised(name)
        # Many zip tools write UTF-8 names without setting the UTF-8 flag. zipfile decodes such names as code page 437.
        garbled = listed.encode().decode("cp437")
        found = self.query("SELECT start, size, packed, method, crc FROM members WHERE name IN (?, ?)", listed, garbled)
        return _Member(name, *found[0]) if found else None

    def _read(self, name: str, most_bytes: int) -> bytes:
        label, member = f"{self.place.name}/{name}", self._find(name)
        if member is None:
            raise FileNotFoundError(errno.ENOENT, "no such file", label)
        if member.size > most_bytes:
            raise BadRow(Reason.TOO_LARGE, f"{label} is over the limit of {format_bytes(most_bytes)}.", label)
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
                if "disk is full" in str(error):  # SQLite's errors have no errno
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
                raise
            except (tarfile.TarError, zipfile.BadZipFile) as error:
                raise StreamError(
                    f"The contents of {self.place.name} cannot be listed ({error}). "
                    "The file must be a complete zip file or a complete, uncompressed tar file."
                ) from None


class Shard(str):
    """The path or URL of the tar file that a record comes from. `archive` reads the members of that file."""

    archive: Archive


def _tar_members(file: BinaryIO) -> Iterator[_Member]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        extents = {}
        for member in iter(archive.next, None):
            # tarfile would keep every header in memory if this list were not cleared.
            archive.members.clear()  # type: ignore[attr-defined]
            if member.isfile():
                extents[member.name] = member.offset_data, member.size
            # tar stores a second name for the same file as a hard link.
            target = member.linkname if member.islnk() else member.name
            if target in extents:
                start, size = extents[target]
                yield _Member(member.name, start, size, size, None, member.chksum, *_hash_at(file, member, start, size))


def _hash_at(file: BinaryIO, member: tarfile.TarInfo, start: int, size: int) -> RecordHash | tuple[()]:
    """Returns the hash of a tar member, or an empty tuple for JSON that is invalid or too large.

    Members are hashed during the scan of the headers, because hashing later would cost a request for each member.
    """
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
    """Yields the rows of the index: each member that is not a hidden file, with the number of its sample."""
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
    """Returns the name without a leading `./`. Bytes that are not UTF-8 are escaped, because SQLite rejects them."""
    return posixpath.normpath(name).encode(errors="backslashreplace").decode()
