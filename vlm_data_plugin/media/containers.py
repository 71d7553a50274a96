"""Plain copies of videos, for readers that seek by frame number, and so take the wrong frames from some containers.

A copy keeps the sound, which some models hear.
"""

import contextlib
import itertools
from typing import Any, BinaryIO

import av

from vlm_data_plugin.media.faults import decoding
from vlm_data_plugin.media.frames import FrameReader, frame_rate, open_clip
from vlm_data_plugin.media.item import Shape
from vlm_data_plugin.media.video import require_whole, rotation_of, set_rotation
from vlm_data_plugin.scratch import ScratchPath

_UNINDEXED = ("asf", "mpeg", "mpegts")
_MOST_HIDDEN_SECONDS = 0.2  # less shifts no frame by enough to be worth encoding it again
_NEARLY_LOSSLESS = {"preset": "ultrafast", "crf": "10"}


def seekable(source: str | bytes, shape: Shape) -> str | bytes:
    """`source` itself where that will do. Raises if its tail is missing."""
    with decoding(source), open_clip(source) as container:
        reader = FrameReader(source, container)
        require_whole(source, reader, shape)
        if not misleads_seeking(container, reader):
            return source
        if not _is_cut(container, reader):
            with contextlib.suppress(ValueError, av.FFmpegError):  # such as for a codec that MP4 does not take
                _remux((path := ScratchPath()).file, source)
                return path
        _transcode((path := ScratchPath()).file, source)
        return path


def misleads_seeking(container: Any, reader: FrameReader) -> bool:
    """Whether it is TS, MPG, WMV, fragmented or cut by stream copy."""
    is_fragmented = "mp4" in container.format.name and container.streams.video[0].frames < len(reader.times)
    return is_fragmented or container.format.name in _UNINDEXED or _is_cut(container, reader)


def _is_cut(container: Any, reader: FrameReader) -> bool:
    return bool(reader.hidden > _MOST_HIDDEN_SECONDS * frame_rate(container.streams.video[0]))


def _remux(out: BinaryIO, source: str | bytes) -> None:
    with open_clip(source) as container, av.open(out, "w", format="mp4") as copy:
        streams = [container.streams.video[0], *container.streams.audio[:1]]
        copies = {stream.index: copy.add_stream_from_template(stream) for stream in streams}
        start = (streams[0].start_time or 0) * streams[0].time_base
        for packet in container.demux(streams):
            if packet.size:
                shift = round(start / packet.time_base)
                packet.pts, packet.dts = (time if time is None else time - shift for time in (packet.pts, packet.dts))
                packet.stream = copies[packet.stream.index]
                copy.mux(packet)
    out.flush()


def _transcode(out: BinaryIO, source: str | bytes) -> None:
    """Hidden frames can be left out only this way, since those that are shown depend on them."""
    rotation = 0
    with open_clip(source) as container, av.open(out, "w", format="mov") as copy:
        video = container.streams.video[0]
        stream: Any = copy.add_stream("libx264", frame_rate(video), _NEARLY_LOSSLESS)
        stream.width, stream.height, stream.thread_count = video.width, video.height, 1
        stream.pix_fmt = "yuv444p" if video.width % 2 or video.height % 2 else "yuv420p"
        sounds = container.streams.audio[:1]
        sound, numbers = copy.add_stream("pcm_s16le", sounds[0].rate) if sounds else None, itertools.count()
        for packet in container.demux([video, *sounds]):
            for frame in packet.decode():
                if sound and packet.stream.type == "audio":
                    frame.pts = None
                    copy.mux(sound.encode(frame))
                else:
                    rotation = rotation or rotation_of(container, frame)
                    frame.pts, frame.time_base = next(numbers), 1 / frame_rate(video)
                    copy.mux(stream.encode(frame))
        copy.mux(stream.encode())
    out.flush()
    if rotation:
        set_rotation(out, rotation)
