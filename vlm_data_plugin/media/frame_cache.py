"""Keeps the sampled, resized frames of videos in the cache folder, so that they are decoded once for all epochs.

An entry is not keyed by the host's settings, which are too many to be sure of. The host's own code runs every time,
on stand-ins, and the key is what it asked for: these frames of this file, at this size. Whatever option, variable or
edit changes the frames therefore changes the key.

An entry is the raw pixels, a JSON header, the header's length, and a digest of the key and all of those.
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

_FORMAT = 1  # of an entry, and of what our own code makes of a recipe
_MAKERS = __version__, av.__version__, sorted(av.library_versions.items()), PIL.__version__, platform.machine()
_LENGTH_BYTES, _DIGEST_BYTES = 4, 16
_END_BYTES = 2**16  # that are read of each end of a local file
_CHUNK_BYTES = 2**20

Pixels = NDArray[np.uint8]


class Frames(NamedTuple):
    """What an entry holds."""

    pixels: Pixels
    facts: Mapping[str, Any] = {}  # as JSON can hold them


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
    """Gives what `make` would, from the cache if it is there. With no cache it just calls `make`."""

    def __init__(self, cache: Cache | None = None) -> None:
        self._cache = cache

    @classmethod
    def of(cls, config: Config) -> "FrameCache":
        return cls(Cache(config.cache_dir, config.cache_bytes) if config.cache_frames else None)

    def run_plan(self, video: str | bytes, make_plan: Callable[[], FramePlan]) -> Any:
        """Returns the host's result for a video, with frames that come from the cache or are decoded one at a time.

        Args:
            video: The path or the content of the video.
            make_plan: Runs the host's video code on stand-in frames.

        Returns:
            None if planning or decoding fails. The caller then runs the host's code on the real video, which reports
            any real fault in the host's own way.
        """
        draws = Draws()
        try:
            plan = make_plan()
            cache = NO_FRAME_CACHE if draws.were_made() else self
            return plan.to_result(cache.frames(video, plan.recipe, lambda: _decode(plan, video)).pixels)
        except Exception as error:
            logger.debug("The frames of %s are not cached: %r", describe(video), error)
            draws.undo()
            return None

    def frames(self, video: str | bytes, recipe: tuple[object, ...], make: Callable[[], Frames]) -> Frames:
        """The `repr` of `recipe` must tell all that decides the result, but for `video` itself, PyAV and Pillow."""
        if not self._cache or isinstance(video, ScratchPath):  # whose name is soon another's
            return make()
        identity = _identity(video)
        key = ascii((_FORMAT, _MAKERS, identity, recipe))
        frames = _read(self._cache.optional(key), key)
        if frames:
            logger.debug("Cache hit for the frames of %s.", describe(video))
            return frames
        frames = make()
        if _identity(video) == identity:  # or it was replaced meanwhile
            self._cache.offer(key, frames.pixels.nbytes, lambda path: _write(path, key, frames))
        return frames


NO_FRAME_CACHE = FrameCache()


class Unplannable(Exception):
    """The host does more than choose frames and resize them, or a video is not as its header says."""


class Draws:
    """What is drawn from the global random generators from now on. Frames that came of a draw are not worth keeping."""

    def __init__(self) -> None:
        self._torch = sys.modules.get("torch")
        self._before = self._states()

    def were_made(self) -> bool:
        return pickle.dumps(self._states()) != pickle.dumps(self._before)

    def undo(self) -> None:
        """So that code which runs again draws the same."""
        random.setstate(self._before[0])
        np.random.set_state(self._before[1])
        if self._torch:
            self._torch.set_rng_state(self._torch.from_numpy(self._before[2]))

    def _states(self) -> tuple[Any, ...]:
        return random.getstate(), np.random.get_state(), self._torch and self._torch.get_rng_state().numpy()


def _decode(plan: FramePlan, video: str | bytes) -> Frames:
    *faster_readers, last_reader = plan.readers
    for read in faster_readers:
        try:
            return _stack(read(), plan.length)
        except Exception as error:
            logger.debug("The next reader decodes %s, after this error: %r", describe(video), error)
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
    """A local file is known by its path, its times and its ends. Any other has no lasting times, and is read whole."""
    if isinstance(video, bytes):
        return (xxhash.xxh3_128_hexdigest(video),)
    digest = xxhash.xxh3_128()
    with blaming_the_file(video), open(video, "rb") as file:
        if is_cached(video):
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
            return (digest.hexdigest(),)
        status = os.fstat(file.fileno())
        # No tool preserves ctime. The ends hold the index of the packets, for file systems that have no ctime.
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
    """None if it is not there, or is damaged."""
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
        logger.debug("%s is damaged, so it is made again.", path)
        with contextlib.suppress(OSError):
            path.unlink()
        return None
    header_start = len(body) - _LENGTH_BYTES - int.from_bytes(body[-_LENGTH_BYTES:].tobytes(), "little")
    header = json.loads(body[header_start:-_LENGTH_BYTES].tobytes())
    return Frames(body[:header_start].reshape(header["shape"]), header["facts"])
