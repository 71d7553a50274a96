"""Media of any kind: what its header says, and what to hand the host for it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image

from vlm_data_plugin.media.frame_cache import NO_FRAME_CACHE, FrameCache
from vlm_data_plugin.media.images import probe_image, render_image
from vlm_data_plugin.media.video_reader import probe_video
from vlm_data_plugin.media.video_writer import write_blank_video, write_thinned_video, write_video_of_images
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import Media, MediaSource, Shape

_MOST_ELONGATION = 100  # Qwen-VL refuses more than 200, after rounding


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
    least_side = math.ceil(max(shape.width, shape.height) / _MOST_ELONGATION)
    frames = max(shape.frames, 2) if media.is_video_file else shape.frames
    added_frames = frames - shape.frames
    seconds = shape.seconds if shape.seconds else added_frames / 2
    target = Shape(max(shape.width, least_side), max(shape.height, least_side), frames, seconds, shape.start)
    return media if target == shape else media.resized(target)


def render_video(media: Media, cache: FrameCache = NO_FRAME_CACHE) -> MediaSource:
    """A path or a list of frames.

    Hosts take the frames of a list to be a fixed time apart. So one that is thinned becomes a file, which tells the
    true times, unless that rate is not known.
    """
    target = media.target
    if not media.is_video_file and not is_copied(media):
        return list(_listed_frames(media))
    if target is None:
        return as_path(media.source)
    path = ScratchPath()
    if media.blank:
        write_blank_video(path.file, target)
    elif media.is_video_file:
        write_thinned_video(path.file, target, media.source, cache)
    else:
        write_video_of_images(path.file, target, _listed_frames(media))
    return path


def is_copied(video: Media) -> bool:
    """Whether the host gets a file that was written for it."""
    if not video.target:
        return False
    return video.is_video_file or (video.target.frames < len(video.source) and video.target.seconds > 0)


def _listed_frames(media: Media) -> Iterator[Image.Image]:
    """Of a list of frames, as many as its target has, evenly spread."""
    count = media.target.frames if media.target else len(media.source)
    for number in np.linspace(0, len(media.source) - 1, count).round().astype(int):
        yield render_image(replace(media, kind="image", source=media.source[number]))


def as_path(source: MediaSource) -> MediaSource:
    """Gives embedded bytes a name, since the hosts' video and audio readers want one."""
    if not isinstance(source, bytes):
        return source
    path = ScratchPath()
    path.file.write(source)
    path.file.flush()
    return path
