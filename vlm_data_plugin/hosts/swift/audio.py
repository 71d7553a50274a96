"""Makes a template load the correct audio for a row, even if the template was given a copy of the row's video."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.versions import Template
from vlm_data_plugin.hosts.swift.videos import SEGMENT
from vlm_data_plugin.media.audio import audio_delay, audio_seconds, decoded_to_wav
from vlm_data_plugin.media.render import as_path
from vlm_data_plugin.types import Media, MediaSource, Row

_MOST_PADDING_SECONDS = 0.5
_LOUDEST = 8  # the largest plausible amplitude, where 1 is full scale


@contextmanager
def reading_true_audio(template: Template, row: Row, opened_videos: list[MediaSource]) -> Iterator[None]:
    """Patches `load_audio` so that the audio of a video comes from the original file and the row's segment.

    The patch goes on each module that defines one of the template's classes, because those modules import `load_audio`
    by name.

    Args:
        template: The template that is about to encode `row`.
        row: The row with the original media files.
        opened_videos: What the template is given for each video of `row`, in the same order.
    """
    pairs = zip(opened_videos, row.of_kind("video"), strict=True)
    videos = {path: video for path, video in pairs if video.is_video_file and not video.blank}
    modules = (
        {sys.modules[base.__module__] for base in type(template).__mro__}
        if row.of_kind("video") or row.of_kind("audio")
        else ()
    )
    with ExitStack() as patches:
        for module in modules:
            load = partial(_load_audio, videos, row.media_settings)
            patches.enter_context(Patches.LOAD_AUDIO.wrapped(load, on=module))
        yield


def _load_audio(
    videos: Mapping[str, Media],
    settings: Mapping[str, Any],
    stock: Callable[..., Any],
    audio: Any,
    sampling_rate: int,
    **options: Any,
) -> Any:
    """Replaces `load_audio`. `videos` maps each path that the template was given to the row's original video."""
    video = videos.get(audio) if isinstance(audio, str) else None
    source = video.source if video else audio
    if not isinstance(source, str | bytes) or options.get("return_sr") or not options.get("mono", True):
        return stock(audio, sampling_rate, **options)

    def load(file: str | bytes) -> Any:
        path = as_path(file)
        return stock(path, sampling_rate, **options)

    # ms-swift's readers lack some formats, stop early in some MP3 files, and mistake some integer samples for floats.
    # In those cases the file is converted to WAV and loaded again.
    samples: Any = None
    seconds = audio_seconds(source)
    with suppress(Exception) if seconds else nullcontext():
        samples = load(source)
    if seconds and (samples is None or not _is_plausible(samples, sampling_rate, seconds)):
        samples = load(decoded_to_wav(source))
    if not video:
        return samples
    samples = np.pad(samples, (round(audio_delay(source) * sampling_rate), 0))
    start, end = (settings.get(name) for name in SEGMENT)
    return samples[..., round((start or 0) * sampling_rate) : None if end is None else round(end * sampling_rate)]


def _is_plausible(samples: Any, sampling_rate: int, seconds: float) -> bool:
    """Returns whether the samples last about `seconds` and have a normal amplitude."""
    return bool(
        abs(len(samples) / sampling_rate - seconds) < _MOST_PADDING_SECONDS and np.abs(samples).max() < _LOUDEST
    )
