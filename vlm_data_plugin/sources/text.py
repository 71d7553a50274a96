"""Converts an annotation file that cannot be read by byte offsets to plain UTF-8."""

import io
import json
import shutil
from pathlib import Path
from typing import BinaryIO

from vlm_data_plugin.errors import StreamError

HOW_TO_CONVERT = "Convert the file to UTF-8, for example with `iconv -f GB18030 -t UTF-8 old.jsonl > new.jsonl`."

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_HEAD_BYTES = 2**16


def is_plain(file: BinaryIO) -> bool:
    """Returns whether the file can be indexed without conversion.

    A file needs conversion if it is compressed, is in UTF-16 or UTF-32, or ends its lines with carriage returns only.
    """
    head = file.read(_HEAD_BYTES)
    has_old_mac_lines = b"\r" in head.rstrip() and b"\n" not in head
    return not _compression(head) and json.detect_encoding(head).startswith("utf-8") and not has_old_mac_lines


def write_plain(source: Path, out: Path, name: str) -> None:
    """Writes an uncompressed UTF-8 copy of `source`, with line feeds, to `out`.

    Raises StreamError if the file is damaged or truncated. `name` is the file's name in that message.
    """
    import pyarrow as pa

    with source.open("rb") as file:
        compression = _compression(file.read(4))
    try:
        with io.BufferedReader(pa.input_stream(str(source), compression=compression), _HEAD_BYTES) as data:
            encoding = json.detect_encoding(data.peek(4))
            # Bytes that are not UTF-8 are copied unchanged, so that only their own records become bad rows.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
            with out.open("w", encoding="utf-8", errors=errors) as text:
                shutil.copyfileobj(io.TextIOWrapper(data, encoding, errors), text, 2**20)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        raise StreamError(f"{name} is damaged or cut off ({error}). Copy or export it again.") from None


def _compression(head: bytes) -> str | None:
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)
