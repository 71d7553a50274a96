"""Has a template read the audio that belongs to a row, whatever copy of a video it was given for the frames."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from vlm_data_plugin.hosts.api import Media, MediaSource, Row, as_path, with_float_samples
from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.versions import Template
from vlm_data_plugin.hosts.swift.videos import SEGMENT


@contextmanager
def reading_true_audio(template: Template, row: Row, opened_videos: list[MediaSource]) -> Iterator[None]:
    """Patches `load_audio` in the modules of the template, which have imported that function by name."""
    pairs = zip(opened_videos, row.of_kind("video"), strict=True)
    videos = {path: video for path, video in pairs if video.is_video_file and not video.blank}
    modules = (
        {sys.modules[base.__module__] for base in type(template).__mro__} if videos or row.of_kind("audio") else ()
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
    video = videos.get(audio) if isinstance(audio, str) else None
    source = video.source if video else audio
    if os.environ.get("SWIFT_AUDIO_LOAD_BACKEND") == "soundfile_pyav" and isinstance(source, str | bytes):
        source = with_float_samples(source)  # that backend would take whole numbers for floats, and join the channels
    path = as_path(source)
    samples = stock(path, sampling_rate, **options)
    if not video or options.get("return_sr"):
        return samples
    start, end = (settings.get(name) for name in SEGMENT)
    return samples[..., round((start or 0) * sampling_rate) : None if end is None else round(end * sampling_rate)]
