"""The cache folder. Anything in it can be made again, so it is always safe to delete."""

import contextlib
import errno
import logging
import os
import random
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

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
_BUILDS = 3  # of one file, while the folder keeps being deleted
_UNFINISHED = (".lock", ".part")
_CACHED = re.compile(r".*/(pieces/[0-9a-f]{32}|indexes/[0-9a-f]{16}-[0-9a-f]{16})[^/]*")


class Evicted(Outage):
    """A file left the cache just as it was needed. Asking for it again brings it back, with no need to wait."""


def require_cached(path: str) -> None:
    """For a file that could not be opened. Raises Evicted if it was one of the cache's."""
    if _CACHED.fullmatch(path):
        raise Evicted(f"{path} was deleted from the cache while it was in use") from None


class Cache:
    """Files that are built on first use, and shared by all the processes that see the folder.

    One process builds a file while the others wait, and none sees it half written. A file may vanish at any time, so
    ask for it again rather than keep its path. `limit` is in bytes, and covers only the files from `evictable`.
    """

    def __init__(self, folder: str | None = None, limit: int = 2**62) -> None:
        self._chosen = folder
        self._limit = limit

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
            # Sweeping by chance needs no count that all the workers of a node would have to share.
            draw = random.SystemRandom().random()  # the global generator is seeded for the row
            with contextlib.suppress(FileNotFoundError):  # the cache has just been deleted
                if draw * self._limit < _SWEEPS_PER_FILLING * path.stat().st_size:
                    self._sweep(path.parent)
        return path

    def _make(self, path: Path, build: Build) -> bool:
        """Returns whether this process built it. Starts again if the cache is deleted meanwhile."""
        for _ in range(_BUILDS):
            try:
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

    def _sweep(self, folder: Path) -> None:
        """Evicts the least recently used files. A lock or a draft stays until its process must be long dead."""
        files = []
        for entry in os.scandir(folder):
            with contextlib.suppress(OSError):
                status = entry.stat()
                if not entry.name.endswith(_UNFINISHED) or time.time() - status.st_mtime > _KEEP_STALE_SECONDS:
                    files.append((status.st_mtime, status.st_size, entry.path))
        total = sum(size for _, size, _ in files)
        freed = 0
        for last_used, size, path in sorted(files):
            if total - freed <= _FULL_AFTER_SWEEP * self._limit or time.time() - last_used < _IN_USE_SECONDS:
                break
            Path(path).unlink(missing_ok=True)
            freed += size
        logger.debug("Evicted %d of the %d bytes in %s, whose limit is %d.", freed, total, folder, self._limit)

    @cached_property
    def root(self) -> Path:
        """The folder. If none was chosen and the usual one is not writable, a temporary one takes its place."""
        folder = Path(self._chosen or platformdirs.user_cache_dir("vlm-stream")).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            problem = f"The cache cannot be written to {folder} ({error.strerror})."
            if self._chosen:
                raise StreamError(f"{problem} Set cache_dir to a writable folder.") from None
            folder = Path(tempfile.gettempdir(), f"vlm-stream-{os.getuid()}")
            announce(f"{problem} Using {folder}; set cache_dir to choose.", logging.WARNING)
        return folder


def _make_once(path: Path, build: Build) -> bool:
    """Those that share the cache wait on a lock while one of them builds. Returns whether that was this one."""
    if path.exists():
        return False
    lock = Path(f"{path}.lock")
    draft = Path(f"{path}.{os.urandom(4).hex()}.part")
    with contextlib.ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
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


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))
