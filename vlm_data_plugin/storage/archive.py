"""Random access to the members of a tar or zip file, through an index in the cache. Nothing is extracted."""

import contextlib
import posixpath
import sqlite3
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from vlm_data_plugin.errors import BadRow, Reason, StreamError
from vlm_data_plugin.log import format_bytes
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.stored_file import StoredFile

MOST_MEDIA_BYTES = 4 * 2**30

_ZIP_HEADER = struct.Struct("<26xHH")  # up to the lengths of the name and the extra field
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE members (name TEXT PRIMARY KEY, sample INT, start INT, size INT, packed INT, method INT, crc INT);
CREATE INDEX by_sample ON members (sample);
"""

_Member = tuple[str, int, int, int, int | None, int]


class Archive:
    def __init__(self, place: StoredFile, cache: Cache) -> None:
        self.place = place
        self._cache = cache

    def query(self, sql: str, *values: Any) -> list[Any]:
        """`sample` numbers the runs of members whose names agree up to the first dot, as in WebDataset."""
        index = self._cache.derived(self.place.name, self.place.version, ".v1.members", self._build)
        with contextlib.closing(sqlite3.connect(f"{index.as_uri()}?immutable=1", uri=True)) as members:
            return members.execute(sql, values).fetchall()

    def read(self, name: str) -> bytes:
        label = f"{self.place.name}/{name}"
        # Many zip tools write UTF-8 names without saying so, and those are listed as if they were code page 437.
        names = _plain(name), _plain(name).encode().decode("cp437")
        found = self.query("SELECT start, size, packed, method, crc FROM members WHERE name IN (?, ?)", *names)
        if not found:
            raise FileNotFoundError(2, "no such file", label)
        start, size, packed, method, crc = found[0]
        if size > MOST_MEDIA_BYTES:
            raise BadRow(Reason.TOO_LARGE, f"{label} is over the limit of {format_bytes(MOST_MEDIA_BYTES)}.", label)
        with self.place.open() as file:
            file.seek(start)
            if method is None:
                return file.read(size)
            member = zipfile.ZipInfo(name)
            member.file_size, member.compress_size, member.compress_type, member.CRC = size, packed, method, crc
            try:
                file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), 1)
                return zipfile.ZipExtFile(file, "r", member).read(size)
            except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError) as error:
                raise BadRow(Reason.UNDECODABLE_MEDIA, f"{label} cannot be unpacked ({error}).", label) from None

    def _build(self, path: Path) -> None:
        list_members = _zip_members if self.place.name.lower().endswith(".zip") else _tar_members
        with self.place.open(2**20) as file, contextlib.closing(sqlite3.connect(path)) as index, index:
            index.executescript(_SCHEMA)
            try:
                index.executemany("REPLACE INTO members VALUES (?, ?, ?, ?, ?, ?, ?)", _numbered(list_members(file)))
            except (tarfile.TarError, zipfile.BadZipFile) as error:
                raise StreamError(
                    f"{self.place.name} cannot be listed ({error}). It must be a whole zip or uncompressed tar file."
                ) from None


def _tar_members(file: BinaryIO) -> Iterator[_Member]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        places = {}
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if member.isfile():
                places[member.name] = member.offset_data, member.size
            # tar stores a second name for the same file as a link.
            if place := places.get(member.linkname if member.islnk() else member.name):
                yield member.name, *place, place[1], None, member.chksum


def _zip_members(file: BinaryIO) -> Iterator[_Member]:
    for member in zipfile.ZipFile(file).infolist():
        if not member.is_dir():
            yield (
                member.filename,
                member.header_offset,
                member.file_size,
                member.compress_size,
                member.compress_type,
                member.CRC,
            )


def _numbered(members: Iterator[_Member]) -> Iterator[tuple[Any, ...]]:
    sample, previous = -1, None
    for name, *facts in members:
        folder, base = posixpath.split(name := _plain(name))
        if not base.startswith("."):  # such as the ._ files that macOS adds
            key = folder, base.partition(".")[0]
            sample, previous = sample + (key != previous), key
            yield name, sample, *facts


def _plain(name: str) -> str:
    return posixpath.normpath(name).encode(errors="backslashreplace").decode()
