"""The cache folder. Anything in it can be made again, so it is always safe to delete."""

import contextlib
import errno
import json
import logging
import os
import random
import re
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import xxhash
from filelock import FileLock

from vlm_data_plugin.errors import Outage, StreamError
from vlm_data_plugin.log import announce, logger

Build = Callable[[Path], None]  # writes a file at the path that it is given

_IN_USE_SECONDS = 120  # a file that was used this lately may be about to be opened
_KEEP_STALE_SECONDS = 24 * 3600  # another node may be using the same path for its own copy
_SWEEPS_PER_FILLING = 20  # on average, while as many bytes as the limit are written
_FULL_AFTER_SWEEP = 0.8  # as a share of the limit
_COUNTS_PER_FILLING = 100  # as the sweeps, but of the room for optional files
_FULL_SECONDS = 600  # for which a count that found no room holds
_SPARE_DISK_BYTES, _SPARE_DISK_SHARE = 50 * 2**30, 0.1  # optional files leave the less of these, for checkpoints
_BUILDS = 3  # of one file, while the folder keeps being deleted
_UNFINISHED = (".lock", ".part")
_CACHED = re.compile(r".*/(pieces/[0-9a-f]{32}|indexes/[0-9a-f]{16}-[0-9a-f]{16})[^/]*")


class Evicted(Outage):
    """A file left the cache just as it was needed. Asking for it again brings it back, with no need to wait."""


class _File(NamedTuple):
    last_used: float
    size: int
    path: str


def is_cached(path: str) -> bool:
    """Whether it names a download or an index in a cache."""
    return bool(_CACHED.fullmatch(path))


def require_cached(path: str) -> None:
    """For a file that could not be opened. Raises Evicted if it was one of the cache's."""
    if is_cached(path):
        raise Evicted(f"{path} was deleted from the cache while it was in use") from None


class Cache:
    """Files that are built on first use, and shared by all the processes that see the folder.

    One process builds a file while the others wait, and none sees it half written. A file may vanish at any time, so
    ask for it again rather than keep its path. `limit` is in bytes, and covers all but the files from `derived`.
    """

    def __init__(self, folder: str | None = None, limit: int = 2**62) -> None:
        self._chosen = folder
        self._limit = limit
        self.opened = time.time()  # which counts as the start of the run

    def derived(self, origin: str, version: str, suffix: str, build: Build) -> Path:
        """A file that is made from `origin`, such as its index, and kept until that changes.

        `origin` is logged, so it must hold no credentials. `version` must tell apart all that share an `origin`.
        """
        folder, family = self.root / "indexes", _digest(origin)
        path = folder / f"{family}-{_digest(version)}{suffix}"
        if self._make(path, build):
            logger.debug("Cache miss for %s: built %s.", origin, path)
            for other in self._earlier_indexes.get(family, ()):
                with contextlib.suppress(OSError):
                    is_other_version = other != path and other.name.endswith(suffix)
                    if is_other_version and time.time() - other.stat().st_mtime > _KEEP_STALE_SECONDS:
                        other.unlink()
                        logger.debug("Removed %s, which was made from another version of %s.", other, origin)
        return path

    def evictable(self, key: str, suffix: str, build: Build) -> Path:
        """A file that counts against the limit, and is evicted once it is among the least recently used."""
        path = self.root / "pieces" / f"{xxhash.xxh3_128_hexdigest(os.fsencode(key))}{suffix}"
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)  # marks it as used, if it is there
            return path
        if self._make(path, build):
            with contextlib.suppress(FileNotFoundError):  # the cache has just been deleted
                if self._is_due(_SWEEPS_PER_FILLING, path.stat().st_size):
                    self._sweep()
        return path

    def once_per_run(self, key: str, ask: Callable[[], Any]) -> Any:
        """Returns what `ask` gave to any process since this run began, or else calls `ask`. The result must be JSON."""
        path = self.root / "pieces" / f"{xxhash.xxh3_128_hexdigest(os.fsencode(key))}.answer"
        with contextlib.suppress(OSError, ValueError):  # the file may be missing, or half written
            asked, answer = json.loads(path.read_bytes())
            if self.opened <= asked <= time.time():
                return answer
        asked, answer = time.time(), ask()
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps([asked, answer]))
        return answer

    def optional(self, key: str) -> Path:
        """Where the file is, if `offer` has kept it. Asking marks it as used."""
        path = self.root / "frames" / xxhash.xxh3_128_hexdigest(os.fsencode(key))
        with contextlib.suppress(OSError):
            os.utime(path)
        return path

    def offer(self, key: str, size: int, build: Build) -> None:
        """Keeps a file of about this size that only saves time, if there is room. Failing to is no error.

        It evicts nothing that is in use. Each epoch reads all of a dataset, so if the least recently used gave way in
        one that does not fit, nearly every file would be gone before its next turn.
        """
        path = self.optional(key)
        try:
            self._create(self.root)
            if self._disk_can_spare(size) and self._make_room(size):
                _make_once(path, build)
        except (OSError, Evicted) as error:
            logger.debug("%s is not kept: %s", path, error)

    def _disk_can_spare(self, size: int) -> bool:
        disk = shutil.disk_usage(self.root)
        return disk.free - size >= min(_SPARE_DISK_BYTES, _SPARE_DISK_SHARE * disk.total)

    def _make_room(self, size: int) -> bool:
        """Whether there is room for an optional file, once what was stale when this run began has given way."""
        full = self.root / f"full-at-{self._limit}"  # tells the other workers
        try:
            if time.time() - full.stat().st_mtime < _FULL_SECONDS:
                return False
        except FileNotFoundError:
            if not self._is_due(_COUNTS_PER_FILLING, size):
                return True
        files = sorted(self._files_in("frames") + self._files_in("pieces"))
        stale = [file for file in files if file.last_used < self.opened - _KEEP_STALE_SECONDS]
        room = _FULL_AFTER_SWEEP * self._limit - _size_of(files)
        most_room = room + _size_of(stale)
        if most_room < self._limit / _COUNTS_PER_FILLING:  # a larger file is always counted for, and needs no mark
            logger.debug("The cache in %s is full, so no more frames are kept.", self.root)
            full.touch()
            return False
        full.unlink(missing_ok=True)
        if most_room < size:
            return False
        _evict(stale, size - room)
        return True

    def _is_due(self, times_per_filling: int, size: int) -> bool:
        """Going by chance needs no count that all the workers of a node would have to share."""
        draw = random.SystemRandom().random()  # the global generator is seeded for the row
        return draw * self._limit < times_per_filling * size

    def _make(self, path: Path, build: Build) -> bool:
        """Returns whether this process built it. Starts again if the cache is deleted meanwhile."""
        for _ in range(_BUILDS):
            try:
                if path.exists():
                    return False
                self._create(self.root)
                return _make_once(path, build)
            except Evicted:
                logger.debug("Building %s again, since the cache was deleted.", path)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise StreamError(
                    f"The cache in {self.root} has no room left on its disk ({os.strerror(error.errno)}). "
                    "Free some space, lower cache_limit, or set cache_dir to a larger disk."
                ) from None
        raise StreamError(f"The cache in {self.root} keeps being deleted. Set cache_dir to a folder that keeps files.")

    @cached_property
    def _earlier_indexes(self) -> dict[str, list[Path]]:
        """By family. The folder is listed only once, or opening many files would take quadratic time."""
        families = defaultdict(list)
        with contextlib.suppress(FileNotFoundError):
            for path in (self.root / "indexes").iterdir():
                families[path.name.partition("-")[0]].append(path)
        return families

    def _sweep(self) -> None:
        """Evicts optional files, and then the others, each starting with the least recently used."""
        optional, needed = self._files_in("frames"), self._files_in("pieces")
        total = _size_of(optional + needed)
        idle = [file for file in needed if time.time() - file.last_used >= _IN_USE_SECONDS]
        freed = _evict(sorted(optional) + sorted(idle), total - _FULL_AFTER_SWEEP * self._limit)
        logger.debug("Evicted %d of the %d bytes in %s, whose limit is %d.", freed, total, self.root, self._limit)

    def _files_in(self, folder: str) -> list[_File]:
        """A lock or a draft is left out until its process must be long dead."""
        files = []
        with contextlib.suppress(FileNotFoundError):
            for entry in os.scandir(self.root / folder):
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    if not entry.name.endswith(_UNFINISHED) or time.time() - status.st_mtime > _KEEP_STALE_SECONDS:
                        files.append(_File(status.st_mtime, status.st_size, entry.path))
        return files

    @cached_property
    def root(self) -> Path:
        """The folder. If none was chosen and the usual one is not writable, a temporary one takes its place."""
        folder = Path(self._chosen or platformdirs.user_cache_dir("vlm-stream")).expanduser().absolute()
        problem = self._why_not_usable(folder)
        if problem and not self._chosen:
            folder = Path(tempfile.gettempdir(), f"vlm-stream-{os.getuid()}")
            announce(f"{problem} Using {folder}; set cache_dir to choose.", logging.WARNING)
            problem = self._why_not_usable(folder)
        if problem:
            raise StreamError(f"{problem} Set cache_dir to a writable folder.")
        return folder

    def _why_not_usable(self, folder: Path) -> str | None:
        try:
            self._create(folder)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            return f"The cache cannot be written to {folder} ({error.strerror})."
        return None

    def _create(self, folder: Path) -> None:
        """Creates the folder if it is missing. It holds copies of private data, so only a chosen one may be shared."""
        folder.mkdir(0o777 if self._chosen else 0o700, parents=True, exist_ok=True)
        if self._chosen:
            return
        if {folder.lstat().st_uid, folder.stat().st_uid} != {os.geteuid()}:
            raise PermissionError(errno.EACCES, "it belongs to another user", str(folder))
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)


def _make_once(path: Path, build: Build) -> bool:
    """Those that share the cache wait on a lock while one of them builds. Returns whether that was this one."""
    if path.exists():
        return False
    lock = Path(f"{path}.lock")
    draft = Path(f"{path}.{os.urandom(4).hex()}.part")
    with contextlib.ExitStack() as held:
        try:
            path.parent.mkdir(exist_ok=True)
            held.enter_context(FileLock(lock).acquire(poll_interval=0.005))
            held.callback(lock.unlink, missing_ok=True)  # at worst a latecomer builds the same file again
            if path.exists():
                logger.debug("Cache hit after waiting: another process built %s.", path)
                return False
            draft.touch()
        except FileNotFoundError:
            raise Evicted(f"{path.parent} was deleted") from None
        held.callback(draft.unlink, missing_ok=True)
        try:
            build(draft)
            draft.replace(path)
        except Exception:
            if not draft.exists():  # whatever the error says, this is its cause
                raise Evicted(f"{draft} was deleted") from None
            raise
        return True


def _evict(files: list[_File], wanted_bytes: float) -> int:
    """In the order given, until so many bytes are freed. Returns how many were."""
    freed = 0
    for file in files:
        if freed >= wanted_bytes:
            break
        Path(file.path).unlink(missing_ok=True)
        freed += file.size
    return freed


def _size_of(files: list[_File]) -> int:
    return sum(file.size for file in files)


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))
