"""Manages the cache folder. Every file in the folder can be rebuilt, so the folder is always safe to delete."""

import contextlib
import errno
import fcntl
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

from vlm_data_plugin.errors import Outage, StreamError
from vlm_data_plugin.log import announce, logger
from vlm_data_plugin.storage.remote import WRITE_ERRORS
from vlm_data_plugin.storage.scratch import ScratchPath

Build = Callable[[Path], None]  # a function that writes a file at the given path

_IN_USE_SECONDS = 120  # a file that was used this recently is not evicted, because a process may be about to open it
# How long a file that looks stale is kept. Another node may have its own copy of a dataset at the same path.
_KEEP_STALE_SECONDS = 24 * 3600
# A sweep measures the cache and evicts files. A filling is the writing of as many bytes as the cache's limit.
_SWEEPS_PER_FILLING = 50  # the average number of sweeps during one filling
_FULL_AFTER_SWEEP = 0.8  # a sweep evicts files until the cache is down to this fraction of its limit
_COUNTS_PER_FILLING = 100  # how often, on average, the space for optional files is measured during one filling
_FULL_SECONDS = 600  # after the cache is found full, optional files are refused for this long without measuring
# Optional files leave the smaller of these two amounts free on the disk, for checkpoints.
_SPARE_DISK_BYTES, _SPARE_DISK_SHARE = 50 * 2**30, 0.1
_BUILDS = 3  # attempts to build one file when the cache folder is deleted or its disk fills up
_UNFINISHED = (".lock", ".part")
_CACHED = re.compile(r".*/(pieces/[0-9a-f]{32}|indexes/[0-9a-f]{16}-[0-9a-f]{16})[^/]*")


class Unwritable(Outage):
    """The cache cannot be written. This is an outage, because the user may free space or the mount may come back."""


class _Deleted(Exception):
    """The cache folder was deleted while a file was being built."""


class _File(NamedTuple):
    last_used: float
    size: int
    path: str


def is_cached(path: str) -> bool:
    """Returns whether the path names a download or an index in a cache folder."""
    return bool(_CACHED.fullmatch(path))


class Cache:
    """A folder of files that are built on first use, and shared by all processes that can see the folder.

    One process builds a file while the other processes wait, and no process sees a partly written file. A file may be
    deleted at any time, so request the file again instead of keeping its path.

    Args:
        folder: The `cache_dir` option. None selects the user's default cache folder.
        limit: The size limit in bytes. Files from `derived` do not count toward the limit.
    """

    def __init__(self, folder: str | None = None, limit: int = 2**62) -> None:
        self._chosen = folder
        self._limit = limit
        self._has_warned = False
        self.is_failing = False  # whether the latest file had to be built outside the cache
        self.opened = time.time()  # the cache treats this time as the start of the run

    def derived(self, origin: str, version: str, suffix: str, build: Build) -> Path:
        """Returns the path of a file that is built from another file, such as an index. Builds the file if needed.

        The file is never evicted. Building a new version removes other versions that are more than a day old.

        Args:
            origin: The name of the original file. The name is logged, so it must not contain credentials.
            version: Must differ between any two contents that have the same `origin`.
            suffix: The end of the file name, which distinguishes the kinds of file that are built from one origin.
            build: Writes the file if the cache does not have it.
        """
        folder, family = self.root / "indexes", _digest(origin)
        path = folder / f"{family}-{_digest(version)}{suffix}"
        if self._make(path, build):
            logger.debug("Cache miss for %s: built %s.", origin, path)
            for other in self._earlier_indexes.get(family, ()):
                is_own_draft = other.name.startswith(f"{path.name}.") and other.suffix == ".part"
                if is_own_draft or (other != path and other.name.endswith(suffix) and _is_stale(other)):
                    _remove(other)
                    logger.debug("Removed %s, which an earlier run made from %s.", other, origin)
        return path

    def evictable(self, key: str, suffix: str, build: Build) -> Path:
        """Returns the path of the file for `key`, and calls `build` first if the cache does not have the file.

        The file counts toward the limit. When the cache is full, the least recently used files are evicted.
        """
        path = self.root / "pieces" / f"{xxhash.xxh3_128_hexdigest(os.fsencode(key))}{suffix}"
        with contextlib.suppress(OSError):
            os.utime(path)  # marks the file as recently used, or raises if the file does not exist
            return path
        if self._make(path, build):
            with contextlib.suppress(FileNotFoundError):  # the cache has just been deleted
                if self._is_due(_SWEEPS_PER_FILLING, path.stat().st_size):
                    self._sweep()
        return path

    def evictable_or_temporary(self, key: str, suffix: str, build: Build) -> str:
        """Acts like `evictable`, but builds a temporary file if the cache cannot be written.

        A temporary file exists for as long as the returned string does.
        """
        try:
            return str(self.evictable(key, suffix, build))
        except Unwritable as unwritable:
            if not self._has_warned:
                announce(f"{unwritable.cause}, so new files are not cached. {unwritable.remedy}", logging.WARNING)
            self.is_failing = self._has_warned = True
            try:
                path = ScratchPath(on_disk=True)
                build(Path(path))
            except OSError as error:
                raise unwritable if error.errno in WRITE_ERRORS else error from None
            return path

    def once_per_run(self, key: str, ask: Callable[[], Any]) -> Any:
        """Returns the result of `ask()`, reusing a result that any process has stored for `key` during this run.

        The result must be serializable as JSON.
        """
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
        """Returns the path where `offer` stores the file for `key`, and marks the file as recently used.

        The file may not exist.
        """
        path = self.root / "frames" / xxhash.xxh3_128_hexdigest(os.fsencode(key))
        with contextlib.suppress(OSError):
            os.utime(path)
        return path

    def offer(self, key: str, size: int, build: Build) -> None:
        """Stores an optional file of about `size` bytes, if the cache and the disk have enough free space.

        An optional file only saves time, so a failure to store it is not an error. No file that is in use is evicted to
        free the space. Each epoch reads the whole dataset, so if the dataset does not fit, evicting the least recently
        used files would remove nearly every file before it is needed again.
        """
        path = self.optional(key)
        try:
            self._create(self.root)
            if self._disk_can_spare(size) and self._make_room(size):
                self._make_once(path, build)
        except (OSError, Unwritable, _Deleted) as error:
            logger.debug("%s was not stored in the cache: %s", path, error)

    def _disk_can_spare(self, size: int) -> bool:
        disk = shutil.disk_usage(self.root)
        return disk.free - size >= min(_SPARE_DISK_BYTES, _SPARE_DISK_SHARE * disk.total)

    def _make_room(self, size: int) -> bool:
        """Returns whether an optional file fits. If needed, evicts files that were stale when this run began."""
        full = self.root / f"full-at-{self._limit}"  # a marker file that tells the other workers that the cache is full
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
        # A file above this size always triggers a measurement, so the marker is needed only to stop smaller files.
        if most_room < self._limit / _COUNTS_PER_FILLING:
            logger.debug("The cache in %s is full, so no more video frames are cached.", self.root)
            full.touch()
            return False
        full.unlink(missing_ok=True)
        if most_room < size:
            return False
        _evict(stale, size - room)
        return True

    def _is_due(self, times_per_filling: int, size: int) -> bool:
        """Returns whether to measure the cache now, with a probability that is proportional to the file's size.

        Deciding at random avoids a byte counter that all the workers of a node would have to share.
        """
        draw = random.SystemRandom().random()  # not the global generator, which is seeded for the current row
        return draw * self._limit < times_per_filling * size

    def _make(self, path: Path, build: Build) -> bool:
        """Builds the file if it is missing, and returns whether this process built it.

        The build starts again if the cache folder is deleted in the meantime, or if evicting files frees disk space.
        Raises Unwritable if the file cannot be written.
        """
        for builds_left in reversed(range(_BUILDS)):
            try:
                return self._make_once(path, build)
            except _Deleted:
                logger.debug("Building %s again, since the cache was deleted.", path)
            except Unwritable as error:
                is_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                files = sorted(self._files_in("frames")) + sorted(self._files_in("pieces")) if is_full else []
                if not builds_left or not _evict(files, _size_of(files) / 2):
                    raise
        raise StreamError(
            f"The cache in {self.root} keeps being deleted. "
            "Set cache_dir to a folder that is not cleaned automatically."
        )

    def _make_once(self, path: Path, build: Build) -> bool:
        """Builds the file under a lock, so that other processes wait. Returns whether this process built the file."""
        lock, draft = Path(f"{path}.lock"), Path(f"{path}.{os.urandom(4).hex()}.part")
        with contextlib.ExitStack() as held:
            try:
                if path.exists():
                    return False
                self._create(self.root)
                path.parent.mkdir(exist_ok=True)
                # The lock only saves work. On a file system that has no locks, several processes build the same file.
                with contextlib.suppress(OSError):
                    locked = held.enter_context(lock.open("ab"))
                    held.callback(_remove, lock)  # at worst, a later process builds the same file again
                    fcntl.flock(locked, fcntl.LOCK_EX)
                if path.exists():
                    logger.debug("Cache hit after waiting: another process built %s.", path)
                    return False
                draft.touch()
            except FileNotFoundError:
                raise _Deleted from None
            except OSError as error:
                raise self._unwritable(error) from error
            held.callback(_remove, draft)
            try:
                build(draft)
                draft.replace(path)
            except Exception as error:
                if isinstance(error, OSError) and error.errno in WRITE_ERRORS:
                    raise self._unwritable(error) from error
                if not draft.exists():  # the deleted file is the real cause, whatever the error says
                    raise _Deleted from None
                raise
            self.is_failing = False
            return True

    def _unwritable(self, error: OSError) -> Unwritable:
        return Unwritable(
            f"The cache in {self.root} cannot be written ({os.strerror(error.errno or errno.EIO)})",
            "Make that folder writable with enough free space, or set cache_dir to another folder.",
        )

    @cached_property
    def _earlier_indexes(self) -> dict[str, list[Path]]:
        """The existing files from `derived`, grouped by the digest of their origin.

        The folder is listed only once, because listing it for each new file would take quadratic time. Drafts that
        a killed process left long ago are removed.
        """
        families = defaultdict(list)
        with contextlib.suppress(OSError):
            for path in (self.root / "indexes").iterdir():
                families[path.name.partition("-")[0]].append(path)
                if path.name.endswith(_UNFINISHED) and _is_stale(path):
                    _remove(path)
        return families

    def _sweep(self) -> None:
        """Evicts files until the cache is safely below its limit: optional files first, least recently used first."""
        optional, needed = self._files_in("frames"), self._files_in("pieces")
        total = _size_of(optional + needed)
        idle = [file for file in needed if time.time() - file.last_used >= _IN_USE_SECONDS]
        freed = _evict(sorted(optional) + sorted(idle), total - _FULL_AFTER_SWEEP * self._limit)
        logger.debug("Evicted %d of the %d bytes in %s, whose limit is %d.", freed, total, self.root, self._limit)

    def _files_in(self, folder: str) -> list[_File]:
        """Lists a subfolder. Skips locks and partly written files, unless they are so old that their writer is dead."""
        files = []
        with contextlib.suppress(OSError):
            for entry in os.scandir(self.root / folder):
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    if not entry.name.endswith(_UNFINISHED) or time.time() - status.st_mtime > _KEEP_STALE_SECONDS:
                        files.append(_File(status.st_mtime, status.st_size, entry.path))
        return files

    @cached_property
    def root(self) -> Path:
        """The cache folder, which is created on first use.

        If `cache_dir` is not set and the default folder is not writable, a temporary folder is used instead. Raises
        StreamError if no folder is writable.

        In a `cache_dir` that belongs to someone else, each user has a private subfolder, since users can neither
        replace nor trust each other's files.
        """
        folder = Path(self._chosen or platformdirs.user_cache_dir("vlm-stream")).expanduser().absolute()
        problem = self._why_not_usable(folder)
        if not problem and folder.stat().st_uid != os.geteuid():
            folder /= f"user-{os.geteuid()}"
            with contextlib.suppress(OSError):
                folder.mkdir(0o700)
            problem = self._why_not_usable(folder)
        if problem and not self._chosen:
            folder = Path(tempfile.gettempdir(), f"vlm-stream-{os.getuid()}")
            announce(f"{problem} Using {folder} instead. Set cache_dir to choose another folder.", logging.WARNING)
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
        """Creates the folder if it is missing.

        The cache holds copies of private data, so other users may have access only to a folder set with `cache_dir`.
        """
        folder.mkdir(0o777 if self._chosen else 0o700, parents=True, exist_ok=True)
        if self._chosen:
            return
        if {folder.lstat().st_uid, folder.stat().st_uid} != {os.geteuid()}:
            raise PermissionError(errno.EACCES, "it belongs to another user", str(folder))
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)


def _is_stale(path: Path) -> bool:
    try:
        return time.time() - path.stat().st_mtime > _KEEP_STALE_SECONDS
    except OSError:
        return False


def _remove(path: Path) -> bool:
    """Deletes a file if possible, and returns whether the file is now gone."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _evict(files: list[_File], wanted_bytes: float) -> int:
    """Deletes files in the given order until `wanted_bytes` are freed. Returns the number of bytes freed."""
    freed = 0
    for file in files:
        if freed >= wanted_bytes:
            break
        freed += file.size if _remove(Path(file.path)) else 0
    return freed


def _size_of(files: list[_File]) -> int:
    return sum(file.size for file in files)


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))
