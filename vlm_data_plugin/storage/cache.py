"""The cache folder. Anything in it can be made again, so it is always safe to delete."""

import contextlib
import logging
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import platformdirs
import xxhash
from filelock import FileLock

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import announce

_IN_USE_SECONDS = 120
_KEEP_STALE_SECONDS = 24 * 3600  # another node may be using the same path for its own copy
_SWEEPS_PER_FILLING = 20


class Cache:
    def __init__(self, folder: str | None = None, limit: int = 2**62) -> None:
        self._chosen = folder
        self._limit = limit

    def derived(self, origin: str, version: str, suffix: str, build: Callable[[Path], None]) -> Path:
        """A file that is made from `origin`, such as its index, and kept until that changes."""
        folder, family = self.root / "indexes", _digest(origin)
        path = folder / f"{family}-{_digest(version)}{suffix}"
        if _make_once(path, build):
            for other in folder.glob(f"{family}-*{suffix}"):
                with contextlib.suppress(OSError):
                    if other != path and time.time() - other.stat().st_mtime > _KEEP_STALE_SECONDS:
                        other.unlink()
        return path

    def passing(self, key: str, suffix: str, build: Callable[[Path], None]) -> Path:
        """A file that counts against the limit, and goes once it is among the least lately used."""
        path = self.root / "pieces" / f"{xxhash.xxh3_128_hexdigest(os.fsencode(key))}{suffix}"
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
            return path
        # Sweeping by chance needs no count that all the workers of a node would have to share.
        if (
            _make_once(path, build)
            and random.SystemRandom().random() * self._limit < _SWEEPS_PER_FILLING * path.stat().st_size
        ):
            self._sweep(path.parent)
        return path

    def _sweep(self, folder: Path) -> None:
        files = []
        for entry in os.scandir(folder):
            with contextlib.suppress(OSError):
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        excess = sum(size for _, size, _ in files) - 0.8 * self._limit
        for used, size, path in sorted(files):
            if excess <= 0 or time.time() - used < _IN_USE_SECONDS:
                return
            Path(path).unlink(missing_ok=True)
            excess -= size

    @cached_property
    def root(self) -> Path:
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


def _make_once(path: Path, build: Callable[[Path], None]) -> bool:
    """Those that share the cache wait on a lock while one of them builds. Returns whether that was this one."""
    if path.exists():
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    lock, draft = Path(f"{path}.lock"), Path(f"{path}.{os.urandom(4).hex()}.part")
    with FileLock(lock).acquire(poll_interval=0.005):
        try:
            if path.exists():
                return False
            build(draft)
            draft.replace(path)
            return True
        finally:
            draft.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)  # at worst a latecomer builds the same file again


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))
