"""Reads a video's shape from its header, and decodes selected frames with as few other frames as the codec allows.

Reading packets is cheap, and decoding them is expensive. So the reader lists all packets, which needs neither a seek
index nor a constant frame rate, and decodes only the packets that a wanted frame depends on. In any doubtful case, the
reader falls back to a plain full decode.
"""

import bisect
import contextlib
import io
import itertools
import math
import re
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.log import logger
from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.types import Shape, describe

NumberedFrame = tuple[int, av.VideoFrame]

_PLAIN_CODECS = {"h264", "hevc", "vp9", "mjpeg", "png", "rawvideo"}  # codecs with one packet per frame
_INTRA = 1  # the `pict_type` of a frame that depends on no other
_DEFAULT_RATE = 25  # as in FFmpeg
_ROUNDING_FRAMES = 2  # how much a header's frame count and its duration may disagree
_MOST_HELD_BYTES = 64 * 2**20  # the limit on packets held in memory; later packets are read a second time

# Headers often overstate the length by a few frames, so this much may be missing.
_MISSING_FRAMES = 30
_MISSING_TAIL_SECONDS = 1.0


def open_video(source: str | bytes) -> InputContainer:
    """Opens a video or audio file with PyAV, from its path or its content."""
    return av.open(io.BytesIO(source) if isinstance(source, bytes) else source, "r")


def probe_video(source: str | bytes) -> Shape:
    """Returns the shape of a video from its header, or from the packets' timestamps if the header has no usable length.

    Raises:
        BadRow: If the file cannot be read or has no video stream.
    """
    with blaming_the_file(source), open_video(source) as container:
        if not container.streams.video:
            raise BadRow(Reason.UNDECODABLE_MEDIA, f"{describe(source)} has no video stream.", describe(source))
        stream = container.streams.video[0]
        rate = float(frame_rate(stream))
        seconds = _stated_seconds(container, stream)
        frames = (
            stream.frames if has_reliable_frame_count(stream, starts_hidden=False) else max(1, round(seconds * rate))
        )
        # A live recording states no length. If the first frame starts late, the length that Matroska states may or may
        # not include that delay.
        starts_late = not stream.duration and start_seconds(stream) > _MISSING_TAIL_SECONDS / 2
        if not seconds or starts_late:
            times = FrameReader(source, container).times
            if times:
                frames, seconds = len(times), times[-1] + 1 / rate
        width, height = stream.codec_context.width, stream.codec_context.height
        return Shape(width, height, frames, max(seconds - 1 / rate, 0), has_audio=bool(container.streams.audio))


def _stated_seconds(container: InputContainer, stream: VideoStream) -> float:
    """Returns the length that the header states, or 0 if it states none.

    The container's length is the last choice, since it also covers the audio, which may be longer than the video.
    """
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    tagged = _tagged_seconds(stream)
    if tagged:
        return tagged
    return float((container.duration or 0) / av.time_base)


def _tagged_seconds(stream: VideoStream) -> float:
    """Returns the length in the stream's DURATION tag, where Matroska stores it, or 0 if there is no such tag."""
    tag = re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", ""))
    if not tag:
        return 0
    hours, minutes, seconds = tag.groups()
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds)


def start_seconds(stream: VideoStream) -> Fraction:
    """Returns the time of the stream's first frame."""
    start: Fraction = (stream.start_time or 0) * stream.time_base
    return start


def frame_rate(stream: VideoStream) -> Fraction | int:
    """Returns the average frame rate, or else FFmpeg's guess, or else FFmpeg's default."""
    rate: Fraction | None = stream.average_rate or stream.guessed_rate
    return rate if rate else _DEFAULT_RATE


def has_reliable_frame_count(stream: VideoStream, starts_hidden: bool) -> bool:
    """Returns whether the header's frame count can be trusted to be the number of frames that a decoder returns.

    TS, WMV, MPG and Matroska headers have no frame count. The count of a fragmented MP4 covers only one fragment. The
    count of a file that was cut by stream copy includes frames before the cut, which an edit list hides.

    Args:
        stream: The video stream.
        starts_hidden: Whether an edit list hides the first frame.
    """
    if starts_hidden or not (stream.frames and stream.duration and stream.average_rate):
        return False
    expected = stream.duration * stream.time_base * stream.average_rate
    return bool(abs(stream.frames - expected) <= _ROUNDING_FRAMES)


def starts_hidden(stream: VideoStream) -> bool:
    """Returns whether an edit list hides the first frame. The stream must be newly opened. One packet is consumed."""
    return any(packet.is_discard for packet in itertools.islice(_packets(stream.container), 1))


def is_plain_mp4(container: InputContainer) -> bool:
    """Returns whether the video is an MP4 with a reliable frame count, no hidden frames, and an intact last packet.

    Only the first packet and the last group of pictures (GOP) are read. The container must be newly opened, and cannot
    be used for reading afterwards.
    """
    stream = container.streams.video[0]
    if "mp4" not in container.format.name or not has_reliable_frame_count(stream, starts_hidden(stream)):
        return False
    end = (stream.start_time or 0) + stream.duration
    try:
        container.seek(end, stream=stream)
        tail = [_PacketFacts.of(packet) for packet in _packets(container)]
    except av.FFmpegError:
        return False
    if not tail or any(packet.is_hidden or packet.is_corrupt or packet.pts is None for packet in tail):
        return False
    frames_short = (end - max(packet.pts for packet in tail)) * stream.time_base * stream.average_rate
    return bool(abs(frames_short - 1) < 0.5)  # the last frame lasts until the end


def cut_off(source: str | bytes) -> BadRow:
    """Returns the error for a file that ends before the length that its header states."""
    name = describe(source)
    return BadRow(Reason.TRUNCATED_MEDIA, f"{name} is cut off or damaged before the end that its header states.", name)


class SkimmingFailed(Exception):
    """`FrameReader.skim` cannot be trusted: the video is damaged, or the decoded frames do not match the packets."""


class _PacketFacts(NamedTuple):
    pts: int  # None in a stream without timestamps
    is_key: bool
    is_hidden: bool  # whether an edit list hides the frame
    is_corrupt: bool
    duration: int

    @classmethod
    def of(cls, packet: av.Packet) -> "_PacketFacts":
        return cls(packet.pts, packet.is_keyframe, packet.is_discard, packet.is_corrupt, packet.duration or 0)


class FrameReader:
    """Reads selected frames of the first video stream. Their numbers and pixels are the same as in a full decode.

    Creating a reader reads every packet, but decodes nothing.

    Attributes:
        times: The time of each visible frame, in seconds from the first frame.
        hidden: The number of frames that an edit list hides.
        last_frame_seconds: How long the last frame is shown.
    """

    def __init__(self, source: str | bytes, container: InputContainer, may_skip: bool = True) -> None:
        """Lists the packets of a video.

        Args:
            source: The path or the content of the video.
            container: `source`, newly opened. Opening a video costs as much as decoding ten frames, so the caller
                passes the container that it already has.
            may_skip: Whether `read` may skip packets. If False, `read` always decodes from the start.
        """
        self._source = source
        self._stream = container.streams.video[0]
        packets, self._held = _list_packets(container)
        # A packet's "index" is its position in decoding order. The next two lists are in that order.
        self._stamps = [packet.pts for packet in packets]
        self._key_indices = [index for index, packet in enumerate(packets) if packet.is_key]
        self._shown = [packet.pts for packet in packets if not packet.is_hidden]  # indexed by frame number, once sorted
        self._starts_hidden = bool(packets) and packets[0].is_hidden
        self.hidden = len(packets) - len(self._shown)

        codec = self._stream.codec_context.name
        time_base = float(self._stream.time_base)
        is_timed = None not in self._stamps and len(set(self._stamps)) == len(packets)
        if is_timed:
            self._shown.sort()
            self.times = [(pts - self._shown[0]) * time_base for pts in self._shown]
        else:
            interval = 1 / float(frame_rate(self._stream))
            self.times = [number * interval for number in range(len(self._shown))]

        # A GIF may show its last frame for a long time.
        self.last_frame_seconds = packets[-1].duration * time_base if packets else 0
        starts_with_key = bool(packets) and packets[0].is_key
        is_whole = starts_with_key and not any(packet.is_hidden or packet.is_corrupt for packet in packets)
        self._can_skip = (
            may_skip and is_timed and is_whole and codec in _PLAIN_CODECS and self._stamps[0] == self._shown[0]
        )

    def agrees_with_header(self) -> bool:
        """Returns whether the header's length can be used. If it cannot, only `times` has the true length.

        Returns True for a file that is only missing its end. Such a file fails later, when its frames are read.
        """
        stream = self._stream
        if has_reliable_frame_count(stream, self._starts_hidden):
            return True
        return bool(stream.duration and stream.frames >= len(self.times) and not self.hidden)

    def has_closed_groups(self) -> bool:
        """Returns whether the video is intact, and decoding can start at any key frame (every GOP is closed).

        If so, all readers that seek return the same frames.
        """
        return self._can_skip and self._clean_starts() == self._key_indices

    def read_all(self, numbers: Iterable[int]) -> Iterator[NumberedFrame]:
        """Yields frames like `read`, but repeats the last decoded frame if a few frames are missing at the end.

        Raises:
            BadRow: If more than a few frames are missing.
        """
        wanted = set(numbers)
        last = len(self.times) - 1
        frame = None
        with contextlib.suppress(av.InvalidDataError):
            for number, frame in self.read({min(number, last) for number in wanted}):
                if number in wanted:
                    wanted.remove(number)
                    yield number, frame
        if not wanted:
            return
        if frame is None or min(wanted) < last - _MISSING_FRAMES or max(wanted) > last + _MISSING_FRAMES:
            raise cut_off(self._source)
        for number in sorted(wanted):
            yield number, frame

    def read(self, numbers: Iterable[int]) -> Iterator[NumberedFrame]:
        """Yields each wanted frame with its number, in ascending order. Numbers past the end are ignored."""
        wanted = sorted(set(numbers), reverse=True)  # the next frame to yield is at the end of the list
        if self._can_skip:
            wanted = [number for number in wanted if number < len(self._shown)]
            with contextlib.suppress(av.FFmpegError, SkimmingFailed):
                for _, frame in self.skim(wanted):
                    yield wanted.pop(), frame
            if wanted:
                logger.debug("Skipping frames failed in %s, so it is decoded in full.", describe(self._source))
        if wanted:
            with open_video(self._source) as container:
                for number, frame in enumerate(container.decode(video=0)):
                    if number == wanted[-1]:
                        yield wanted.pop(), frame
                    if not wanted:
                        return

    def skim(self, numbers: Iterable[int]) -> Iterator[NumberedFrame]:
        """Yields frames like `read`, but decodes only from a key frame to the last wanted frame that follows it.

        Raises:
            SkimmingFailed: If the frames might differ from the frames of a full decode.
        """
        wanted = sorted(set(numbers), reverse=True)
        stamps = {self._shown[number] for number in wanted}
        runs = self._runs_for(stamps)
        decoder = self._stream.codec_context
        decoder.thread_count = 1
        start, last = 0, -1
        for index, packet in enumerate(self._packets_again()):
            if index in runs:
                start, last = index, runs.pop(index)
            if index > last:
                continue
            # An unwanted frame is decoded only if other frames refer to it.
            decoder.skip_frame = "DEFAULT" if packet.pts in stamps or index == start else "NONREF"
            frames = decoder.decode(packet)
            if index == last:
                frames += decoder.decode(None)  # flush the frames that the decoder has buffered
            for frame in frames:
                # A key frame that is not an intra frame only starts a gradual refresh, so its picture is incomplete.
                is_refreshing = frame.pts == self._stamps[start] and frame.pict_type != _INTRA
                if is_refreshing or frame.is_corrupt:
                    raise SkimmingFailed
                if frame.pts in stamps:
                    if not wanted or frame.pts != self._shown[wanted[-1]]:
                        raise SkimmingFailed
                    yield wanted.pop(), frame
            if index == last:
                decoder.flush_buffers()
                if not runs:
                    break
        if wanted:
            raise SkimmingFailed

    def _runs_for(self, stamps: set[int]) -> dict[int, int]:
        """Returns the runs of packets to decode for the frames at `stamps`, as a map from first index to last index."""
        starts = self._clean_starts()
        runs = {}
        for index, pts in enumerate(self._stamps):
            if pts in stamps:
                start = starts[bisect.bisect_right(starts, index) - 1]
                runs[start] = index
        return runs

    def _packets_again(self) -> Iterator[av.Packet]:
        """Yields all packets: first the packets held in memory, and then the rest, which are read again."""
        yield from self._held
        if len(self._held) < len(self._stamps):
            with open_video(self._source) as container:
                yield from itertools.islice(_packets(container), len(self._held), None)

    def _clean_starts(self) -> list[int]:
        """Returns the indices of the key frames at which decoding can start, as no frame is reordered across them.

        The key frame of an open GOP is left out, because that GOP depends on the GOP before it.
        """
        return [index for index in self._key_indices if self._shown[index] == self._stamps[index]]


def _list_packets(container: InputContainer) -> tuple[list[_PacketFacts], list[av.Packet]]:
    """Returns the facts of all packets up to any damage, and as many of the first packets as may be held in memory."""
    facts, held, size = [], [], 0
    with contextlib.suppress(av.InvalidDataError):
        for packet in _packets(container):
            facts.append(_PacketFacts.of(packet))
            size += packet.size
            if size <= _MOST_HELD_BYTES:
                held.append(packet)
    return facts, held


def _packets(container: InputContainer) -> Iterator[av.Packet]:
    """Returns the video packets, without the empty packet that PyAV adds at the end."""
    return (packet for packet in container.demux(video=0) if packet.size)


def key_frames(source: str | bytes, shape: Shape, count: int) -> Iterator[Image.Image]:
    """Yields the key frame before each of `count` evenly spaced times in the span of `shape`, upright and only once.

    Key frames are used because they decode without any other frame, and video encoders put a key frame at each scene
    change.
    """
    with blaming_the_file(source), open_video(source) as container:
        stream, seen = container.streams.video[0], set()
        for part in range(count):
            time = start_seconds(stream) + shape.start + shape.seconds * part / max(count - 1, 1)
            if part:
                with contextlib.suppress(av.FFmpegError):  # if seeking fails, the next frame is used instead
                    container.seek(int(time / stream.time_base), stream=stream)
            frame = next(container.decode(stream), None)
            if frame is not None and frame.pts not in seen:
                seen.add(frame.pts)
                yield Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(
                    rotation_of(container, frame), expand=True
                )


def rotation_of(container: InputContainer, frame: av.VideoFrame) -> int:
    """Returns the counterclockwise rotation of a frame, in degrees.

    Like decord, this reads the display matrix of an MP4, and the `rotate` tag of any other file.
    """
    if "mp4" in container.format.name:
        return int(frame.rotation) if hasattr(frame, "rotation") else _rotation_in_side_data(frame)
    tags = {name.lower(): value for name, value in container.streams.video[0].metadata.items()}
    return -int(tags["rotate"]) if tags.get("rotate") in ("90", "180", "270") else 0


def _rotation_in_side_data(frame: av.VideoFrame) -> int:
    """Computes the value of `frame.rotation`, which PyAV lacks before version 14.1."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 0
    cosine, minus_sine = struct.unpack_from("=2i", bytes(matrix))
    return round(-math.degrees(math.atan2(minus_sine, cosine)))


def require_whole(source: str | bytes, reader: FrameReader, shape: Shape) -> None:
    """Raises BadRow if the frames end well before the end of the time span in `shape`."""
    tolerance = max(_MISSING_TAIL_SECONDS, reader.last_frame_seconds)
    if not reader.times or shape.start + shape.seconds - reader.times[-1] > tolerance:
        raise cut_off(source)
