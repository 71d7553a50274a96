"""Writes copies of a video, in memory, that the host reads like any other file.

A thinned copy is lossless, has fewer or smaller frames, and spans the same time. So the host's frame rates and
timestamps come out true for every model family, without us knowing how they are derived.

A seekable copy is for readers that seek by frame number, and so take the wrong frames from some containers. It keeps
the sound, which some models hear.
"""

import contextlib
import itertools
import math
import mmap
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.stream import Stream
from av.video.stream import VideoStream
from PIL import Image

from vlm_data_plugin.log import logger
from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.media.frame_cache import NO_FRAME_CACHE, FrameCache, Frames
from vlm_data_plugin.media.video_reader import (
    FrameReader,
    frame_rate,
    is_plain_mp4,
    open_video,
    require_whole,
    rotation_of,
    start_seconds,
)
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import Shape, describe

_NARROWEST_PNG = 384  # below this, decord can take the padding of a decoded line for another channel, and fails

_UNINDEXED = ("asf", "mpeg", "mpegts")  # containers without a seek index
_MOST_HIDDEN_SECONDS = 0.2  # less shifts no frame by enough to be worth encoding it again
_NEARLY_LOSSLESS = {"preset": "ultrafast", "crf": "10"}


def write_thinned_video(out: BinaryIO, shape: Shape, source: str | bytes, cache: FrameCache = NO_FRAME_CACHE) -> None:
    """Frames of `source` at even times over the span of `shape`.

    Some readers turn a phone's video upright and others do not. The copy keeps the display matrix and leaves its
    pixels as they lie, so each reader treats it as it does the original.
    """

    def thin() -> Frames:
        pixels, rotations = np.empty((shape.frames, shape.height, shape.width, 3), np.uint8), []
        with blaming_the_file(source), open_video(source) as container:
            for place, frame in enumerate(_sample(source, container, shape)):
                rotations.append(rotation_of(container, frame))
                pixels[place] = frame.reformat(shape.width, shape.height, "rgb24", interpolation="BICUBIC").to_ndarray()
        return Frames(pixels, {"rotation": rotations[0]})

    pixels, facts = cache.frames(source, ("thinned", shape), thin)
    _write_raw(out, shape, (av.VideoFrame.from_ndarray(frame, "rgb24") for frame in pixels))
    if facts["rotation"]:
        set_rotation(out, facts["rotation"])


def write_video_of_images(out: BinaryIO, shape: Shape, images: Iterable[Image.Image]) -> None:
    _write_raw(out, shape, (av.VideoFrame.from_ndarray(np.asarray(image), "rgb24") for image in images))


def write_blank_video(out: BinaryIO, shape: Shape) -> None:
    """One black frame, compressed once and repeated, so that a video of any size costs next to nothing."""

    def packets(stream: VideoStream) -> list[bytes]:
        black = av.VideoFrame.from_ndarray(np.zeros((shape.height, shape.width, 3), np.uint8), "rgb24")
        encoded = [*stream.encode(black), *stream.encode()]  # the second call flushes the encoder
        return [bytes(encoded[0])] * shape.frames

    _write(out, shape, "png" if shape.width >= _NARROWEST_PNG else "rawvideo", packets)


def _write_raw(out: BinaryIO, shape: Shape, frames: Iterable[av.VideoFrame]) -> None:
    def packets(stream: VideoStream) -> Iterator[bytes]:
        for frame in frames:
            frame.pts = None
            yield bytes(stream.encode(frame)[0])

    _write(out, shape, "rawvideo", packets)


def _write(out: BinaryIO, shape: Shape, codec: str, encode: Callable[[VideoStream], Iterable[bytes]]) -> None:
    """`encode` gives one packet for each frame. Their rate makes the first and the last `shape.seconds` apart."""
    rate = Fraction(max(shape.frames - 1, 1) / max(shape.seconds, 0.01)).limit_denominator(10_000)
    with av.open(out, "w", format="mov") as container:
        stream = container.add_stream(codec, rate)
        stream.width, stream.height = shape.width, shape.height
        stream.pix_fmt = "rgb24"
        stream.thread_count = 1
        for number, data in enumerate(encode(stream)):
            packet = av.Packet(data)
            packet.stream = stream
            packet.time_base = 1 / rate
            packet.is_keyframe = True
            packet.pts = packet.dts = number
            packet.duration = 1
            container.mux(packet)
    out.flush()


def set_rotation(out: BinaryIO, degrees: float) -> None:
    """Writes the display matrix into the track's header, which follows the frames. PyAV 16 has no call for this."""
    angle = math.radians(degrees)
    cosine, sine = round(math.cos(angle) * 2**16), round(math.sin(angle) * 2**16)  # in 16.16 fixed point
    with mmap.mmap(out.fileno(), 0) as file:
        header = file.find(b"tkhd", file.rfind(b"moov"))
        matrix = header + (56 if file[header + 4] else 44)  # version 1 has longer times before it
        file[matrix : matrix + 20] = struct.pack(">5i", cosine, -sine, 0, sine, cosine)


def _sample(source: str | bytes, container: InputContainer, shape: Shape) -> Iterator[av.VideoFrame]:
    """The nearest frame to each of `shape.frames` even times. One frame can be the nearest to several."""
    rate = frame_rate(container.streams.video[0])
    reader = FrameReader(source, container)
    require_whole(source, reader, shape)
    times = np.array(reader.times)
    # Hosts find the ends of a span by counting frames at the average rate, even where the rate varies.
    first, last = (min(round(time * rate), len(times) - 1) for time in (shape.start, shape.start + shape.seconds))
    even_times = np.linspace(times[first], times[last], shape.frames)
    repeats = Counter(int(abs(times - time).argmin()) for time in even_times)
    for number, frame in reader.read_all(repeats):
        yield from [frame] * repeats[number]


def seekable(source: str | bytes, shape: Shape) -> str | bytes:
    """A video in which seeking by frame number works: `source` itself, or a copy. Raises if its tail is missing."""
    with blaming_the_file(source), open_video(source) as container:
        if is_plain_mp4(container):
            return source
    with blaming_the_file(source), open_video(source) as container:
        reader = FrameReader(source, container)
        require_whole(source, reader, shape)
        if not misleads_seeking(container, reader):
            return source
        if not _is_cut(container, reader):
            logger.debug("Remuxing %s, since seeking in it gives the wrong frames.", describe(source))
            with contextlib.suppress(ValueError, av.FFmpegError):  # such as for a codec that MP4 does not take
                path = ScratchPath()
                _remux(path.file, source)
                return path
        logger.debug("Transcoding %s, which has hidden frames or cannot be remuxed.", describe(source))
        path = ScratchPath()
        _transcode(path.file, source)
        return path


def misleads_seeking(container: InputContainer, reader: FrameReader) -> bool:
    """Whether it is TS, MPG, WMV, fragmented or cut by stream copy."""
    is_fragmented = "mp4" in container.format.name and container.streams.video[0].frames < len(reader.times)
    return is_fragmented or container.format.name in _UNINDEXED or _is_cut(container, reader)


def _is_cut(container: InputContainer, reader: FrameReader) -> bool:
    return bool(reader.hidden > _MOST_HIDDEN_SECONDS * frame_rate(container.streams.video[0]))


def _remux(out: BinaryIO, source: str | bytes) -> None:
    """The same packets in an MP4, with the first frame at time 0."""
    with open_video(source) as container, av.open(out, "w", format="mp4") as copy:
        streams = [container.streams.video[0], *container.streams.audio[:1]]
        copies = {stream.index: add_stream_like(copy, stream) for stream in streams}
        start = start_seconds(streams[0])
        for packet in container.demux(streams):
            if packet.size:
                shift = round(start / packet.time_base)
                if packet.pts is not None:
                    packet.pts -= shift
                if packet.dts is not None:
                    packet.dts -= shift
                packet.stream = copies[packet.stream.index]
                copy.mux(packet)
    out.flush()


def add_stream_like(container: OutputContainer, stream: Stream) -> Stream:
    """A stream that takes the packets of `stream` as they are."""
    if hasattr(container, "add_stream_from_template"):
        return container.add_stream_from_template(stream)
    return container.add_stream(template=stream)  # before PyAV 14


def _transcode(out: BinaryIO, source: str | bytes) -> None:
    """Hidden frames can be left out only this way, since those that are shown depend on them."""
    rotation = 0
    with open_video(source) as container, av.open(out, "w", format="mov") as copy:
        video = container.streams.video[0]
        stream = copy.add_stream("libx264", frame_rate(video), options=_NEARLY_LOSSLESS)
        stream.width, stream.height = video.width, video.height
        stream.thread_count = 1
        stream.pix_fmt = "yuv444p" if video.width % 2 or video.height % 2 else "yuv420p"  # which needs even sides
        sounds = container.streams.audio[:1]
        sound = copy.add_stream("pcm_s16le", sounds[0].rate) if sounds else None
        numbers = itertools.count()
        for packet in container.demux([video, *sounds]):
            for frame in packet.decode():
                if sound and packet.stream.type == "audio":
                    frame.pts = None
                    copy.mux(sound.encode(frame))
                else:
                    if not rotation:
                        rotation = rotation_of(container, frame)
                    frame.pts, frame.time_base = next(numbers), 1 / frame_rate(video)
                    copy.mux(stream.encode(frame))
        copy.mux(stream.encode())
    out.flush()
    if rotation:
        set_rotation(out, rotation)
