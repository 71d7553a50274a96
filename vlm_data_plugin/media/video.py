"""Clips: their shape from the header, and thinned copies of them.

A clip is shrunk by writing a lossless copy, in memory, that has fewer or smaller frames and spans the same
time. The host reads that like any other file, so its frame rates and timestamps come out true for every
model family without us knowing how they are derived.
"""

import math
import mmap
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any, BinaryIO

import av
import numpy as np
from PIL import Image

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.media.faults import decoding
from vlm_data_plugin.media.frames import FrameReader, cut_off, frame_rate, open_clip, states_its_frames
from vlm_data_plugin.media.item import Shape, describe

_MISSING_TAIL_SECONDS = 1.0  # headers often overstate the length by a few frames
_NARROWEST_PNG = 384  # below this, decord can take the padding of a decoded line for another channel, and fails


def probe_clip(source: str | bytes) -> Shape:
    with decoding(source), open_clip(source) as container:
        if not container.streams.video:
            raise BadRow("undecodable media", f"{describe(source)} has no video stream.", describe(source))
        stream = container.streams.video[0]
        rate = float(frame_rate(stream))
        if stream.duration and stream.time_base:
            seconds = float(stream.duration * stream.time_base)
        else:
            seconds = _tagged_seconds(stream) or (container.duration or 0) / av.time_base
        frames = stream.frames if states_its_frames(stream, starts_hidden=False) else max(1, round(seconds * rate))
        # A live recording states no length, and Matroska's may or may not count from a late first frame.
        starts_late = not stream.duration and (stream.start_time or 0) * stream.time_base > _MISSING_TAIL_SECONDS / 2
        if (not seconds or starts_late) and (times := FrameReader(source, container).times):
            frames, seconds = len(times), times[-1] + 1 / rate
        return Shape(stream.codec_context.width, stream.codec_context.height, frames, max(seconds - 1 / rate, 0))


def _tagged_seconds(stream: Any) -> float:
    """Matroska keeps a stream's length in a tag. The container's covers the sound too, which may be longer."""
    parts = re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", ""))
    return 3600 * int(parts[1]) + 60 * int(parts[2]) + float(parts[3]) if parts else 0


def write_thinned_clip(out: BinaryIO, shape: Shape, source: str | bytes) -> None:
    """Frames of `source` at even times over the span of `shape`.

    Some readers turn a phone's video upright and others do not. The copy keeps the display matrix and leaves its
    pixels as they lie, so each reader treats it as it does the original.
    """
    rotations = []

    def frames() -> Iterator[av.VideoFrame]:
        with decoding(source), open_clip(source) as container:
            for frame in _sample(source, container, shape):
                rotations.append(rotation_of(container, frame))
                yield frame.reformat(shape.width, shape.height, "rgb24", interpolation="BICUBIC")

    _write_raw(out, shape, frames())
    if rotations[0]:
        set_rotation(out, rotations[0])


def write_clip_of_images(out: BinaryIO, shape: Shape, images: Iterable[Image.Image]) -> None:
    _write_raw(out, shape, (av.VideoFrame.from_ndarray(np.asarray(image), "rgb24") for image in images))


def write_blank_clip(out: BinaryIO, shape: Shape) -> None:
    """One black frame, compressed once and repeated, so that a clip of any size costs next to nothing."""

    def packets(stream: Any) -> list[bytes]:
        black = av.VideoFrame.from_ndarray(np.zeros((shape.height, shape.width, 3), np.uint8), "rgb24")
        return [bytes([*stream.encode(black), *stream.encode()][0])] * shape.frames

    _write(out, shape, "png" if shape.width >= _NARROWEST_PNG else "rawvideo", packets)


def _write_raw(out: BinaryIO, shape: Shape, frames: Iterable[av.VideoFrame]) -> None:
    def packets(stream: Any) -> Iterator[bytes]:
        for frame in frames:
            frame.pts = None
            yield bytes(stream.encode(frame)[0])

    _write(out, shape, "rawvideo", packets)


def _write(out: BinaryIO, shape: Shape, codec: str, encode: Callable[[Any], Iterable[bytes]]) -> None:
    rate = Fraction(max(shape.frames - 1, 1) / max(shape.seconds, 0.01)).limit_denominator(10_000)
    with av.open(out, "w", format="mov") as container:
        stream: Any = container.add_stream(codec, rate)
        stream.width, stream.height, stream.pix_fmt, stream.thread_count = shape.width, shape.height, "rgb24", 1
        for number, data in enumerate(encode(stream)):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, 1 / rate, True
            packet.pts, packet.dts, packet.duration = number, number, 1
            container.mux(packet)
    out.flush()


def rotation_of(container: Any, frame: Any) -> int:
    """Anticlockwise, as decord finds it: from the display matrix of an MP4, and from a tag in any other file."""
    if "mp4" in container.format.name:
        return int(frame.rotation)
    tags = {name.lower(): value for name, value in container.streams.video[0].metadata.items()}
    return -int(tags["rotate"]) if tags.get("rotate") in ("90", "180", "270") else 0


def set_rotation(out: BinaryIO, degrees: float) -> None:
    """Writes the display matrix into the track's header, which follows the frames. PyAV 16 has no call for this."""
    cosine, sine = (round(part(math.radians(degrees)) * 2**16) for part in (math.cos, math.sin))
    with mmap.mmap(out.fileno(), 0) as file:
        header = file.find(b"tkhd", file.rfind(b"moov"))
        matrix = header + (56 if file[header + 4] else 44)  # version 1 has longer times before it
        file[matrix : matrix + 20] = struct.pack(">5i", cosine, -sine, 0, sine, cosine)


def _sample(source: str | bytes, container: Any, shape: Shape) -> Iterator[av.VideoFrame]:
    rate = frame_rate(container.streams.video[0])
    reader = FrameReader(source, container)
    require_whole(source, reader, shape)
    times = np.array(reader.times)
    # Hosts find the ends of a span by counting frames at the average rate, even where the rate varies.
    first, last = (min(round(time * rate), len(times) - 1) for time in (shape.start, shape.start + shape.seconds))
    repeats = Counter(int(abs(times - time).argmin()) for time in np.linspace(times[first], times[last], shape.frames))
    for number, frame in reader.read_all(repeats):
        yield from [frame] * repeats[number]


def require_whole(source: str | bytes, reader: FrameReader, shape: Shape) -> None:
    if not reader.times or shape.start + shape.seconds - reader.times[-1] > _MISSING_TAIL_SECONDS:
        raise cut_off(source)
