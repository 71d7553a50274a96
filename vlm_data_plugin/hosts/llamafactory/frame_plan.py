"""Runs the video loop of LLaMA-Factory's multimodal plugin on frames that have no pixels, and fills them in afterwards.

The loop thus tells which frames it wants and how it resizes them, which is their key in the frame cache. Frames that
are not there are resized as they are decoded, so only one is held at full size.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from av.video.stream import VideoStream
from llamafactory.data.mm_plugin import BasePlugin
from PIL import Image

from vlm_data_plugin.hosts.llamafactory.video_loop import feeding_the_loop, to_image, with_true_header
from vlm_data_plugin.media.frame_cache import NO_FRAME_CACHE, Draws, FrameCache, Frames, Unplannable
from vlm_data_plugin.media.video_reader import FrameReader, has_reliable_frame_count, open_video, starts_hidden
from vlm_data_plugin.types import MediaSource

Prepared = Mapping[str, list[Any]]  # what `_regularize_videos` returns
_Size = tuple[int, int]  # width and height


class _Resize(NamedTuple):
    size: _Size
    resample: int | None


class _PlannedFrame(Image.Image):
    """A frame's number, and the resizing that it has been through."""

    def __init__(self, number: int, size: _Size, resizes: tuple[_Resize, ...] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size, self._mode = size, "RGB"
        self.number, self.resizes = number, resizes

    def resize(self, size: _Size, resample: int | None = None) -> Image.Image:  # type: ignore[override]
        width, height = size
        return _PlannedFrame(self.number, (width, height), (*self.resizes, _Resize((width, height), resample)))

    def load(self) -> Any:
        raise Unplannable("the plugin reads the pixels of its frames")


def prepare_by_plan(
    plugin: BasePlugin,
    run_loop: Callable[[], Prepared],
    path: str,
    kept: FrameCache,
    source: MediaSource,
) -> Prepared:
    """What `run_loop` gives for the video at `path`, which the cache knows as `source`. It may raise Unplannable."""
    with ExitStack() as opened:

        @cache
        def reader() -> FrameReader:  # it reads every packet, which frames from the cache have no need of
            return FrameReader(path, opened.enter_context(open_video(path)))

        stream = opened.enter_context(open_video(path)).streams.video[0]
        size = stream.codec_context.width, stream.codec_context.height
        if not has_reliable_frame_count(stream, starts_hidden(stream)):
            stream = with_true_header(stream, reader())

        draws = Draws()
        prepared, planned = _plan(plugin, run_loop, stream, size)
        if draws.were_made():
            kept = NO_FRAME_CACHE
        numbers, resizes = sorted({frame.number for frame in planned}), planned[0].resizes

        def decode() -> Frames:
            pixels = np.empty((len(numbers), planned[0].height, planned[0].width, 3), np.uint8)
            for place, (_, frame) in enumerate(reader().read_all(numbers)):
                if (frame.width, frame.height) != size:
                    raise Unplannable(f"a frame has {frame.width} x {frame.height} pixels")
                image = to_image(frame, "exact")
                for resize in resizes:
                    image = image.resize(*resize)
                pixels[place] = np.asarray(image)
            return Frames(pixels)

        pixels = kept.frames(source, ("llamafactory", numbers, resizes), decode).pixels
    images = dict(zip(numbers, map(Image.fromarray, pixels), strict=True))
    return {**prepared, "videos": [[images[frame.number] for frame in planned]]}


def _plan(
    plugin: BasePlugin, run_loop: Callable[[], Prepared], stream: VideoStream | SimpleNamespace, size: _Size
) -> tuple[Prepared, list[_PlannedFrame]]:
    def read(chosen: list[int]) -> list[tuple[int, Callable[[], Image.Image]]]:
        return [(number, partial(_PlannedFrame, number, size)) for number in sorted(set(chosen))]

    try:
        with feeding_the_loop(plugin, stream, read):
            prepared = run_loop()
        (planned,) = prepared["videos"]
        (_,) = {frame.resizes for frame in planned}  # all alike
    except Exception as error:  # a true fault shows again on the real frames
        raise Unplannable(repr(error)) from error
    return prepared, planned
