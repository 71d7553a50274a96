"""Media of any kind: what its header says, and what to hand the host for it."""

from dataclasses import replace
from typing import Any

from vlm_data_plugin.media.images import probe_image, render_image
from vlm_data_plugin.media.item import Media, Shape
from vlm_data_plugin.media.video import probe_clip, write_blank_clip, write_thinned_clip
from vlm_data_plugin.scratch import ScratchPath


def probe(media: Media) -> Shape | None:
    """None for what cannot be resized, such as audio."""
    if media.kind == "image":
        return probe_image(media.source)
    if media.kind == "video" and isinstance(media.source, str | bytes):
        return probe_clip(media.source)
    if media.kind == "video" and isinstance(media.source, list) and media.source:
        return probe_image(media.source[0])._replace(frames=len(media.source))
    return None


def render_video(media: Media) -> Any:
    """A path or a list of frames."""
    if isinstance(media.source, list):
        return [render_image(replace(media, kind="image", source=frame)) for frame in media.source]
    if media.target is None:
        return as_path(media.source)
    path = ScratchPath()
    if media.blank:
        write_blank_clip(path.file, media.target)
    else:
        write_thinned_clip(path.file, media.target, media.source)
    return path


def as_path(source: Any) -> Any:
    """Gives embedded bytes a name, since the hosts' video and audio readers want one."""
    if not isinstance(source, bytes):
        return source
    path = ScratchPath()
    path.file.write(source)
    path.file.flush()
    return path
