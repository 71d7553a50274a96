"""Applies the option `filter`, in one parallel pass over the annotations that opens no media.

The result is cached under everything that the filter is known to depend on: its code, the data that its module holds
after the import, and the files and folders that it opens while it runs. So a list of blocked ids is watched too.
"""

import inspect
import json
import math
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from tqdm import tqdm

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, StreamError
from vlm_data_plugin.log import announce
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.rows.user_functions import Function, call, import_function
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
_READ_EVENTS = ("open", "os.listdir", "os.scandir")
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
    function = import_function("filter", config.filter) if isinstance(config.filter, str) else config.filter
    run, version = partial(_run, name, source, function, config), getattr(source, "version", None)
    digest = _digest_of(function) if isinstance(config.filter, str) and version and not config.in_process else None
    if digest is None:
        return run().dropped
    cache, fresh = Cache(config.cache_dir, config.cache_bytes), list[Mask]()

    def build(path: Path) -> None:
        dropped, files = run()
        fresh.append(dropped)
        header = {"files": _stamps(files or ()), "is_watched": files is not None}
        path.write_bytes(json.dumps(header).encode() + b"\n" + np.packbits(dropped).tobytes())

    key = repr((version, os.getcwd(), config.filter, digest))
    while True:
        path = cache.evictable_or_temporary(key, ".v1.filter", build)
        if fresh:
            return fresh[0]
        line, _, bits = Path(path).read_bytes().partition(b"\n")
        header = json.loads(line)
        if not header["is_watched"]:
            return run().dropped
        stamps = _stamps(header["files"])
        if stamps == header["files"]:
            announce(f"The filter of {name} is unchanged, so its cached result is used.")
            return np.unpackbits(np.frombuffer(bits, np.uint8), count=len(source)).view(bool)
        key += repr(stamps)  # other processes may still use the old entry, so the new result gets a new entry


def _digest_of(function: Function) -> str | None:
    """Returns a digest of a function's code and data, or None if either may change without showing in a digest."""
    try:
        folder = os.path.dirname(inspect.getfile(function))
        return xxhash.xxh3_128_hexdigest(b"".join(_parts_of(function, folder, set())))
    except Exception:  # pickling runs the code of the user's objects, such as a connection to a database
        return None


def _parts_of(value: object, folder: str, seen: set[int]) -> Iterator[bytes]:
    """Yields the bytes that stand for a value. Code is followed only as far as it lies within `folder`."""
    if inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value):
        module = inspect.getmodule(value)
        file = getattr(module, "__file__", None) or ""
        if id(value) in seen or not file.startswith(folder) or file.startswith(_NOT_WATCHED):
            return
        seen.add(id(value))
        held: list[object] = [module]
        if inspect.isfunction(value):
            held += [value.__qualname__, value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
        else:
            held += [each for name, each in vars(value).items() if not name.startswith("__")]
        if value is module:
            if any(word in Path(file).read_bytes() for word in (b"environ", b"getenv", b"argv")):
                raise ValueError("the code may read the environment while it runs")
            held.append(_stamps([file]))
        for each in held:
            yield from _parts_of(each, folder, seen)
    else:  # the order of a set differs between processes
        yield pickle.dumps(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)


def _stamps(files: Iterable[str]) -> dict[str, list[int] | None]:
    stamps: dict[str, list[int] | None] = dict.fromkeys(sorted(files))
    for file in stamps:
        with suppress(OSError):
            status = os.stat(file)
            stamps[file] = [status.st_size, status.st_mtime_ns]
    return stamps


def _run(name: str, source: Source, function: Function, config: Config) -> _Verdicts:
    size = max(math.ceil(len(source) / _TASKS), _FEWEST_ROWS_PER_TASK)
    tasks = [range(len(source))[start : start + size] for start in range(0, len(source), size)]
    work, parts = _Filtering(source, function, watches=not config.in_process), []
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
        function: The filter.
        watches: Whether to note the files that the filter opens. That needs an audit hook, which cannot be removed
            again, so only a worker may watch.
    """

    source: Source
    function: Function
    watches: bool

    def __post_init__(self) -> None:
        self._has_begun = False
        self._files: set[str] | None = None
        self._is_in_users_code = False

    def __call__(self, rows: range, progress: Progress) -> _Verdicts:
        if self.watches and not self._has_begun:
            self._has_begun, self._files = True, set()
            sys.addaudithook(self._note_file)
        return _Verdicts(with_retries(partial(self._dropped, rows)), self._files)

    def _dropped(self, rows: range) -> Mask:
        dropped = np.zeros(len(rows), bool)
        for index, record in enumerate(annotations(self.source, rows)):
            if not isinstance(record, dict):
                continue
            locate = partial(self.source.locate, rows[index])
            self._is_in_users_code = True
            try:
                verdict = call("filter", locate, self.function, record)
            except BadRow:
                verdict = False
            self._is_in_users_code = False
            if verdict is None:
                raise StreamError(f"{locate()}: the filter returned None. Return True to keep a record, or False.")
            dropped[index] = not verdict
        return dropped

    def _note_file(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (
            event not in _READ_EVENTS
            or not self._is_in_users_code
            or self._files is None
            or isinstance(arguments[0], int)
        ):
            return
        path, flags = os.path.abspath(os.fsdecode(arguments[0] or ".")), arguments[2] if event == "open" else 0
        if not flags & (os.O_WRONLY | os.O_RDWR) and not path.startswith(_NOT_WATCHED) and "__pycache__" not in path:
            self._files.add(path)
            if len(self._files) > _MOST_WATCHED_FILES:
                self._files = None
