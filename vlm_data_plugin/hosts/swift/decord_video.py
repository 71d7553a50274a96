"""Records which frames a template requests from decord, and then reads those frames, with PyAV where possible.

decord decodes every frame up to a requested frame, whereas PyAV can skip about half of the frames. Both libraries
decode as the codec's standard specifies, but they bundle different versions of FFmpeg, which may convert the result to
RGB differently. So PyAV reads a video only if PyAV matches decord on one frame of that video, and on a frame of noise
in the same format.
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

_PLAIN_FORMATS = ("yuv420p", "yuvj420p")  # converted with no interpolation if the width and height are even
_MARK_SHAPE = 2, 5, 3  # the height, width and channels of a stand-in frame


class _Format(NamedTuple):
    """All the properties that determine how a frame is converted to RGB."""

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
    """A stand-in for `decord.VideoReader` that records which frames a template requests.

    The class has the methods that templates use to sample frames. Those methods return tiny stand-in frames, called
    marks. If the template's result still equals `marks()`, the template has only selected frames, and `plan` can
    describe the real frames.

    Args:
        path: The file to read.
        source: The original video, which identifies the file in the cache.
        cache: Stores the video's frame count, frame rate and frame shape.
    """

    def __init__(self, path: str, source: MediaSource, cache: FrameCache) -> None:
        self._path, self._source, self._cache = path, source, cache
        self._decord = import_module("decord")
        self._reads: list[int | list[int]] = []  # for each request, one frame number or a batch of frame numbers

    def as_reader(self, video: object, ctx: object = None, num_threads: int = 0) -> "DecordVideo":
        """Returns this object, in place of a call to the `decord.VideoReader` constructor.

        Raises:
            Unplannable: If the template opens another file or decodes on a GPU.
            TypeError: For any other argument of the constructor, since that argument would change the frames.
        """
        if video is not self or str(ctx or "cpu(0)") != "cpu(0)":
            raise Unplannable("the template opens another file, or decodes on a GPU")
        return self

    def __len__(self) -> int:
        return int(self._header["frames"])

    def get_avg_fps(self) -> float:
        """Returns the average frame rate, as decord reports it."""
        return float(self._header["fps"])

    def get_batch(self, indices: list[int]) -> SimpleNamespace:
        """Records a request for these frames, and returns an object whose `asnumpy()` returns their marks."""
        self._reads.append(list(map(int, indices)))
        return SimpleNamespace(asnumpy=self.marks()[-len(indices) :].copy)

    def __getitem__(self, index: int) -> SimpleNamespace:
        self._reads.append(int(index))
        return SimpleNamespace(asnumpy=self.marks()[-1].copy)

    def marks(self) -> Pixels:
        """Returns a stand-in for each frame requested so far. The pixels are noise, so any change is detectable."""
        return _noise((len(self._numbers), *_MARK_SHAPE))

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The height, width and channels of a real frame."""
        return tuple(self._header["shape"])

    def plan(
        self, finish: Callable[[Pixels], Pixels], recipe: tuple[object, ...], to_result: Callable[[Pixels], Any]
    ) -> FramePlan:
        """Returns the plan for reading the requested frames.

        Args:
            finish: Processes one decoded frame, for example by resizing the frame.
            recipe: Describes what `finish` does. The recipe becomes part of the cache key.
            to_result: Turns the stacked frames into the value that the template expects.
        """
        readers = [lambda: map(finish, self._read_with_pyav()), lambda: map(finish, self._read_with_decord())]
        key = "decord", self._decord.__version__, self._reads, recipe
        return FramePlan(key, len(self._numbers), readers, to_result)

    @property
    def _numbers(self) -> list[int]:
        return [number for read in self._reads for number in (read if isinstance(read, list) else [read])]

    @cached_property
    def _header(self) -> Mapping[str, Any]:
        """The frame count, frame rate and frame shape, and the number and digest of one sample frame.

        These facts are cached like frames, because decord reads every packet of the file to find them.
        """

        def read() -> Frames:
            reader = self._open(num_threads=1)
            keys = reader.get_key_indices() or [0]
            number = keys[len(keys) // 2]  # a key frame is cheap to decode, but the first frame is often black
            sample = reader[number].asnumpy()
            facts = {"frames": len(reader), "fps": reader.get_avg_fps(), "shape": sample.shape}
            return Frames(np.empty(0, np.uint8), facts | {"sample": number, "digest": _digest(sample)})

        return self._cache.frames(self._source, ("decord", self._decord.__version__, "header"), read).facts

    def _open(self, **options: int) -> Any:
        with open(self._path, "rb") as file:  # as in ms-swift, decord gets no file name to guess the format from
            return self._decord.video_reader.VideoReader(file, **options)

    def _read_with_decord(self) -> Iterator[Pixels]:
        """Yields the requested frames by repeating the template's exact calls.

        In an unusual file, the frame that decord returns depends on the sequence of calls.
        """
        reader = self._open()
        for read in self._reads:
            yield from reader.get_batch(read).asnumpy() if isinstance(read, list) else [reader[read].asnumpy()]

    def _read_with_pyav(self) -> Iterator[Pixels]:
        """Yields the requested frames, decoded with PyAV.

        Raises:
            Unplannable: If the frames might differ from decord's. This may be raised after the last frame.
        """
        numbers, sample = self._numbers, self._header["sample"]
        with open_video(self._path) as container:
            stream = container.streams.video[0]
            if "mp4" not in container.format.name or len(container.streams.video) > 1 or numbers != sorted(numbers):
                raise Unplannable("the file is not an MP4 with one video stream, or frames are read out of order")
            reader = FrameReader(self._path, container)
            if not reader.has_closed_groups() or len(reader.times) != len(self) or numbers[0] < 0:
                raise Unplannable("PyAV and decord may number the frames differently")
            repeats = Counter(numbers)
            for number, frame in reader.skim([*numbers, sample]):
                is_plain = not frame.interlaced_frame and not rotation_of(container, frame)
                if not is_plain or not _converts_alike(_Format.of(frame, stream)):
                    raise Unplannable("PyAV and decord may convert the frames to RGB differently")
                pixels = frame.to_ndarray(format="rgb24")
                if number == sample and _digest(pixels) != self._header["digest"]:
                    raise Unplannable(f"frame {number} differs between PyAV and decord")
                yield from [pixels] * repeats[number]


@lru_cache(maxsize=1024)
def _converts_alike(video: _Format) -> bool:
    """Returns whether PyAV and decord convert a frame of noise in this format to the same RGB pixels."""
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
    """Returns noise from a fixed seed, so a longer array starts with the values of a shorter array."""
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def _digest(pixels: Pixels) -> str:
    return xxhash.xxh3_128_hexdigest(pixels.ravel().data)
