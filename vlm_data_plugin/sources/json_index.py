"""Writes and reads the byte-offset index of one JSON file.

An index file has a header, followed by two numbers for each boundary between records: the boundary's byte offset and
its line number.

The index is read with `pread` and is never memory-mapped, because reading a mapped file raises SIGBUS if the file
shrinks or its mount fails.
"""

import codecs
import json
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from tqdm import tqdm

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.sources.json_scanners import (
    WHITESPACE,
    ArrayScanner,
    BrokenStructure,
    LineScanner,
    ObjectScanner,
    Scanner,
)
from vlm_data_plugin.sources.text import HOW_TO_CONVERT

SUFFIX = ".v1.index"

# The number of boundaries, the bytes per number, whether the JSON file is an array, and the JSON file's digest.
_HEADER = struct.Struct("<QB?16s")
_CHUNK_BYTES = 2**20
_HEAD_BYTES = 2**20


class Span(NamedTuple):
    """The byte range of one record, including any whitespace around it, and the line on which the range starts."""

    start: int
    stop: int
    line: int


@dataclass(frozen=True)
class Index:
    """An index file. Only the header is held in memory, and the offsets are read from disk on demand."""

    path: Path
    rows: int
    width: int  # the size in bytes of each stored number
    is_array: bool
    digest: str  # the hash of the text that was indexed

    @classmethod
    def load(cls, path: Path) -> "Index | None":
        """Reads the header of an index file. Returns None if the file is missing or damaged."""
        try:
            with path.open("rb") as file:
                boundaries, width, is_array, digest = _HEADER.unpack(file.read(_HEADER.size))
                size = os.fstat(file.fileno()).st_size
        except (FileNotFoundError, struct.error):
            return None
        if boundaries == 0 or size != _offset_of(boundaries, width):
            return None
        return cls(path, boundaries - 1, width, is_array, digest.hex())

    def span(self, row: int) -> Span:
        """Returns where a record is in the JSON file. Raises FileNotFoundError if the index has been deleted."""
        with self.path.open("rb", buffering=0) as file:
            entries = os.pread(file.fileno(), 4 * self.width, _offset_of(row, self.width))
        start, line, stop, _ = np.frombuffer(entries, f"<u{self.width}").tolist()
        if self.is_array:
            stop -= 1  # leave out the comma or the closing bracket
        return Span(start, stop, line)

    def sizes(self, rows: Sequence[int]) -> list[int]:
        """Returns, for each row, the number of bytes from the start of its record to the start of the next record."""
        with self.path.open("rb", buffering=0) as file:
            entries = b"".join(os.pread(file.fileno(), 4 * self.width, _offset_of(row, self.width)) for row in rows)
        starts, _, stops, _ = np.frombuffer(entries, f"<u{self.width}").reshape(-1, 4).T
        return list(map(int, stops - starts))


def write_index(source: BinaryIO, out: BinaryIO, name: str) -> None:
    """Scans a JSON file once, and writes its index.

    Args:
        source: The JSON file, in plain UTF-8.
        out: The index file, which must be open for both reading and writing.
        name: The JSON file's name, for messages.

    Raises:
        StreamError: If the file's structure is so broken that the records cannot be separated.
    """
    size = os.fstat(source.fileno()).st_size
    width = 4 if size < 2**32 - 1 else 8
    scanner = _scanner_for(source, name)
    is_array = type(scanner) is ArrayScanner
    digest = xxhash.xxh3_128()
    offset = source.tell()
    out.seek(_HEADER.size)
    # Allocate and free one large block. glibc then reuses the memory of the scanner's arrays instead of returning it
    # to the system, which avoids page faults for every chunk.
    np.empty(8 * _CHUNK_BYTES, np.uint8)
    try:
        with tqdm(desc=f"Indexing {os.path.basename(name)}", total=size, unit="B", unit_scale=True, delay=0.5) as bar:
            while chunk := source.read(_CHUNK_BYTES):
                digest.update(chunk)
                out.write(scanner.feed(chunk, offset).astype(f"<u{width}").tobytes())
                offset += len(chunk)
                bar.update(len(chunk))
        out.write(scanner.finish(offset).astype(f"<u{width}").tobytes())
    except BrokenStructure as error:
        what = "a whole JSON array" if is_array else "a series of JSON objects"
        # The message mentions encodings, because in GBK one byte of a character can equal a bracket or a backslash.
        remedy = (
            "Fix the file at that line, or export it again. "
            f"A file that is not UTF-8 can also cause this error. {HOW_TO_CONVERT}"
        )
        raise StreamError(f"{name} is not {what}: {error}. {remedy}") from None
    boundaries = (out.tell() - _HEADER.size) // (2 * width)
    if is_array and _ends_with_blank_record(source, out, width):
        boundaries -= 1
        out.truncate(_offset_of(boundaries, width))
    out.seek(0)
    out.write(_HEADER.pack(boundaries, width, is_array, digest.digest()))


def _offset_of(boundary: int, width: int) -> int:
    """Returns the byte offset in the index file at which a boundary's two numbers are stored."""
    return _HEADER.size + 2 * boundary * width


def _ends_with_blank_record(source: BinaryIO, index: BinaryIO, width: int) -> bool:
    """Returns whether the last record of an array is only whitespace, as happens with `[]` or a trailing comma."""
    index.seek(-4 * width, os.SEEK_END)
    start, _, stop, _ = np.frombuffer(index.read(), f"<u{width}").tolist()
    text = os.pread(source.fileno(), min(stop - 1 - start, _HEAD_BYTES), start)
    return not text.strip(WHITESPACE)


def _scanner_for(source: BinaryIO, name: str) -> Scanner:
    """Returns the scanner for the file's layout, and positions `source` just after any byte order mark.

    The layout is detected from the content, because files often have the wrong extension.
    """
    head = source.read(_HEAD_BYTES)
    text = head.removeprefix(codecs.BOM_UTF8)
    source.seek(len(head) - len(text))
    text = text.lstrip(WHITESPACE)
    if text.startswith(b"["):
        return ArrayScanner()
    first, _, rest = text.partition(b"\n")
    if not first.startswith(b"{") and rest.lstrip(WHITESPACE).startswith(b"["):
        raise StreamError(
            f"{name} starts with {first[:20]!r} before its JSON array. Remove any comment or Markdown fence."
        )
    try:
        decoded = text.decode(errors="replace")
        _, end = json.JSONDecoder().raw_decode(decoded)
        is_one_line = "\n" not in decoded[:end] and not decoded[end:].lstrip(" \t").startswith("{")
    except (ValueError, RecursionError):  # the first record is broken, or longer than _HEAD_BYTES
        is_one_line = first.rstrip(WHITESPACE) != b"{"
    return LineScanner() if is_one_line else ObjectScanner()
