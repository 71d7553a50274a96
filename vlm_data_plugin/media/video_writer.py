"""Writes blank videos and seekable copies of real videos in memory. The host reads them like any other file.

A blank video has the size and the timing of a real video. Encoding the blank video shows how many tokens the host makes
of the real video, so the plugin does not need to know how the host samples frames.

A seekable copy is for readers that seek by frame number, and so take the wrong frames from some containers. The copy
keeps the audio track, which some models take as input.
"""

import contextlib
import itertools
import math
import mmap
import struct
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.stream import Stream

from vlm_data_plugin.log import logger
from vlm_data_plugin.media.faults import blaming_the_file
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

_SILENCE_RATE = 8000  # samples per second

_UNINDEXED = ("asf", "mpeg", "mpegts")  # containers without a seek index
_MOST_HIDDEN_SECONDS = 0.2  # a shorter hidden part shifts the frames too little to justify transcoding
_NEARLY_LOSSLESS = {"preset": "ultrafast", "crf": "10"}


def write_blank_video(out: BinaryIO, shape: Shape) -> None:
    """Writes a black video with the size and the timing of `shape`, and with silence if `shape` has audio.

    One frame is compressed once and then repeated, so a video of any size costs almost nothing.
    """
    rate = Fraction(max(shape.frames - 1, 1) / max(shape.seconds, 0.01)).limit_denominator(10_000)
    with av.open(out, "w", format="mov") as container:
        stream = container.add_stream("mjpeg", rate)
        stream.width, stream.height = shape.width, shape.height
        stream.pix_fmt = "yuvj420p"
        stream.thread_count = 1
        audio = container.add_stream("pcm_s16le", _SILENCE_RATE, layout="mono") if shape.has_audio else None
        black = av.VideoFrame.from_ndarray(np.zeros((shape.height, shape.width), np.uint8), "gray")
        data = bytes(next(iter([*stream.encode(black), *stream.encode()])))  # the second call flushes the encoder
        for number in range(shape.frames):
            packet = av.Packet(data)
            packet.stream = stream
            packet.time_base = 1 / rate
            packet.is_keyframe = True
            packet.pts = packet.dts = number
            packet.duration = 1
            container.mux(packet)
        if audio:
            samples = np.zeros((1, math.ceil(shape.frames / rate * _SILENCE_RATE)), np.int16)
            silence = av.AudioFrame.from_ndarray(samples, "s16", "mono")
            silence.sample_rate = _SILENCE_RATE
            container.mux([*audio.encode(silence), *audio.encode()])
    out.flush()


def set_rotation(out: BinaryIO, degrees: float) -> None:
    """Sets the rotation of a finished MP4 or MOV file by overwriting the display matrix in its track header.

    The track header comes after the frames in the file. PyAV 16 has no function for this.
    """
    angle = math.radians(degrees)
    cosine, sine = round(math.cos(angle) * 2**16), round(math.sin(angle) * 2**16)  # in 16.16 fixed point
    with mmap.mmap(out.fileno(), 0) as file:
        header = file.find(b"tkhd", file.rfind(b"moov"))
        matrix = header + (56 if file[header + 4] else 44)  # a version 1 header has wider time fields before the matrix
        file[matrix : matrix + 20] = struct.pack(">5i", cosine, -sine, 0, sine, cosine)


def seekable(source: str | bytes, shape: Shape) -> str | bytes:
    """Returns a video in which seeking by frame number works: `source` itself, or the path of a copy.

    Raises:
        BadRow: If the video cannot be read, or ends well before the end of the time span in `shape`.
    """
    with blaming_the_file(source), open_video(source) as container:
        if is_plain_mp4(container):
            return source
    with blaming_the_file(source), open_video(source) as container:
        reader = FrameReader(source, container)
        require_whole(source, reader, shape)
        if not misleads_seeking(container, reader):
            return source
        if not _is_cut(container, reader):
            logger.debug("Remuxing %s, since seeking in it returns the wrong frames.", describe(source))
            with contextlib.suppress(ValueError, av.FFmpegError):  # for example, MP4 does not support the codec
                return _copy(source, _remux)
        logger.debug("Transcoding %s, which has hidden frames or cannot be remuxed.", describe(source))
        return _copy(source, _transcode)


def in_common_codec(source: str | bytes) -> str | None:
    """Returns the path of an H.264 copy, for a reader that has failed on `source`.

    Returns None if `source` is already in H.264, since the codec then cannot be the cause of the failure.
    """
    with blaming_the_file(source), open_video(source) as container:
        if container.streams.video[0].codec_context.name == "h264":
            return None
        logger.debug("Transcoding %s, since the host may not support its codec.", describe(source))
        return _copy(source, _transcode)


def beginning_of(source: str | bytes, seconds: float) -> bytes:
    """Returns a video file that has only the first `seconds` of `source`, in the original encoding if MP4 allows it."""
    with blaming_the_file(source):
        try:
            copy = _copy(source, partial(_remux, seconds=seconds))
        except (ValueError, av.FFmpegError):
            copy = _copy(source, partial(_transcode, seconds=seconds))
        return Path(copy).read_bytes()


def _packets(container: InputContainer, streams: list[Stream], seconds: float) -> Iterator[av.Packet]:
    """Yields the packets of `streams` until a packet is more than `seconds` after the start of the first stream."""
    end = start_seconds(streams[0]) + seconds
    return itertools.takewhile(lambda each: not each.dts or each.dts * each.time_base <= end, container.demux(streams))


def _copy(source: str | bytes, write: Callable[[BinaryIO, str | bytes], None]) -> ScratchPath:
    path = ScratchPath()
    path.label = describe(source)
    write(path.file, source)
    return path


def misleads_seeking(container: InputContainer, reader: FrameReader) -> bool:
    """Returns whether seeking by frame number can return the wrong frames.

    This is the case for TS, MPG and WMV files, for fragmented MP4 files, and for files that were cut by stream copy.
    """
    is_fragmented = "mp4" in container.format.name and container.streams.video[0].frames < len(reader.times)
    return is_fragmented or container.format.name in _UNINDEXED or _is_cut(container, reader)


def _is_cut(container: InputContainer, reader: FrameReader) -> bool:
    """Returns whether an edit list hides enough frames to matter, as it does after a cut by stream copy."""
    return bool(reader.hidden > _MOST_HIDDEN_SECONDS * frame_rate(container.streams.video[0]))


def _remux(out: BinaryIO, source: str | bytes, seconds: float = math.inf) -> None:
    """Copies the packets unchanged into an MP4, with the first frame at time 0."""
    with open_video(source) as container, av.open(out, "w", format="mp4") as copy:
        streams = [container.streams.video[0], *container.streams.audio[:1]]
        copies = {stream.index: add_stream_like(copy, stream) for stream in streams}
        start = start_seconds(streams[0])
        for packet in _packets(container, streams, seconds):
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
    """Adds a stream to `container` that accepts the packets of `stream` unchanged, and returns the new stream."""
    if hasattr(container, "add_stream_from_template"):
        return container.add_stream_from_template(stream)
    return container.add_stream(template=stream)  # before PyAV 14


def _transcode(out: BinaryIO, source: str | bytes, seconds: float = math.inf) -> None:
    """Re-encodes a video in nearly lossless H.264, and keeps its audio and its rotation.

    Re-encoding is the only way to remove hidden frames, since the visible frames depend on them.
    """
    rotation = 0
    with open_video(source) as container, av.open(out, "w", format="mov") as copy:
        video = container.streams.video[0]
        stream = copy.add_stream("libx264", frame_rate(video), options=_NEARLY_LOSSLESS)
        stream.width, stream.height = video.width, video.height
        stream.thread_count = 1
        stream.pix_fmt = "yuv444p" if video.width % 2 or video.height % 2 else "yuv420p"  # yuv420p needs even sides
        tracks = container.streams.audio[:1]
        # Mono float samples are the only raw format that all the audio readers of ms-swift read correctly.
        audio = copy.add_stream("pcm_f32le", tracks[0].rate, layout="mono") if tracks else None
        numbers = itertools.count()
        for packet in _packets(container, [video, *tracks], seconds):
            for frame in packet.decode():
                if audio and packet.stream.type == "audio":
                    frame.pts = None
                    copy.mux(audio.encode(frame))
                else:
                    if not rotation:
                        rotation = rotation_of(container, frame)
                    frame.pts, frame.time_base = next(numbers), 1 / frame_rate(video)
                    copy.mux(stream.encode(frame))
        copy.mux([*stream.encode(), *(audio.encode() if audio else ())])
    out.flush()
    if rotation:
        set_rotation(out, rotation)
