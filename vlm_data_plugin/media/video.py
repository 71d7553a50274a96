"""Clips: their shape from the header, and thinned copies of them.

A clip is shrunk by writing a lossless copy, in memory, that has fewer or smaller frames and spans the same
time. The host reads that like any other file, so its frame rates and timestamps come out true for every
model family without us knowing how they are derived.
"""

import io
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO

import av
import numpy as np

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.media.faults import decoding
from vlm_data_plugin.media.item import Shape, describe

_MISSING_TAIL_SECONDS = 1.0  # headers often overstate the length by a few frames


def probe_clip(source: str | bytes) -> Shape:
    with decoding(source), _open(source) as container:
        if not container.streams.video:
            raise BadRow("undecodable media", f"{describe(source)} has no video stream.", describe(source))
        stream = container.streams.video[0]
        rate = float(stream.average_rate or stream.guessed_rate or 25)
        if stream.duration and stream.time_base:
            seconds = float(stream.duration * stream.time_base)
        else:
            seconds = (container.duration or 0) / av.time_base
        frames = stream.frames or max(1, round(seconds * rate))
        return Shape(stream.codec_context.width, stream.codec_context.height, frames, max(seconds - 1 / rate, 0))


def write_clip(out: BinaryIO, shape: Shape, source: str | bytes | None) -> None:
    """Frames of `source` at even times from its first to its last, or black frames if there is none."""
    rate = Fraction(max(shape.frames - 1, 1) / max(shape.seconds, 0.01)).limit_denominator(10_000)
    pictures = _black(shape) if source is None else _sample(source, shape)
    with av.open(out, "w", format="mov") as container:
        stream: Any = container.add_stream("rawvideo", rate)
        stream.width, stream.height, stream.pix_fmt = shape.width, shape.height, "rgb24"
        for number, picture in enumerate(pictures):
            picture.pts, picture.time_base = number, 1 / rate
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    out.flush()


def _black(shape: Shape) -> Iterator[av.VideoFrame]:
    pixels = np.zeros((shape.height, shape.width, 3), np.uint8)
    return (av.VideoFrame.from_ndarray(pixels, "rgb24") for _ in range(shape.frames))


def _sample(source: str | bytes, shape: Shape) -> Iterator[av.VideoFrame]:
    def shrink(frame: av.VideoFrame) -> av.VideoFrame:
        return av.VideoFrame.from_image(frame.to_image().resize((shape.width, shape.height)))  # type: ignore[no-untyped-call]

    wanted = np.linspace(0, shape.seconds, shape.frames).tolist()
    with decoding(source), _open(source) as container:
        stream = container.streams.video[0]
        interval = 1 / float(stream.average_rate or stream.guessed_rate or 25)
        frame, start, now = None, None, 0.0
        for number, frame in enumerate(container.decode(stream)):
            time = number * interval if frame.pts is None else frame.time
            start = time if start is None else start
            now = time - start
            while wanted and wanted[0] <= now + interval / 2:
                wanted.pop(0)
                yield shrink(frame)
            if not wanted:
                return
        if frame is None or shape.seconds - now > _MISSING_TAIL_SECONDS:
            name = describe(source)
            raise BadRow("truncated media", f"{name} is cut off after {now:.1f} of {shape.seconds:.1f} seconds.", name)
        yield from (shrink(frame) for _ in wanted)


def _open(source: str | bytes) -> "av.container.InputContainer":
    return av.open(io.BytesIO(source) if isinstance(source, bytes) else source, "r")
