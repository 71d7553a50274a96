"""Turns an annotation file that cannot be read by offsets into plain UTF-8."""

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
            # Bytes that are not UTF-8 pass through, and make bad rows of their records.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
            with out.open("w", encoding="utf-8", errors=errors) as text:
                shutil.copyfileobj(io.TextIOWrapper(data, encoding, errors), text, 2**20)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        raise StreamError(f"{name} is damaged or cut off ({error}). Copy or export it again.") from None


def _compression(head: bytes) -> str | None:
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)
