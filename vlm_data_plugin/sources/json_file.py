"""A JSONL or JSON-array file, read in place.

Files are opened for each read. That is safe across forks, and a folder of any size holds no descriptors.
"""

import json
import os
from pathlib import Path

from vlm_data_plugin.errors import BadRow, StreamError
from vlm_data_plugin.sources.base import Location, Record
from vlm_data_plugin.sources.index import Span, Stamp, first_line, open_index
from vlm_data_plugin.sources.scan import WHITESPACE


def is_json_rows(path: Path) -> bool:
    """Whether this is JSONL or a JSON array. Objects that span lines outside an array are neither."""
    if path.suffix.lower() not in (".json", ".jsonl") or not path.is_file():
        return False
    with path.open("rb") as file:
        return first_line(file) != b"{"


class JsonFile:
    def __init__(self, path: Path, cache: Path) -> None:
        self._path = path.absolute()
        self._cache = cache
        self._index = open_index(self._path, cache)

    @property
    def fingerprint(self) -> str:
        return self._index.digest

    def __len__(self) -> int:
        return self._index.rows

    def read(self, row: int) -> Record:
        text, _ = self._fetch(row)
        try:
            record = json.loads(text.decode())
        except UnicodeDecodeError as error:
            raise BadRow("malformed record", f"byte {error.start} of the record is not UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise BadRow("malformed record", f"the record is not valid JSON ({error}).") from None
        if not isinstance(record, dict):
            raise BadRow("malformed record", f"the record is {json.dumps(record)[:40]}, not a JSON object.")
        return record

    def locate(self, row: int) -> Location:
        text, span = self._fetch(row)
        indent = len(text) - len(text.lstrip(WHITESPACE))
        return Location(str(self._path), row, span.line + text.count(b"\n", 0, indent))

    def _fetch(self, row: int) -> tuple[bytes, Span]:
        if not 0 <= row < len(self):
            raise IndexError(f"{self._path} has no row {row}")
        for _ in range(3):
            try:
                span = self._index.span(row)
                with self._path.open("rb", buffering=0) as file:
                    text = os.pread(file.fileno(), span.stop - span.start, span.start)
                    if Stamp.of(file.fileno()) == self._index.stamp:
                        return text, span
            except FileNotFoundError:
                pass
            self._reopen()
        raise self._changed("keeps changing")

    def _reopen(self) -> None:
        """Carries on after a deleted cache or a mere `touch`, and stops if the content differs."""
        if not self._path.exists():
            raise self._changed("was removed")
        if (size := self._path.stat().st_size) != self._index.stamp.size:
            raise self._changed(f"went from {self._index.stamp.size:,} to {size:,} bytes")
        index = open_index(self._path, self._cache)
        if index.digest != self._index.digest:
            raise self._changed("was rewritten")
        self._index = index

    def _changed(self, how: str) -> StreamError:
        return StreamError(
            f"{self._path} {how} during the run, so its rows can no longer be trusted. "
            "Put the original back and resume, or start a new run on the new file."
        )
