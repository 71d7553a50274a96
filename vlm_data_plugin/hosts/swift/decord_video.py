"""Stands in for decord's reader, to learn which frames a template wants, and then reads those.

decord decodes every frame up to a wanted one, and PyAV can skip about half. Both decode as the codec's standard says,
but they bundle different versions of FFmpeg, which may turn the result into RGB differently. So PyAV reads a video
only if it matches decord on a frame of that video, and on noise in the same format.
"""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import av
import numpy as np
import xxhash
from av.video.stream import VideoStream

from vlm_data_plugin.media.frame_cache import FrameCache, FramePlan, Frames, Pixels, Unplannable
from vlm_data_plugin.media.video_reader import FrameReader, open_video, rotation_of
from vlm_data_plugin.types import MediaSource

_PLAIN_FORMATS = ("yuv420p", "yuvj420p")  # which are converted with no interpolation, if their sides are even
_MARK_SHAPE = 2, 5, 3


class _Format(NamedTuple):
    """All that a frame's conversion to RGB goes by."""

    width: int
    height: int
    pix_fmt: str
    colorspace: int
    color_range: int
    color_primaries: int
    color_trc: int

    @classmethod
    def of(cls, frame: av.VideoFrame, stream: VideoStream) -> "_Format":
        decoder = stream.codec_context
        colours = frame.colorspace, frame.color_range, decoder.color_primaries, decoder.color_trc
        return cls(frame.width, frame.height, frame.format.name, *map(int, colours))


class DecordVideo:
    """Has the members of `decord.VideoReader` that templates sample with. It gives tiny marks in place of frames.

    A template whose result is still `marks()` has only chosen frames, and `plan` then describes the real ones.
    """

    def __init__(self, path: str, source: MediaSource, cache: FrameCache) -> None:
        """The cache knows the file at `path` as `source`."""
        self._path, self._source, self._cache = path, source, cache
        self._decord = import_module("decord")
        self._reads: list[int | list[int]] = []  # of one frame, or of a batch

    def as_reader(self, video: object, ctx: object = None, num_threads: int = 0) -> "DecordVideo":
        """In place of the class. Any other argument would change the frames, and so is a TypeError."""
        if video is not self or str(ctx or "cpu(0)") != "cpu(0)":
            raise Unplannable("the template opens another file, or decodes on a GPU")
        return self

    def __len__(self) -> int:
        return int(self._header["frames"])

    def get_avg_fps(self) -> float:
        return float(self._header["fps"])

    def get_batch(self, indices: list[int]) -> SimpleNamespace:
        self._reads.append(list(map(int, indices)))
        return SimpleNamespace(asnumpy=self.marks()[-len(indices) :].copy)

    def __getitem__(self, index: int) -> SimpleNamespace:
        self._reads.append(int(index))
        return SimpleNamespace(asnumpy=self.marks()[-1].copy)

    def marks(self) -> Pixels:
        """One for each frame that was asked for. They are noise, so that any change to them shows."""
        return _noise((len(self._numbers), *_MARK_SHAPE))

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """Height, width and channels."""
        return tuple(self._header["shape"])

    def plan(
        self, finish: Callable[[Pixels], Pixels], recipe: tuple[object, ...], to_result: Callable[[Pixels], Any]
    ) -> FramePlan:
        """Returns the plan for the frames that were asked for. `recipe` describes what `finish` does to each frame."""
        readers = [lambda: map(finish, self._read_with_pyav()), lambda: map(finish, self._read_with_decord())]
        key = "decord", self._decord.__version__, self._reads, recipe
        return FramePlan(key, len(self._numbers), readers, to_result)

    @property
    def _numbers(self) -> list[int]:
        return [number for read in self._reads for number in (read if isinstance(read, list) else [read])]

    @cached_property
    def _header(self) -> Mapping[str, Any]:
        """decord reads every packet to tell these, so they are cached too."""

        def read() -> Frames:
            reader = self._open(num_threads=1)
            keys = reader.get_key_indices() or [0]
            number = keys[len(keys) // 2]  # a key frame is cheap, and the first is often black
            sample = reader[number].asnumpy()
            facts = {"frames": len(reader), "fps": reader.get_avg_fps(), "shape": sample.shape}
            return Frames(np.empty(0, np.uint8), facts | {"sample": number, "digest": _digest(sample)})

        return self._cache.frames(self._source, ("decord", self._decord.__version__, "header"), read).facts

    def _open(self, **options: int) -> Any:
        with open(self._path, "rb") as file:  # as ms-swift gives it, with no name to guess its format by
            return self._decord.video_reader.VideoReader(file, **options)

    def _read_with_decord(self) -> Iterator[Pixels]:
        """By the template's own calls, since in an odd file the frame that decord finds depends on them."""
        reader = self._open()
        for read in self._reads:
            yield from reader.get_batch(read).asnumpy() if isinstance(read, list) else [reader[read].asnumpy()]

    def _read_with_pyav(self) -> Iterator[Pixels]:
        """Raises, maybe after the last frame, unless they are sure to be decord's."""
        numbers, sample = self._numbers, self._header["sample"]
        with open_video(self._path) as container:
            stream = container.streams.video[0]
            if "mp4" not in container.format.name or len(container.streams.video) > 1 or numbers != sorted(numbers):
                raise Unplannable("it is no MP4 with one video stream, read in order")
            reader = FrameReader(self._path, container)
            if not reader.has_closed_groups() or len(reader.times) != len(self) or numbers[0] < 0:
                raise Unplannable("its frames may be numbered differently")
            repeats = Counter(numbers)
            for number, frame in reader.skim([*numbers, sample]):
                is_plain = not frame.interlaced_frame and not rotation_of(container, frame)
                if not is_plain or not _converts_alike(_Format.of(frame, stream)):
                    raise Unplannable("its frames may be converted differently")
                pixels = frame.to_ndarray(format="rgb24")
                if number == sample and _digest(pixels) != self._header["digest"]:
                    raise Unplannable(f"frame {number} differs")
                yield from [pixels] * repeats[number]


@lru_cache(maxsize=1024)
def _converts_alike(video: _Format) -> bool:
    if video.pix_fmt not in _PLAIN_FORMATS or video.width % 2 or video.height % 2:
        return False
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", 25, options={"preset": "ultrafast"})
        stream.thread_count = 1
        for name, value in video._asdict().items():
            setattr(stream.codec_context, name, value)
        planes = _noise((video.height * 3 // 2, video.width))
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, video.pix_fmt)), *stream.encode()])
    file.seek(0)
    theirs = import_module("decord.video_reader").VideoReader(file, num_threads=1)[0].asnumpy()
    with open_video(file.getvalue()) as container:
        frame = next(container.decode(video=0))
        is_same_format = _Format.of(frame, container.streams.video[0]) == video
        return is_same_format and np.array_equal(frame.to_ndarray(format="rgb24"), theirs)


def _noise(shape: tuple[int, ...]) -> Pixels:
    """Always the same, so a longer one starts with a shorter."""
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def _digest(pixels: Pixels) -> str:
    return xxhash.xxh3_128_hexdigest(pixels.ravel().data)
