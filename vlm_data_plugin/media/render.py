"""Media of any kind: what its header says, and what to hand the host for it."""

import math
from dataclasses import replace

from vlm_data_plugin.media.images import probe_image, render_image
from vlm_data_plugin.media.video_reader import key_frames, probe_video
from vlm_data_plugin.media.video_writer import write_blank_video
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import Media, MediaSource, Shape, describe

_MOST_ELONGATION = 100  # Qwen-VL refuses more than 200, after rounding
_BLANK_MARGIN = 1.5


def probe(media: Media) -> Shape | None:
    """None for what cannot be resized, such as audio."""
    if media.kind == "image":
        return probe_image(media.source)
    if media.kind == "video" and isinstance(media.source, str | bytes):
        return probe_video(media.source)
    if media.kind == "video" and isinstance(media.source, list) and media.source:
        return probe_image(media.source[0])._replace(frames=len(media.source))
    return None


def stretched_for_host(media: Media) -> Media:
    """Stretches media that is sound but that hosts refuse. A sliver is widened, and a lone frame gets a second."""
    shape = media.shape
    if not shape:
        return media
    if media.is_video_file:
        frames = list(key_frames(media.source, shape, 1)) if shape.frames == 1 else []
        if not frames:
            return media
        shape = Shape(*frames[0].size, frames=2)
        return replace(media, source=frames * 2, shape=shape, target=shape)
    least_side = math.ceil(max(shape.width, shape.height) / _MOST_ELONGATION)
    target = shape._replace(width=max(shape.width, least_side), height=max(shape.height, least_side))
    return media if target == shape else media.resized(target)


def render_video(media: Media) -> MediaSource:
    """Returns a list of frames at their target size, or the path of a file.

    A file is never resized here. An encoder whose host can limit the pixels of a frame gives it `media.max_pixels`.
    """
    if media.is_frame_list:
        return [render_image(replace(media, kind="image", source=frame)) for frame in media.source]
    if not media.blank or not media.shape:
        return as_path(media.source)
    shape = media.shape
    # A limit on pixels gives one result for all larger frames of the same proportions, so a long blank can be small.
    # A pair of frames keeps its size, and so shows whether the host obeys such a limit at all.
    if media.target and shape.frames > 2:
        share = min(_BLANK_MARGIN * media.target.share_of(shape), 1)
        shape = shape._replace(width=round(shape.width * share), height=round(shape.height * share))
    path = ScratchPath()
    write_blank_video(path.file, shape)
    return path


def as_path(source: MediaSource) -> MediaSource:
    """Gives embedded bytes a name, since the hosts' video and audio readers want one."""
    if not isinstance(source, bytes):
        return source
    path = ScratchPath()
    path.label = describe(source)
    path.file.write(source)
    path.file.flush()
    return path
