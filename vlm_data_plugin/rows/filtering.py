"""Applies the option `filter`, in one parallel pass over the annotations that opens no media.

The result is cached together with the size and the modification time of the filter's code, and of every file that the
filter has opened. A list of blocked ids that the filter reads is therefore watched too.
"""

import inspect
import json
import math
import os
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, StreamError
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.rows.user_functions import Function, call, function_of, import_function
from vlm_data_plugin.sampling.cursor import Mask
from vlm_data_plugin.sources.files import annotations
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.outages import with_retries
from vlm_data_plugin.workers.cpus import default_workers
from vlm_data_plugin.workers.memory_guard import MemoryGuard
from vlm_data_plugin.workers.memory_monitor import MemoryMonitor
from vlm_data_plugin.workers.pool import Pool
from vlm_data_plugin.workers.task import Progress

_TASKS = 256
_FEWEST_ROWS_PER_TASK = 1024
_MOST_WATCHED_FILES = 1000
_NOT_WATCHED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "/proc/", "/sys/")


class _Verdicts(NamedTuple):
    """What the filter has said about some rows, and the files on which that depends."""

    dropped: Mask
    files: set[str] | None  # None if the verdicts may depend on something that cannot be watched


def dropped_records(name: str, source: Source, config: Config) -> Mask | None:
    """Returns which records of the dataset `name` its filter drops, or None if the dataset has no filter.

    A record that cannot be parsed is not dropped, so that it gets a line in the ledger as a bad row.

    Raises:
        StreamError: If the filter cannot be imported, fails on a record, or returns None.
    """
    if config.filter is None:
        return None
    version = getattr(source, "version", None)
    if not isinstance(config.filter, str) or version is None or config.in_process:
        return _run(name, source, config).dropped
    cache, fresh = Cache(config.cache_dir, config.cache_bytes), list[Mask]()

    def build(path: Path) -> None:
        dropped, files = _run(name, source, config)
        fresh.append(dropped)
        header = {"files": _stamps(files or ()), "is_watched": files is not None}
        path.write_bytes(json.dumps(header).encode() + b"\n" + np.packbits(dropped).tobytes())

    key = repr((version, os.getcwd(), config.filter))
    while True:
        path = cache.evictable_or_temporary(key, ".v1.filter", build)
        if fresh:
            return fresh[0]
        line, _, bits = Path(path).read_bytes().partition(b"\n")
        header = json.loads(line)
        if not header["is_watched"]:
            return _run(name, source, config).dropped
        stamps = _stamps(header["files"])
        if stamps == header["files"]:
            return np.unpackbits(np.frombuffer(bits, np.uint8), count=len(source)).view(bool)
        key += repr(stamps)  # other processes may still use the old entry, so the new result gets a new entry


def _stamps(files: Iterable[str]) -> dict[str, list[int] | None]:
    stamps: dict[str, list[int] | None] = dict.fromkeys(sorted(files))
    for file in stamps:
        with suppress(OSError):
            status = os.stat(file)
            stamps[file] = [status.st_size, status.st_mtime_ns]
    return stamps


def _run(name: str, source: Source, config: Config) -> _Verdicts:
    assert config.filter
    size = max(math.ceil(len(source) / _TASKS), _FEWEST_ROWS_PER_TASK)
    tasks = [range(len(source))[start : start + size] for start in range(0, len(source), size)]
    work, parts = _Filtering(source, config.filter, watches=not config.in_process), []
    with tqdm(desc=f"Filtering {name}", total=len(source), unit="row", delay=0.5) as bar:

        def collect(results: Iterable[_Verdicts]) -> None:
            for part in results:
                parts.append(part)
                bar.update(len(part.dropped))

        if config.in_process:
            collect(work(task, Progress()) for task in tasks)
        else:
            guard = MemoryGuard(MemoryMonitor(config.memory_limit), default_workers(), "Filtering")
            with closing(Pool(work, tasks, guard, timeout=math.inf)) as pool:
                collect(pool)
    dropped = np.concatenate([np.zeros(0, bool), *(part.dropped for part in parts)])
    files = {file for part in parts for file in part.files or ()}
    return _Verdicts(dropped, files if parts and all(part.files is not None for part in parts) else None)


@dataclass
class _Filtering:
    """The work of the pool, which calls the filter on a range of rows.

    Attributes:
        source: The records.
        given: The filter, or its name.
        watches: Whether to note the files that the filter opens. That needs an audit hook, which cannot be removed
            again, so only a worker may watch.
    """

    source: Source
    given: str | Function
    watches: bool

    def __post_init__(self) -> None:
        self._function: Function | None = None
        self._files: set[str] | None = None
        self._is_in_users_code = False

    def __call__(self, rows: range, progress: Progress) -> _Verdicts:
        self._function = self._function or self._load()
        dropped = with_retries(partial(self._dropped, self._function, rows))
        return _Verdicts(dropped, self._files)

    def _dropped(self, function: Function, rows: range) -> Mask:
        dropped = np.zeros(len(rows), bool)
        for index, record in enumerate(annotations(self.source, rows)):
            if not isinstance(record, dict):
                continue
            locate = partial(self.source.locate, rows[index])
            self._is_in_users_code = True
            try:
                verdict = call("filter", locate, function, record)
            except BadRow:
                verdict = False
            self._is_in_users_code = False
            if verdict is None:
                raise StreamError(f"{locate()}: the filter returned None. Return True to keep a record, or False.")
            dropped[index] = not verdict
        return dropped

    def _load(self) -> Function:
        if not isinstance(self.given, str) or not self.watches:
            function = function_of("filter", self.given)
            assert function
            return function
        self._files, self._is_in_users_code = set(), True
        sys.addaudithook(self._note_file)
        module = self.given.rpartition(":")[0]
        if module != "__main__":
            sys.modules.pop(module, None)  # so that the files that it reads on import are seen
        function = import_function("filter", self.given)
        self._is_in_users_code = False
        own = getattr(inspect.getmodule(function), "__file__", None)
        if not own or any(word in Path(own).read_bytes() for word in (b"environ", b"getenv", b"argv")):
            self._files = None
        elif self._files is not None:
            code = [getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values())]
            beside = [file for file in code if isinstance(file, str) and file.startswith(os.path.dirname(own))]
            self._files.update([own], (file for file in beside if not file.startswith(_NOT_WATCHED)))
        return function

    def _note_file(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not self._is_in_users_code or self._files is None or isinstance(arguments[0], int):
            return
        path, flags = os.path.abspath(os.fsdecode(arguments[0])), arguments[2]
        if not flags & (os.O_WRONLY | os.O_RDWR) and not path.startswith(_NOT_WATCHED) and "__pycache__" not in path:
            self._files.add(path)
            if len(self._files) > _MOST_WATCHED_FILES:
                self._files = None
