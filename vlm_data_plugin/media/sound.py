"""What it takes to estimate the tokens of a sound without decoding it."""

import io
import wave

import av

from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.types import MediaSource

_RATE = 16_000
_SAMPLE_BYTES = 2


def stated_seconds(source: MediaSource) -> float:
    """From the header. 0 if that has no length, or if it is no file."""
    if not isinstance(source, str | bytes):
        return 0
    with blaming_the_file(source), av.open(io.BytesIO(source) if isinstance(source, bytes) else source) as container:
        return float((container.duration or 0) / av.time_base)


def silence(seconds: int) -> bytes:
    """As a WAV file."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setnchannels(1)
        sound.setsampwidth(_SAMPLE_BYTES)
        sound.setframerate(_RATE)
        sound.writeframes(bytes(seconds * _RATE * _SAMPLE_BYTES))
    return file.getvalue()
