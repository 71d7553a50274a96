"""Decodes chosen frames of a clip, and as few of the others as the codec allows.

Reading packets is cheap and decoding them is not. So all packets are listed, which needs no seek index and no
steady frame rate, and only those that lead to a wanted frame are decoded. Any doubt ends in a plain full decode.
"""

import bisect
import contextlib
import io
import itertools
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import av

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.media.faults import decoding
from vlm_data_plugin.types import Shape, describe

# One packet is one frame in these.
_PLAIN_CODECS = {"h264", "hevc", "vp9", "mjpeg", "png", "rawvideo"}
_INTRA = 1
_MISSING_FRAMES = 30
_ROUNDING_FRAMES = 2
_MOST_HELD_BYTES = 64 * 2**20
_MISSING_TAIL_SECONDS = 1.0  # headers often overstate the length by a few frames


def open_video(source: str | bytes) -> Any:
    return av.open(io.BytesIO(source) if isinstance(source, bytes) else source, "r")


def frame_rate(stream: Any) -> Any:
    """A fraction, as PyAV gives it."""
    return stream.average_rate or stream.guessed_rate or 25


def states_its_frames(stream: Any, starts_hidden: bool) -> bool:
    """Whether the header's count can be taken for the frames that a decoder gives.

    TS, WMV, MPG and Matroska have none. That of a fragmented MP4 covers one fragment, and that of a file cut by
    stream copy takes in frames before the cut, which an edit list hides.
    """
    if starts_hidden or not (stream.frames and stream.duration and stream.average_rate):
        return False
    return bool(abs(stream.frames - stream.duration * stream.time_base * stream.average_rate) <= _ROUNDING_FRAMES)


def starts_hidden(stream: Any) -> bool:
    """It reads a packet of a freshly opened stream."""
    return any(packet.is_discard for packet in itertools.islice(_packets(stream.container), 1))


def cut_off(source: str | bytes) -> BadRow:
    name = describe(source)
    return BadRow(Reason.TRUNCATED_MEDIA, f"{name} is cut off or damaged before the end that its header states.", name)


class FrameReader:
    def __init__(self, source: str | bytes, container: Any, may_skip: bool = True) -> None:
        """`container` is `source`, freshly opened. Opening costs as much as ten frames, so callers share theirs."""
        self._source = source
        self._stream = stream = container.streams.video[0]
        self._held: list[Any] = []
        packets, size = [], 0
        with contextlib.suppress(av.InvalidDataError):
            for packet in _packets(container):
                packets.append((packet.pts, packet.is_keyframe, packet.is_discard, packet.is_corrupt))
                if (size := size + packet.size) <= _MOST_HELD_BYTES:
                    self._held.append(packet)
        codec, time_base = stream.codec_context.name, float(stream.time_base)
        interval = 1 / float(frame_rate(stream))
        self._stamps = [pts for pts, _, _, _ in packets]  # in the order of decoding
        self._keys = [place for place, (_, is_key, _, _) in enumerate(packets) if is_key]
        self._shown = [pts for pts, _, is_hidden, _ in packets if not is_hidden]
        self._starts_hidden = any(is_hidden for _, _, is_hidden, _ in packets[:1])
        self.hidden = len(packets) - len(self._shown)
        is_timed = None not in self._stamps and len(set(self._stamps)) == len(packets)
        if is_timed:
            self._shown.sort()
            self.times = [(pts - self._shown[0]) * time_base for pts in self._shown]
        else:
            self.times = [number * interval for number in range(len(self._shown))]
        is_whole = self._keys[:1] == [0] and not any(is_hidden or is_corrupt for _, _, is_hidden, is_corrupt in packets)
        self._can_skip = (
            may_skip and is_timed and is_whole and codec in _PLAIN_CODECS and self._stamps[0] == self._shown[0]
        )

    def agrees_with_header(self) -> bool:
        """If not, only `times` tells its length. A file that merely lacks its tail agrees, and fails when read."""
        stream = self._stream
        if states_its_frames(stream, self._starts_hidden):
            return True
        return bool(stream.duration and stream.frames >= len(self.times) and not self.hidden)

    def read_all(self, numbers: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """As `read`, but the last frame stands in for a short tail that is missing. Headers often overstate."""
        wanted, frame, end = set(numbers), None, len(self.times) - 1
        with contextlib.suppress(av.InvalidDataError):
            for number, frame in self.read({min(number, end) for number in wanted}):
                if number in wanted:
                    wanted.remove(number)
                    yield number, frame
        if wanted and (frame is None or min(wanted) < end - _MISSING_FRAMES or max(wanted) > end + _MISSING_FRAMES):
            raise cut_off(self._source)
        yield from ((number, frame) for number in sorted(wanted))

    def read(self, numbers: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Frames by their number in a full decode, in order. Numbers past the end are left out."""
        wanted = sorted(set(numbers), reverse=True)
        if self._can_skip:
            wanted = [number for number in wanted if number < len(self._shown)]
            with contextlib.suppress(av.FFmpegError), contextlib.closing(self._skim(list(wanted))) as frames:
                for frame in frames:
                    if frame.pts != self._shown[wanted[-1]] or frame.is_corrupt:
                        break
                    yield wanted.pop(), frame
        if wanted:
            with open_video(self._source) as container:
                for number, frame in enumerate(container.decode(video=0)):
                    if number == wanted[-1]:
                        yield wanted.pop(), frame
                    if not wanted:
                        return

    def _skim(self, numbers: list[int]) -> Generator[Any, None, None]:
        stamps = {self._shown[number] for number in numbers}
        starts = self._clean_starts()
        ends: dict[int, int] = {}  # for each start, the last packet that is needed before the next
        for place, pts in enumerate(self._stamps):
            if pts in stamps:
                ends[starts[bisect.bisect_right(starts, place) - 1]] = place
        decoder, start, last = self._stream.codec_context, 0, -1
        decoder.thread_count = 1
        for place, packet in enumerate(self._packets_again()):
            if place in ends:
                start, last = place, ends.pop(place)
            if place > last:
                continue
            decoder.skip_frame = "DEFAULT" if packet.pts in stamps or place == start else "NONREF"
            for frame in decoder.decode(packet) + (decoder.decode(None) if place == last else []):
                if frame.pts == self._stamps[start] and frame.pict_type != _INTRA:
                    return  # a gradual refresh, whose first frames are not whole
                if frame.pts in stamps:
                    yield frame
            if place == last:
                decoder.flush_buffers()
                if not ends:
                    return

    def _packets_again(self) -> Iterator[Any]:
        yield from self._held
        if len(self._held) < len(self._stamps):
            with open_video(self._source) as container:
                yield from itertools.islice(_packets(container), len(self._held), None)

    def _clean_starts(self) -> list[int]:
        """Key frames that no frame is reordered across. Those of an open GOP need the group before them."""
        return [place for place in self._keys if self._shown[place] == self._stamps[place]]


def _packets(container: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(video=0) if packet.size)


def probe_video(source: str | bytes) -> Shape:
    with decoding(source), open_video(source) as container:
        if not container.streams.video:
            raise BadRow(Reason.UNDECODABLE_MEDIA, f"{describe(source)} has no video stream.", describe(source))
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


def rotation_of(container: Any, frame: Any) -> int:
    """Anticlockwise, as decord finds it: from the display matrix of an MP4, and from a tag in any other file."""
    if "mp4" in container.format.name:
        return int(frame.rotation)
    tags = {name.lower(): value for name, value in container.streams.video[0].metadata.items()}
    return -int(tags["rotate"]) if tags.get("rotate") in ("90", "180", "270") else 0


def require_whole(source: str | bytes, reader: FrameReader, shape: Shape) -> None:
    if not reader.times or shape.start + shape.seconds - reader.times[-1] > _MISSING_TAIL_SECONDS:
        raise cut_off(source)
