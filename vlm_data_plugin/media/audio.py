"""Measures audio without decoding it, and writes the WAV files that stand in for it."""

import io
import wave
from contextlib import suppress

import av

from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.media.video_reader import open_video
from vlm_data_plugin.types import MediaSource

_RATE = 16_000  # which is also what the hosts assume for an array of samples
_SAMPLE_BYTES = 2
_SOUNDFILE_FORMATS = ("aiff", "flac", "mp3", "ogg", "wav")


def audio_seconds(source: MediaSource) -> float | None:
    """Returns the length of the first audio track, or None for a file that only the host may be able to read."""
    if not isinstance(source, str | bytes):
        return float(max(source.shape, default=0) / _RATE)
    with blaming_the_file(source), suppress(av.InvalidDataError, av.EOFError), open_video(source) as container:
        if not container.streams.audio:
            return 0
        # Headers lie: that of a streamed WAV file states no length, and that of an MP3 file is a guess.
        stream = container.streams.audio[0]
        ticks = sum(packet.duration or 0 for packet in container.demux(stream) if not packet.is_discard)
        return float(ticks * stream.time_base)
    return None


def silence(seconds: int) -> bytes:
    """Returns a WAV file."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setnchannels(1)
        sound.setsampwidth(_SAMPLE_BYTES)
        sound.setframerate(_RATE)
        sound.writeframes(bytes(seconds * _RATE * _SAMPLE_BYTES))
    return file.getvalue()


def with_float_samples(source: str | bytes) -> str | bytes:
    """Returns `source` if it is a plain audio file or decodes to planar floats, and else a WAV copy."""
    with blaming_the_file(source), open_video(source) as container:
        track = container.streams.audio[0]
        if container.format.name in _SOUNDFILE_FORMATS or track.format.name == "fltp":
            return source
        file = io.BytesIO()
        with av.open(file, "w", format="wav") as copy:
            stream = copy.add_stream("pcm_s16le", track.rate, layout="mono")
            for frame in container.decode(track):
                frame.pts = None
                copy.mux(stream.encode(frame))
            copy.mux(stream.encode())
        return file.getvalue()
