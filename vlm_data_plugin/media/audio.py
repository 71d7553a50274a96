"""Measures audio without decoding it, and writes WAV files of silence, of samples or of an audio track."""

import io
import wave
from contextlib import suppress

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import ArrayLike

from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.media.video_reader import cut_off, open_video
from vlm_data_plugin.types import MediaSource

_RATE = 16_000  # samples per second; the hosts also assume this rate for an array of samples
_SAMPLE_BYTES = 2
_MISSING_SECONDS = 1.0  # how much a header may overstate the length
_NOTICEABLE_DELAY = 0.1  # in seconds
_HEAD_BYTES = 2**16
_UNKNOWN_SIZE = 2**31 - 2**16  # a WAV file that was written to a pipe states a size above this


def audio_seconds(source: MediaSource) -> float | None:
    """Returns the length of the first audio track in seconds, or 0 if the file has no audio track.

    Returns None if PyAV cannot read the file, since the host may still be able to read it.

    Raises:
        BadRow: If the file ends well before the length that its header states.
    """
    if not isinstance(source, str | bytes):
        return float(max(source.shape, default=0) / _RATE)
    with blaming_the_file(source), suppress(av.InvalidDataError, av.EOFError), open_video(source) as container:
        if not container.streams.audio:
            return 0
        stream = container.streams.audio[0]
        ticks = sum(packet.duration or 0 for packet in container.demux(stream) if not packet.is_discard)
        seconds = float(ticks * stream.time_base)
        if not container.streams.video and _stated_seconds(source, container) > seconds + _MISSING_SECONDS:
            raise cut_off(source)
        return seconds
    return None


def _stated_seconds(source: str | bytes, container: InputContainer) -> float:
    """Returns the length that the header states, or 0 if FFmpeg would only guess the length from the file size."""
    stream, name = container.streams.audio[0], container.format.name
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if name == "wav":
        size = int.from_bytes(head.partition(b"data")[2][:4], "little")
        is_stated = head.startswith(b"RIFF") and size < _UNKNOWN_SIZE and stream.bit_rate
        return float(8 * size / stream.bit_rate) if is_stated else 0
    is_stated = name == "flac" or "mp4" in name or (name == "mp3" and (b"Xing\0" in head or b"Info\0" in head))
    return float((stream.duration or 0) * stream.time_base) if is_stated else 0


def audio_delay(video: str | bytes) -> float:
    """Returns how many seconds a video's audio starts after its first frame, or 0 if the delay is not noticeable."""
    with blaming_the_file(video), open_video(video) as container:
        starts = [
            (each.start_time or 0) * each.time_base
            for each in (*container.streams.audio[:1], container.streams.video[0])
        ]
    delay = float(starts[0] - starts[-1])
    return delay if delay > _NOTICEABLE_DELAY else 0


def silence(seconds: int) -> bytes:
    """Returns the content of a WAV file with `seconds` of silence."""
    return wav_of(np.zeros(seconds * _RATE), _RATE)


def wav_of(samples: ArrayLike, rate: int) -> bytes:
    """Returns the content of a mono WAV file. `samples` range from -1 to 1, and `rate` is in samples per second."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(1)
        writer.setsampwidth(_SAMPLE_BYTES)
        writer.setframerate(rate)
        writer.writeframes((np.asarray(samples) * 2**15).round().clip(-(2**15), 2**15 - 1).astype("<i2").tobytes())
    return file.getvalue()


def decoded_to_wav(source: str | bytes) -> bytes:
    """Decodes the first audio track, and returns it as a mono WAV file, which every audio reader reads correctly."""
    with blaming_the_file(source), open_video(source) as container:
        track = container.streams.audio[0]
        file = io.BytesIO()
        with av.open(file, "w", format="wav") as copy:
            stream = copy.add_stream("pcm_s16le", track.rate, layout="mono")
            for frame in container.decode(track):
                frame.pts = None
                copy.mux(stream.encode(frame))
            copy.mux(stream.encode())
        return file.getvalue()
