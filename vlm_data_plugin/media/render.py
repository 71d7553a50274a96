"""Media of any kind: what its header says, and what to hand the host for it."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from vlm_data_plugin.media.images import probe_image, render_image
from vlm_data_plugin.media.item import Media, Shape
from vlm_data_plugin.media.video import probe_clip, write_clip
from vlm_data_plugin.scratch import path_of, scratch_file


def probe(media: Media) -> Shape | None:
    """None for what cannot be resized, such as audio."""
    if media.kind == "image":
        return probe_image(media.source)
    if media.kind == "video" and isinstance(media.source, str | bytes):
        return probe_clip(media.source)
    if media.kind == "video" and isinstance(media.source, list) and media.source:
        return probe_image(media.source[0])._replace(frames=len(media.source))
    return None


def render_video(media: Media, files: ExitStack) -> Any:
    """A path or a list of frames. A path to a copy is good until `files` closes."""
    if media.target is None:
        return media.source
    if isinstance(media.source, list):
        return [render_image(replace(media, kind="image", source=frame)) for frame in media.source]
    file = files.enter_context(scratch_file())
    write_clip(file, media.target, None if media.blank else media.source)
    return path_of(file)
