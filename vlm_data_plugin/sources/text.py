"""Turns an annotation file that cannot be read by offsets into plain UTF-8, and refuses one in another encoding."""

import codecs
import io
import json
import shutil
from pathlib import Path
from typing import BinaryIO

from vlm_data_plugin.errors import StreamError

HOW_TO_CONVERT = "Convert the file from its encoding, as in `iconv -f GB18030 -t UTF-8 old.jsonl > new.jsonl`."

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_HEAD_BYTES = 2**16
_CONVINCING_LINES = 3


def is_plain(file: BinaryIO) -> bool:
    """Whether it can be indexed as it is: not compressed, not UTF-16 or UTF-32, and with line feeds."""
    head = file.read(_HEAD_BYTES)
    has_old_mac_lines = b"\r" in head.rstrip() and b"\n" not in head
    return not _compression(head) and json.detect_encoding(head).startswith("utf-8") and not has_old_mac_lines


def write_plain(source: Path, out: Path, name: str) -> None:
    """Writes a copy of `source` that is plain. `name` is for messages."""
    import pyarrow as pa

    with source.open("rb") as file:
        compression = _compression(file.read(4))
    try:
        with io.BufferedReader(pa.input_stream(str(source), compression=compression), _HEAD_BYTES) as data:
            encoding = json.detect_encoding(data.peek(4))
            # Bytes that are not UTF-8 pass through, to be judged with the rest of the file.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
            with out.open("w", encoding="utf-8", errors=errors) as text:
                shutil.copyfileobj(io.TextIOWrapper(data, encoding, errors), text, 2**20)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        raise StreamError(f"{name} is damaged or cut off ({error}). Copy or export it again.") from None


def _compression(head: bytes) -> str | None:
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)


class EncodingCheck:
    """A stray bad byte spoils its row. A file in which most non-ASCII text is bad is in another encoding."""

    def __init__(self) -> None:
        self._pending = b""  # the start of a character that the last chunk cut
        self._good = 0  # characters outside ASCII that are sound
        self._bad = 0
        self._bad_lines = 0
        self._first_bad_line: int | None = None

    def feed(self, chunk: bytes, first_line: int) -> None:
        """`first_line` is the line that the chunk starts on."""
        if not self._pending and chunk.isascii():
            return
        data = self._pending + chunk
        try:
            text, used = codecs.utf_8_decode(data, "strict", False)
            self._good += (used - len(text)) // 2  # an estimate that takes each for three bytes
        except UnicodeDecodeError as error:
            text, used = codecs.utf_8_decode(data, "replace", False)
            bad = text.count("\ufffd")
            not_ascii = len(text) - len(text.encode("ascii", "ignore"))
            self._bad += bad
            self._good += not_ascii - bad
            self._bad_lines += sum("\ufffd" in line for line in text.split("\n"))
            if self._first_bad_line is None:
                self._first_bad_line = first_line + data.count(b"\n", 0, error.start)
        self._pending = data[used:]

    def finish(self, name: str, rows: int, broke_array: bool = False) -> None:
        """Raises StreamError if the file is in another encoding. With `broke_array`, one bad line is enough."""
        is_widespread = broke_array or self._bad_lines >= min(_CONVINCING_LINES, rows / 4)
        if self._bad > self._good and is_widespread:
            raise StreamError(f"{name} is not UTF-8, first on line {self._first_bad_line}. {HOW_TO_CONVERT}")
