"""Keeps the sampled, resized frames of videos in the cache folder, so that they are decoded once for all epochs.

The cache key is not built from the host's settings, because there are too many to be sure of covering them all.
Instead, the host's own code runs every time on stand-in frames, and the key records what that code asked for: which
frames of which file, at which size. So any option, environment variable or code edit that changes the frames also
changes the key.

An entry holds the raw pixels, a JSON header, the length of the header, and a digest of the key and those three parts.
"""

import contextlib
import json
import os
import pickle
import platform
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import PIL
import xxhash
from numpy.typing import NDArray

from vlm_data_plugin import __version__
from vlm_data_plugin.config import Config
from vlm_data_plugin.log import logger
from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.storage.cache import Cache, is_cached
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import describe

_FORMAT = 1  # increase this if the layout of an entry changes, or the frames that the plugin makes from a recipe
_MAKERS = __version__, av.__version__, sorted(av.library_versions.items()), PIL.__version__, platform.machine()
_LENGTH_BYTES, _DIGEST_BYTES = 4, 16
_END_BYTES = 2**16  # how much is read from each end of a local file to identify the file
_CHUNK_BYTES = 2**20

Pixels = NDArray[np.uint8]


class Frames(NamedTuple):
    """The content of one cache entry."""

    pixels: Pixels
    facts: Mapping[str, Any] = {}  # metadata, such as the frame rate; must be JSON-serializable


class FramePlan(NamedTuple):
    """The frames that a host's video code asked for when that code ran on stand-in frames.

    Attributes:
        recipe: Describes the frames and their resizing. The `repr` of the recipe is part of the cache key.
        length: The number of frames.
        readers: Functions that each yield all the resized frames. If a reader fails, the next reader is tried.
        to_result: Turns the stacked frames into the value that the host's code would have returned.
    """

    recipe: tuple[object, ...]
    length: int
    readers: Sequence[Callable[[], Iterator[Pixels]]]
    to_result: Callable[[Pixels], Any]


class FrameCache:
    """Stores decoded frames in `cache` and reads them back. If `cache` is None, frames are decoded every time."""

    def __init__(self, cache: Cache | None = None) -> None:
        self._cache = cache

    @classmethod
    def of(cls, config: Config) -> "FrameCache":
        """Returns the frame cache for a run. It stores nothing unless the option `cache_frames` is on."""
        return cls(Cache(config.cache_dir, config.cache_bytes) if config.cache_frames else None)

    def run_plan(self, video: str | bytes, make_plan: Callable[[], FramePlan]) -> Any:
        """Returns the host's result for a video, with frames that come from the cache or are decoded one at a time.

        Args:
            video: The path or the content of the video.
            make_plan: Runs the host's video code on stand-in frames.

        Returns:
            The host's result, or None if planning or decoding fails. The caller then runs the host's code on the real
            video, so that the host reports any real fault in its own way.
        """
        draws = RandomStateWatch()
        try:
            plan = make_plan()
            cache = NO_FRAME_CACHE if draws.were_made() else self
            return plan.to_result(cache.frames(video, plan.recipe, lambda: _decode(plan, video)).pixels)
        except Exception as error:
            logger.debug("The frames of %s are not cached: %r", describe(video), error)
            draws.undo()
            return None

    def frames(self, video: str | bytes, recipe: tuple[object, ...], make: Callable[[], Frames]) -> Frames:
        """Returns the frames from the cache, or else calls `make` and offers its result to the cache.

        Args:
            video: The path or the content of the video.
            recipe: Its `repr` is part of the cache key, and must cover everything that affects the result, except for
                the video itself and the versions of PyAV and Pillow.
            make: Decodes the frames.
        """
        if not self._cache or isinstance(video, ScratchPath):  # a scratch path is soon reused for another file
            return make()
        identity = _identity(video)
        key = ascii((_FORMAT, _MAKERS, identity, recipe))
        frames = _read(self._cache.optional(key), key)
        if frames:
            logger.debug("Cache hit for the frames of %s.", describe(video))
            return frames
        frames = make()
        if _identity(video) == identity:  # otherwise, the file was replaced while it was being decoded
            self._cache.offer(key, frames.pixels.nbytes, lambda path: _write(path, key, frames))
        return frames


NO_FRAME_CACHE = FrameCache()


class Unplannable(Exception):
    """No `FramePlan` applies: the host does more than select and resize frames, or a video contradicts its header."""


class RandomStateWatch:
    """Detects use of the global random generators after this object is created.

    Frames that depend on a random number are not worth caching.
    """

    def __init__(self) -> None:
        self._torch = sys.modules.get("torch")
        self._before = self._states()

    def were_made(self) -> bool:
        """Returns whether any random number has been drawn since this object was created."""
        return pickle.dumps(self._states()) != pickle.dumps(self._before)

    def undo(self) -> None:
        """Restores the generators' states, so that code which runs again draws the same numbers."""
        random.setstate(self._before[0])
        np.random.set_state(self._before[1])
        if self._torch:
            self._torch.set_rng_state(self._torch.from_numpy(self._before[2]))

    def _states(self) -> tuple[Any, ...]:
        return random.getstate(), np.random.get_state(), self._torch and self._torch.get_rng_state().numpy()


def _decode(plan: FramePlan, video: str | bytes) -> Frames:
    """Returns the frames from the first of the plan's readers that succeeds."""
    *faster_readers, last_reader = plan.readers
    for read in faster_readers:
        try:
            return _stack(read(), plan.length)
        except Exception as error:
            logger.debug("A reader failed to decode %s, so the next reader is tried: %r", describe(video), error)
    return _stack(last_reader(), plan.length)


def _stack(frames: Iterator[Pixels], length: int) -> Frames:
    """Copies each frame into one array as the frame arrives, so that the frames are never held twice."""
    first = next(frames)
    pixels = np.empty((length, *first.shape), np.uint8)
    pixels[0] = first
    for index, frame in zip(range(1, length), frames, strict=True):
        pixels[index] = frame
    return Frames(pixels)


def _identity(video: str | bytes) -> tuple[object, ...]:
    """Returns the part of the cache key that identifies a video.

    A local file is identified by its path, size, timestamps, and first and last bytes. A download or an embedded video
    has no stable timestamps, so its whole content is hashed.
    """
    if isinstance(video, bytes):
        return (xxhash.xxh3_128_hexdigest(video),)
    digest = xxhash.xxh3_128()
    with blaming_the_file(video), open(video, "rb") as file:
        if is_cached(video):
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
            return (digest.hexdigest(),)
        status = os.fstat(file.fileno())
        # No tool can preserve ctime when it changes a file. For file systems without ctime, both ends of the file are
        # hashed too, because the index of the packets is stored at one of the ends.
        for start in 0, max(status.st_size - _END_BYTES, 0):
            digest.update(os.pread(file.fileno(), _END_BYTES, start))
    return os.path.abspath(video), status.st_size, status.st_mtime_ns, status.st_ctime_ns, digest.hexdigest()


def _write(path: Path, key: str, frames: Frames) -> None:
    header = json.dumps({"shape": frames.pixels.shape, "facts": frames.facts}).encode()
    digest = xxhash.xxh3_128(key.encode())
    with path.open("wb") as file:
        for part in frames.pixels.ravel().data, header, len(header).to_bytes(_LENGTH_BYTES, "little"):
            digest.update(part)
            file.write(part)
        file.write(digest.digest())


def _read(path: Path, key: str) -> Frames | None:
    """Returns the entry at `path`, or None if the entry is missing or damaged. A damaged entry is deleted."""
    try:
        with path.open("rb") as file:
            content = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
            content = content[: file.readinto(content.data)]
    except OSError:
        return None
    body = content[:-_DIGEST_BYTES]
    digest = xxhash.xxh3_128(key.encode())
    digest.update(body.data)
    if digest.digest() != content[-_DIGEST_BYTES:].tobytes():
        logger.debug("The cache entry %s is damaged, so its frames are decoded again.", path)
        with contextlib.suppress(OSError):
            path.unlink()
        return None
    header_start = len(body) - _LENGTH_BYTES - int.from_bytes(body[-_LENGTH_BYTES:].tobytes(), "little")
    header = json.loads(body[header_start:-_LENGTH_BYTES].tobytes())
    return Frames(body[:header_start].reshape(header["shape"]), header["facts"])
