"""Several JSON files as one source, and the cache folder that holds their indexes."""

import bisect
import itertools
import logging
import os
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import platformdirs
import xxhash

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import announce
from vlm_data_plugin.sources.base import Location, Record
from vlm_data_plugin.sources.json_file import JsonFile, is_json_rows


class JsonFiles:
    def __init__(self, paths: Sequence[Path], cache_dir: str | None) -> None:
        self._files = [JsonFile(path, _index_folder(cache_dir)) for path in paths]
        self._starts = [0, *itertools.accumulate(map(len, self._files))]
        self.fingerprint = xxhash.xxh3_128_hexdigest("".join(file.fingerprint for file in self._files).encode())

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, row: int) -> Record:
        file, row = self._find(row)
        return file.read(row)

    def locate(self, row: int) -> Location:
        file, row = self._find(row)
        return file.locate(row)

    def _find(self, row: int) -> tuple[JsonFile, int]:
        number = bisect.bisect_right(self._starts, row) - 1
        return self._files[number], row - self._starts[number]


def json_files_in(path: Path) -> list[Path]:
    """The file itself or a folder's files, if all can be read in place. Otherwise none."""
    paths = sorted(path.iterdir()) if path.is_dir() else [path]
    return paths if all(map(is_json_rows, paths)) else []


@cache
def _index_folder(cache_dir: str | None) -> Path:
    folder = Path(cache_dir or platformdirs.user_cache_dir("vlm-stream")).expanduser().absolute() / "indexes"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        problem = f"Indexes cannot be written to {folder} ({error.strerror})."
        if cache_dir:
            raise StreamError(f"{problem} Set cache_dir to a writable folder.") from None
        folder = Path(tempfile.gettempdir(), f"vlm-stream-{os.getuid()}")
        announce(f"{problem} Using {folder}; set cache_dir to choose.", logging.WARNING)
    return folder
