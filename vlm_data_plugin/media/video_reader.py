"""Reads a video: its shape from the header, and chosen frames, decoding as few others as the codec allows.

Reading packets is cheap and decoding them is not. So all packets are listed, which needs no seek index and no
steady frame rate, and only those that lead to a wanted frame are decoded. Any doubt ends in a plain full decode.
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

_PLAIN_CODECS = {"h264", "hevc", "vp9", "mjpeg", "png", "rawvideo"}  # one packet is one frame in these
_INTRA = 1  # the `pict_type` of a frame that depends on no other
_DEFAULT_RATE = 25  # as in FFmpeg
_ROUNDING_FRAMES = 2  # by which a header's count and its duration may disagree
_MOST_HELD_BYTES = 64 * 2**20  # of packets; the rest are read a second time

# Headers often overstate the length by a few frames, so this much may be missing.
_MISSING_FRAMES = 30
_MISSING_TAIL_SECONDS = 1.0


def open_video(source: str | bytes) -> InputContainer:
    return av.open(io.BytesIO(source) if isinstance(source, bytes) else source, "r")


def probe_video(source: str | bytes) -> Shape:
    """From the header, or from the times of the packets where that has no usable length."""
    with blaming_the_file(source), open_video(source) as container:
        if not container.streams.video:
            raise BadRow(Reason.UNDECODABLE_MEDIA, f"{describe(source)} has no video stream.", describe(source))
        stream = container.streams.video[0]
        rate = float(frame_rate(stream))
        seconds = _stated_seconds(container, stream)
        frames = (
            stream.frames if has_reliable_frame_count(stream, starts_hidden=False) else max(1, round(seconds * rate))
        )
        # A live recording states no length, and Matroska's may or may not count from a late first frame.
        starts_late = not stream.duration and start_seconds(stream) > _MISSING_TAIL_SECONDS / 2
        if not seconds or starts_late:
            times = FrameReader(source, container).times
            if times:
                frames, seconds = len(times), times[-1] + 1 / rate
        width, height = stream.codec_context.width, stream.codec_context.height
        return Shape(width, height, frames, max(seconds - 1 / rate, 0), has_audio=bool(container.streams.audio))


def _stated_seconds(container: InputContainer, stream: VideoStream) -> float:
    """0 if no length is stated. The container's comes last, since it covers the sound too, which may be longer."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    tagged = _tagged_seconds(stream)
    if tagged:
        return tagged
    return float((container.duration or 0) / av.time_base)


def _tagged_seconds(stream: VideoStream) -> float:
    """Matroska keeps a stream's length in a tag."""
    tag = re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", ""))
    if not tag:
        return 0
    hours, minutes, seconds = tag.groups()
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds)


def start_seconds(stream: VideoStream) -> Fraction:
    """The time of its first frame."""
    start: Fraction = (stream.start_time or 0) * stream.time_base
    return start


def frame_rate(stream: VideoStream) -> Fraction | int:
    """The average, or else FFmpeg's guess."""
    rate: Fraction | None = stream.average_rate or stream.guessed_rate
    return rate if rate else _DEFAULT_RATE


def has_reliable_frame_count(stream: VideoStream, starts_hidden: bool) -> bool:
    """Whether the header's count can be taken for the frames that a decoder gives.

    TS, WMV, MPG and Matroska have none. That of a fragmented MP4 covers one fragment, and that of a file cut by
    stream copy takes in frames before the cut, which an edit list hides.
    """
    if starts_hidden or not (stream.frames and stream.duration and stream.average_rate):
        return False
    expected = stream.duration * stream.time_base * stream.average_rate
    return bool(abs(stream.frames - expected) <= _ROUNDING_FRAMES)


def starts_hidden(stream: VideoStream) -> bool:
    """Whether an edit list hides its first frame. The stream must be freshly opened, and a packet is used up."""
    return any(packet.is_discard for packet in itertools.islice(_packets(stream.container), 1))


def is_plain_mp4(container: InputContainer) -> bool:
    """Whether it is an MP4 with a true count, no hidden frames, and its last packet. Only the last group is read.

    The container must be freshly opened, and is used up.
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
    name = describe(source)
    return BadRow(Reason.TRUNCATED_MEDIA, f"{name} is cut off or damaged before the end that its header states.", name)


class SkimmingFailed(Exception):
    """A video is damaged, or its frames do not come as its packets say."""


class _PacketFacts(NamedTuple):
    pts: int  # None in a stream without timestamps
    is_key: bool
    is_hidden: bool  # by an edit list
    is_corrupt: bool
    duration: int

    @classmethod
    def of(cls, packet: av.Packet) -> "_PacketFacts":
        return cls(packet.pts, packet.is_keyframe, packet.is_discard, packet.is_corrupt, packet.duration or 0)


class FrameReader:
    """Gives the very frames that a full decode of the first video stream would, by their numbers in it.

    Making one reads every packet and decodes none. `times` then has the time of each frame that is shown, in seconds
    from the first, and `hidden` is the number of frames that an edit list hides.
    """

    def __init__(self, source: str | bytes, container: InputContainer, may_skip: bool = True) -> None:
        """`container` is `source`, freshly opened. Opening costs as much as ten frames, so callers share theirs."""
        self._source = source
        self._stream = container.streams.video[0]
        packets, self._held = _list_packets(container)
        # A packet's "place" is its number in the order of decoding, which is the order of these two.
        self._stamps = [packet.pts for packet in packets]
        self._key_places = [place for place, packet in enumerate(packets) if packet.is_key]
        self._shown = [packet.pts for packet in packets if not packet.is_hidden]  # by frame number, once sorted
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

        self.last_frame_seconds = packets[-1].duration * time_base if packets else 0  # a GIF may hold it for long
        starts_with_key = bool(packets) and packets[0].is_key
        is_whole = starts_with_key and not any(packet.is_hidden or packet.is_corrupt for packet in packets)
        self._can_skip = (
            may_skip and is_timed and is_whole and codec in _PLAIN_CODECS and self._stamps[0] == self._shown[0]
        )

    def agrees_with_header(self) -> bool:
        """If not, only `times` tells its length. A file that merely lacks its tail agrees, and fails when read."""
        stream = self._stream
        if has_reliable_frame_count(stream, self._starts_hidden):
            return True
        return bool(stream.duration and stream.frames >= len(self.times) and not self.hidden)

    def has_closed_groups(self) -> bool:
        """Whether it is whole, and decoding may start at any key frame. Readers that seek then agree on its frames."""
        return self._can_skip and self._clean_starts() == self._key_places

    def read_all(self, numbers: Iterable[int]) -> Iterator[NumberedFrame]:
        """As `read`, but the last frame stands in for a short tail that is missing. A long one raises BadRow."""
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
        """Frames by their number in a full decode, in order. Numbers past the end are left out."""
        wanted = sorted(set(numbers), reverse=True)  # the next is at the end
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
        """Decodes only from a key frame to the last wanted frame after it. Raises SkimmingFailed when in doubt."""
        wanted = sorted(set(numbers), reverse=True)
        stamps = {self._shown[number] for number in wanted}
        runs = self._runs_for(stamps)
        decoder = self._stream.codec_context
        decoder.thread_count = 1
        start, last = 0, -1
        for place, packet in enumerate(self._packets_again()):
            if place in runs:
                start, last = place, runs.pop(place)
            if place > last:
                continue
            # Of the frames that are not wanted, only those that others refer to are decoded.
            decoder.skip_frame = "DEFAULT" if packet.pts in stamps or place == start else "NONREF"
            frames = decoder.decode(packet)
            if place == last:
                frames += decoder.decode(None)  # those that it was holding back
            for frame in frames:
                is_refreshing = frame.pts == self._stamps[start] and frame.pict_type != _INTRA  # and so is not whole
                if is_refreshing or frame.is_corrupt:
                    raise SkimmingFailed
                if frame.pts in stamps:
                    if not wanted or frame.pts != self._shown[wanted[-1]]:
                        raise SkimmingFailed
                    yield wanted.pop(), frame
            if place == last:
                decoder.flush_buffers()
                if not runs:
                    break
        if wanted:
            raise SkimmingFailed

    def _runs_for(self, stamps: set[int]) -> dict[int, int]:
        """The runs of packets that lead to these frames, as the place of the last by the place of the first."""
        starts = self._clean_starts()
        runs = {}
        for place, pts in enumerate(self._stamps):
            if pts in stamps:
                start = starts[bisect.bisect_right(starts, place) - 1]
                runs[start] = place
        return runs

    def _packets_again(self) -> Iterator[av.Packet]:
        yield from self._held
        if len(self._held) < len(self._stamps):
            with open_video(self._source) as container:
                yield from itertools.islice(_packets(container), len(self._held), None)

    def _clean_starts(self) -> list[int]:
        """Key frames that no frame is reordered across. Those of an open GOP need the group before them."""
        return [place for place in self._key_places if self._shown[place] == self._stamps[place]]


def _list_packets(container: InputContainer) -> tuple[list[_PacketFacts], list[av.Packet]]:
    """The facts of all packets up to any damage, and as many of the first packets as may be held in memory."""
    facts, held, size = [], [], 0
    with contextlib.suppress(av.InvalidDataError):
        for packet in _packets(container):
            facts.append(_PacketFacts.of(packet))
            size += packet.size
            if size <= _MOST_HELD_BYTES:
                held.append(packet)
    return facts, held


def _packets(container: InputContainer) -> Iterator[av.Packet]:
    """Without the empty one that PyAV adds at the end."""
    return (packet for packet in container.demux(video=0) if packet.size)


def key_frames(source: str | bytes, shape: Shape, count: int) -> Iterator[Image.Image]:
    """Yields the key frames before `count` even times of the span of `shape`, each only once and upright.

    They need no other frame decoded, and encoders put one wherever the scene changes.
    """
    with blaming_the_file(source), open_video(source) as container:
        stream, seen = container.streams.video[0], set()
        for part in range(count):
            time = start_seconds(stream) + shape.start + shape.seconds * part / max(count - 1, 1)
            if part:
                with contextlib.suppress(av.FFmpegError):  # where seeking fails, the next frame has to do
                    container.seek(int(time / stream.time_base), stream=stream)
            frame = next(container.decode(stream), None)
            if frame is not None and frame.pts not in seen:
                seen.add(frame.pts)
                yield Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(
                    rotation_of(container, frame), expand=True
                )


def rotation_of(container: InputContainer, frame: av.VideoFrame) -> int:
    """Anticlockwise, as decord finds it: from the display matrix of an MP4, and from a tag in any other file."""
    if "mp4" in container.format.name:
        return int(frame.rotation) if hasattr(frame, "rotation") else _rotation_in_side_data(frame)
    tags = {name.lower(): value for name, value in container.streams.video[0].metadata.items()}
    return -int(tags["rotate"]) if tags.get("rotate") in ("90", "180", "270") else 0


def _rotation_in_side_data(frame: av.VideoFrame) -> int:
    """What `frame.rotation` gives from PyAV 14.1 on."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 0
    cosine, minus_sine = struct.unpack_from("=2i", bytes(matrix))
    return round(-math.degrees(math.atan2(minus_sine, cosine)))


def require_whole(source: str | bytes, reader: FrameReader, shape: Shape) -> None:
    """Raises BadRow if the frames end well before `shape` does."""
    tolerance = max(_MISSING_TAIL_SECONDS, reader.last_frame_seconds)
    if not reader.times or shape.start + shape.seconds - reader.times[-1] > tolerance:
        raise cut_off(source)
