"""The cached byte-offset index of one JSON file.

It is read with `pread`, never mapped: a mapped file that shrinks, or whose mount falters, raises SIGBUS.
Its name holds the format version and the data file's size and times, so a stale index is never opened.
"""

import codecs
import contextlib
import os
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock
from tqdm import tqdm

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.sources.scan import WHITESPACE, ArrayScanner, BrokenStructure, LineScanner, Scanner

_VERSION = 1
_HEADER = struct.Struct("<Q?16s")  # boundaries, whether the file is an array, digest of its content
_CHUNK_BYTES = 2**20
_KEEP_STALE_SECONDS = 24 * 3600  # another node may be using the same path for its own copy


class Stamp(NamedTuple):
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: Path | int) -> "Stamp":
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Span(NamedTuple):
    start: int
    stop: int
    line: int


@dataclass(frozen=True)
class Index:
    path: Path
    stamp: Stamp
    rows: int
    is_array: bool
    digest: str

    def span(self, row: int) -> Span:
        entry = _entry_type(self.stamp)
        with self.path.open("rb", buffering=0) as file:
            entries = os.pread(file.fileno(), 4 * entry.itemsize, _HEADER.size + 2 * row * entry.itemsize)
        start, line, stop, _ = np.frombuffer(entries, entry).tolist()
        return Span(start, stop - self.is_array, line)


def open_index(data: Path, cache: Path) -> Index:
    """Builds the index if need be. Ranks that share the cache wait on a lock, and one of them builds."""
    stamp = Stamp.of(data)
    family = xxhash.xxh3_64_hexdigest(os.fsencode(data.resolve()))
    path = cache / f"{family}-{xxhash.xxh3_64_hexdigest(str(tuple(stamp)).encode())}.v{_VERSION}.index"
    if index := _load(path, stamp):
        return index
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{family}.lock"):
        if not _load(path, stamp):
            _build(data, stamp, path)
            for other in cache.glob(f"{family}-*"):
                with contextlib.suppress(OSError):
                    if other != path and time.time() - other.stat().st_mtime > _KEEP_STALE_SECONDS:
                        other.unlink()
    if not (index := _load(path, stamp)):
        raise StreamError(f"The index of {data} vanished from {cache}. Set cache_dir to a folder that keeps files.")
    return index


def _entry_type(stamp: Stamp) -> "np.dtype[np.unsignedinteger]":
    return np.dtype("<u4" if stamp.size < 2**32 - 1 else "<u8")


def _load(path: Path, stamp: Stamp) -> Index | None:
    try:
        with path.open("rb") as file:
            boundaries, is_array, digest = _HEADER.unpack(file.read(_HEADER.size))
            size = os.fstat(file.fileno()).st_size
    except (FileNotFoundError, struct.error):
        return None
    if not boundaries or size != _HEADER.size + 2 * boundaries * _entry_type(stamp).itemsize:
        return None
    return Index(path, stamp, boundaries - 1, is_array, digest.hex())


def _build(data: Path, stamp: Stamp, path: Path) -> None:
    draft = path.with_suffix(f".{os.urandom(4).hex()}.part")
    try:
        with data.open("rb") as source, draft.open("w+b") as out:
            _write(source, out, stamp, data)
        if Stamp.of(data) != stamp:
            raise StreamError(f"{data} changed while it was being indexed. Start again once it is fully written.")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write(source: BinaryIO, out: BinaryIO, stamp: Stamp, data: Path) -> None:
    is_array = first_line(source).startswith(b"[")
    scanner: Scanner = ArrayScanner() if is_array else LineScanner()
    entry, digest, offset, boundaries = _entry_type(stamp), xxhash.xxh3_128(), source.tell(), 0
    out.seek(_HEADER.size)
    try:
        with tqdm(desc=f"Indexing {data.name}", total=stamp.size, unit="B", unit_scale=True, delay=0.5) as progress:
            while chunk := source.read(_CHUNK_BYTES):
                digest.update(chunk)
                boundaries += out.write(scanner.feed(chunk, offset).astype(entry).tobytes()) // (2 * entry.itemsize)
                offset += len(chunk)
                progress.update(len(chunk))
        boundaries += out.write(scanner.finish(offset).astype(entry).tobytes()) // (2 * entry.itemsize)
    except BrokenStructure as error:
        raise StreamError(f"{data} is not a whole JSON array: {error}. Repair it there, or export it again.") from None
    if is_array:
        # `[]` and a trailing comma both leave a last record with nothing in it.
        out.seek(-4 * entry.itemsize, os.SEEK_END)
        start, _, stop, _ = np.frombuffer(out.read(), entry).tolist()
        if not os.pread(source.fileno(), min(stop - 1 - start, _CHUNK_BYTES), start).strip(WHITESPACE):
            boundaries -= 1
            out.truncate(_HEADER.size + 2 * boundaries * entry.itemsize)
    out.seek(0)
    out.write(_HEADER.pack(boundaries, is_array, digest.digest()))


def first_line(source: BinaryIO) -> bytes:
    """The start of the first line that is not blank. Leaves the file just past any byte order mark."""
    head = source.read(_CHUNK_BYTES)
    text = head.removeprefix(codecs.BOM_UTF8)
    source.seek(len(head) - len(text))
    return text.lstrip(WHITESPACE).partition(b"\n")[0].rstrip(WHITESPACE)
