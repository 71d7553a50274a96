"""Supplies the frames for the video loop of LLaMA-Factory's multimodal plugin (`_regularize_videos`).

That loop decodes every frame, and trusts the frame count in the header, which is missing or wrong in many files. This
module gives the loop the true count, and only the frames that the loop samples.

`decoding_chosen_frames` supplies real frames. `plan_frames` supplies stand-ins that have no pixels, to learn which
frames the loop samples and how it resizes them. That plan is the key in the frame cache. Frames that are not in the
cache are resized as they are decoded, so only one frame at a time is in memory at full size.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
from av import VideoFrame
from av.video.stream import VideoStream
from llamafactory.data.mm_plugin import BasePlugin
from PIL import Image

from vlm_data_plugin.hosts.llamafactory.patches import Patches
from vlm_data_plugin.media.frame_cache import FramePlan, Pixels, Unplannable
from vlm_data_plugin.media.lazy_image import LazyImage
from vlm_data_plugin.media.video_reader import (
    FrameReader,
    frame_rate,
    has_reliable_frame_count,
    open_video,
    starts_hidden,
)
from vlm_data_plugin.types import Decoding

_ChooseFrames = Callable[..., Sequence[int]]  # the multimodal plugin's `_get_video_sample_indices`
# Takes frame numbers, and yields each number in ascending order with a function that returns the frame's image.
_ReadFrames = Callable[[list[int]], Iterable[tuple[int, Callable[[], Image.Image]]]]
Prepared = Mapping[str, list[Any]]  # what `_regularize_videos` returns
_Size = tuple[int, int]  # width and height


@contextmanager
def decoding_chosen_frames(plugin: BasePlugin, path: str, how: Decoding | None) -> Iterator[None]:
    """Makes the video loop get the sampled frames of the video at `path`, for the duration of a `with` block."""

    def read(chosen: list[int]) -> Iterator[tuple[int, Callable[[], Image.Image]]]:
        for number, frame in reader.read_all(chosen or range(len(reader.times))):
            yield number, partial(to_image, frame, how)

    with open_video(path) as container:
        reader = FrameReader(path, container, may_skip=how in ("exact", "fast"))
        with feeding_the_loop(plugin, with_true_header(container.streams.video[0], reader), read):
            yield


@contextmanager
def feeding_the_loop(plugin: BasePlugin, stream: VideoStream | SimpleNamespace, read: _ReadFrames) -> Iterator[None]:
    """Makes the video loop get its frames from `read`, for the duration of a `with` block.

    The multimodal plugin's `av.open` is patched to return a stand-in container, whose only stream is `stream`.
    """
    chosen: list[int] = []

    def note_choice(stock: _ChooseFrames, *args: Any, **kwargs: Any) -> Sequence[int]:
        numbers = stock(*args, **kwargs)
        chosen[:] = map(int, numbers)
        return numbers

    def decode(stream: object) -> Iterator[SimpleNamespace | None]:
        """Yields the sampled frames, and None for each frame before or between them, which the loop only counts."""
        given = 0
        for number, make_image in read(chosen):
            yield from itertools.repeat(None, number - given)
            yield SimpleNamespace(to_image=make_image)
            given = number + 1

    opened = SimpleNamespace(streams=[stream], seek=lambda offset: None, decode=decode)
    library = SimpleNamespace(open=lambda *args, **kwargs: opened)
    with Patches.VIDEO_LIBRARY.replaced(library), Patches.CHOOSE_FRAMES.wrapped(note_choice, on=plugin):
        yield


def choose_by_true_header(stock: _ChooseFrames, stream: VideoStream, **settings: Any) -> Sequence[int] | None:
    """Returns the numbers of the frames that `stock` samples, or None if the header's frame count is unreliable."""
    return stock(stream, **settings) if has_reliable_frame_count(stream, starts_hidden(stream)) else None


def with_true_header(stream: VideoStream, reader: FrameReader) -> VideoStream | SimpleNamespace:
    """Returns `stream` if its header is correct, or else a stand-in with the packets' frame count and duration."""
    if reader.agrees_with_header():
        return stream
    frames, rate = len(reader.times), frame_rate(stream)
    frame_periods = round(reader.times[-1] * rate + 1) if frames else 0  # up to the end of the last frame
    seconds = Fraction(frame_periods) / rate
    return SimpleNamespace(type="video", frames=frames, average_rate=rate, duration=seconds, time_base=1)


def to_image(frame: VideoFrame, how: Decoding | None) -> Image.Image:
    """Converts a decoded frame to a PIL image. If `how` allows, the result is a `LazyImage`, which resizes faster."""
    if how not in ("exact", "fast"):
        return cast(Image.Image, frame.to_image())
    return LazyImage(frame.to_ndarray(format="rgb24"))


class _Resize(NamedTuple):
    size: _Size
    resample: int | None


class _PlannedFrame(Image.Image):
    """A stand-in frame with no pixels, which records its frame number and each resize that is applied to it."""

    def __init__(self, number: int, size: _Size, resizes: tuple[_Resize, ...] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size, self._mode = size, "RGB"
        self.number, self.resizes = number, resizes

    def resize(self, size: _Size, resample: int | None = None) -> Image.Image:  # type: ignore[override]
        width, height = size
        return _PlannedFrame(self.number, (width, height), (*self.resizes, _Resize((width, height), resample)))

    def load(self) -> Any:
        raise Unplannable("LLaMA-Factory's multimodal plugin reads the pixels of the frames")


def plan_frames(plugin: BasePlugin, run_loop: Callable[[], Prepared], path: str, opened: ExitStack) -> FramePlan:
    """Runs the video loop on stand-in frames, and returns a plan of the frames that it samples and of their resizing.

    Args:
        plugin: The multimodal plugin that owns the loop.
        run_loop: Runs the loop on this one video.
        path: The video file.
        opened: Keeps the file open. The caller must not close this stack until the plan has run.

    Raises:
        Unplannable: If the loop reads the pixels of a frame.
    """

    @cache
    def reader() -> FrameReader:  # created on demand: it reads every packet, and cached frames do not need that
        return FrameReader(path, opened.enter_context(open_video(path)))

    stream = opened.enter_context(open_video(path)).streams.video[0]
    size = stream.codec_context.width, stream.codec_context.height
    if not has_reliable_frame_count(stream, starts_hidden(stream)):
        stream = with_true_header(stream, reader())

    def read_stand_ins(chosen: list[int]) -> list[tuple[int, Callable[[], Image.Image]]]:
        return [(number, partial(_PlannedFrame, number, size)) for number in sorted(set(chosen))]

    with feeding_the_loop(plugin, stream, read_stand_ins):
        prepared = run_loop()
    (planned,) = prepared["videos"]
    (resizes,) = {frame.resizes for frame in planned}
    numbers = sorted({frame.number for frame in planned})

    def read() -> Iterator[Pixels]:
        for _, frame in reader().read_all(numbers):
            if (frame.width, frame.height) != size:
                raise Unplannable(f"a frame has {frame.width} x {frame.height} pixels")
            image = to_image(frame, "exact")
            for resize in resizes:
                image = image.resize(*resize)
            yield np.asarray(image)

    def to_result(pixels: Pixels) -> Prepared:
        images = dict(zip(numbers, map(Image.fromarray, pixels), strict=True))
        return {**prepared, "videos": [[images[frame.number] for frame in planned]]}

    return FramePlan(("llamafactory", numbers, resizes), len(numbers), [read], to_result)
