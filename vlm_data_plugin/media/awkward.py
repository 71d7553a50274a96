"""Media that is sound, but that some hosts would read wrongly or refuse."""

from dataclasses import replace
from typing import Any

from PIL import ExifTags, Image, ImageOps

from vlm_data_plugin.media.faults import decoding
from vlm_data_plugin.media.images import open_header, open_image, probe_image
from vlm_data_plugin.media.item import Media, Shape

_MOST_ELONGATION = 100  # Qwen-VL refuses more than 200, after rounding


def upright(media: Media) -> Media:
    """An image or a list of frames, turned as its EXIF says, and in the mode that its dataset asks for."""
    if media.kind == "audio" or media.is_video_file:
        return media
    sources = media.source if media.kind == "video" else [media.source]
    images = [_upright_image(source, media.mode) for source in sources]
    if all(image is source for image, source in zip(images, sources, strict=True)):
        return media
    width, height, *_ = probe_image(images[0])
    shape = media.shape and media.shape._replace(width=width, height=height)
    return replace(media, source=images if media.kind == "video" else images[0], shape=shape)


def _upright_image(source: Any, mode: str | None = None) -> Any:
    """`source` itself, if there is nothing to change."""
    with decoding(source):
        header = source if isinstance(source, Image.Image) else open_header(source)
        orientation = orientation_of(header) if header.format != "TIFF" else 1  # which Pillow turns by itself
        if orientation == 1 and mode in (None, header.mode):
            return source
        image = open_image(source).copy()
        image.info = {name: value for name, value in image.info.items() if name == "transparency"}
        image.getexif().clear()
        image.getexif()[ExifTags.Base.Orientation] = orientation  # alone, since the other tags may be broken
        turned = ImageOps.exif_transpose(image) or image
        return turned.convert(mode) if mode else turned


def orientation_of(image: Image.Image) -> int:
    """EXIF that makes no sense says nothing. A file that cannot be read is another matter."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception as error:
        if isinstance(error, OSError | MemoryError):
            raise
        return 1
    return orientation if isinstance(orientation, int) and 2 <= orientation <= 8 else 1


def made_ordinary(media: Media) -> Media:
    """A sliver is widened, and a clip of one frame gets a second."""
    if not (shape := media.shape):
        return media
    least = -(-max(shape.width, shape.height) // _MOST_ELONGATION)
    frames = max(shape.frames, 2) if media.is_video_file else shape.frames
    seconds = shape.seconds or (frames - shape.frames) / 2
    target = Shape(max(shape.width, least), max(shape.height, least), frames, seconds, shape.start)
    return media if target == shape else media.resized(target)
