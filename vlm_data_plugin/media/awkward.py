"""Media that is sound, but that some hosts would read wrongly or refuse."""

import contextlib
from dataclasses import replace

from PIL import ExifTags, Image, ImageOps

from vlm_data_plugin.media.faults import decoding
from vlm_data_plugin.media.images import open_header, open_image
from vlm_data_plugin.media.item import Media, Shape

_MOST_ELONGATION = 100  # Qwen-VL refuses more than 200, after rounding


def upright(media: Media) -> Media:
    """Turned as its EXIF says. EXIF that cannot be read says nothing."""
    if media.kind != "image":
        return media
    with contextlib.suppress(Exception):
        image = media.source if isinstance(media.source, Image.Image) else open_header(media.source)
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if isinstance(orientation, int) and 2 <= orientation <= 8:
            return _turned(media, orientation)
    return media


def _turned(media: Media, orientation: int) -> Media:
    with decoding(media.source):
        image = open_image(media.source).copy()
        image.info.clear()
        image.getexif().clear()
        image.getexif()[ExifTags.Base.Orientation] = orientation  # alone, since the other tags may be broken
        turned = ImageOps.exif_transpose(image) or image
    return replace(media, source=turned, shape=Shape(*turned.size))


def made_ordinary(media: Media) -> Media:
    """A sliver is widened, and a clip of one frame gets a second."""
    if not (shape := media.shape):
        return media
    least = -(-max(shape.width, shape.height) // _MOST_ELONGATION)
    frames = max(shape.frames, 2) if media.is_video_file else shape.frames
    seconds = shape.seconds or (frames - shape.frames) / 2
    target = Shape(max(shape.width, least), max(shape.height, least), frames, seconds, shape.start)
    return media if target == shape else media.resized(target)
