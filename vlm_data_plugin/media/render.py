"""Reads the shape of media of any kind, and prepares media in the form that the host takes."""

import math
from dataclasses import replace

from vlm_data_plugin.media.images import probe_image, render_image
from vlm_data_plugin.media.video_reader import key_frames, probe_video
from vlm_data_plugin.media.video_writer import write_blank_video
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import Media, MediaSource, Shape, describe

_MOST_ELONGATION = 100  # the largest aspect ratio; Qwen-VL refuses a ratio above 200, after rounding
_BLANK_MARGIN = 1.5


def probe(media: Media) -> Shape | None:
    """Returns the shape from the header, or None for media that cannot be resized, such as audio."""
    if media.kind == "image":
        return probe_image(media.source)
    if media.kind == "video" and isinstance(media.source, str | bytes):
        return probe_video(media.source)
    if media.kind == "video" and isinstance(media.source, list) and media.source:
        return probe_image(media.source[0])._replace(frames=len(media.source))
    return None


def stretched_for_host(media: Media) -> Media:
    """Returns a stretched version of valid media that hosts refuse, or `media` itself if no stretching applies.

    A very thin image is widened. A video file with a single frame becomes a list of two copies of that frame.
    """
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
    """Returns the video to pass to the host: a list of frames at their target size, or the path of a file.

    A real video file is never resized here. If the host can limit the pixels of a frame, the encoder passes
    `media.max_pixels` to the host.
    """
    if media.is_frame_list:
        return [render_image(replace(media, kind="image", source=frame)) for frame in media.source]
    if not media.blank or not media.shape:
        return as_path(media.source)
    shape = media.shape
    # Under a pixel limit, all larger frames with the same aspect ratio end at the same size. So a long blank video only
    # needs frames that are somewhat larger than the target. A blank video of two frames keeps its full size, and so
    # shows whether the host obeys a pixel limit at all.
    if media.target and shape.frames > 2:
        share = min(_BLANK_MARGIN * media.target.share_of(shape), 1)
        shape = shape._replace(width=round(shape.width * share), height=round(shape.height * share))
    path = ScratchPath()
    write_blank_video(path.file, shape)
    return path


def as_path(source: MediaSource) -> MediaSource:
    """Writes bytes to a scratch file and returns its path. Any other source is returned unchanged.

    The hosts' video and audio readers need a path.
    """
    if not isinstance(source, bytes):
        return source
    path = ScratchPath()
    path.label = describe(source)
    path.file.write(source)
    path.file.flush()
    return path
