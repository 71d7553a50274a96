"""Reads an image's size from its header, and decodes its pixels, rotated upright or resized on request."""

import io
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from vlm_data_plugin.config import Config
from vlm_data_plugin.media.appearance import as_on_screen, is_deep, may_be_transparent
from vlm_data_plugin.media.blank_image import BlankImage
from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.media.lazy_image import LazyImage
from vlm_data_plugin.media.resizing import pixels_of
from vlm_data_plugin.types import Decoding, Media, Shape, describe

ImageSource = str | bytes | Image.Image

_TRUE_TO_HEADER = {"BMP", "JPEG", "MPO", "PNG", "WEBP"}  # other formats, such as TIFF, can change size on load
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


class SizeOnly(Image.Image):
    """An RGB image with a size and no pixels, for counting tokens. It can only be resized and converted.

    It passes through a host's resizing code at no cost, and ends with the size that a real image would have.
    """

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size = size
        self._mode = "RGB"

    def resize(self, size: tuple[int, int], *args: object, **kwargs: object) -> "SizeOnly":
        return SizeOnly((size[0], size[1]))

    def convert(self, *args: object, **kwargs: object) -> "SizeOnly":
        return self


def probe_image(source: ImageSource) -> Shape:
    """Returns the size of the image that `open_image` would return, and reads only the header."""
    if isinstance(source, Image.Image):
        return Shape(*source.size)
    with blaming_the_file(source), open_header(source) as image:
        tags = getattr(image, "tag_v2", {})
        if tags.get(ExifTags.Base.Orientation) in _QUARTER_TURNS:  # Pillow rotates a TIFF as it loads the file
            return Shape(tags[ExifTags.Base.ImageLength], tags[ExifTags.Base.ImageWidth])
        return Shape(*image.size)


def open_image(source: ImageSource, how: Decoding | None = None) -> Image.Image:
    """Opens an image, and returns it as a screen shows it (see `as_on_screen`).

    The image is not converted to RGB. Hosts differ in whether they resize or convert first, and the order affects the
    pixels.

    Args:
        source: A path, the content of a file, or a PIL image.
        how: With "exact" or "fast", an RGB or opaque RGBA image is returned as a `LazyImage`, in RGB.

    Raises:
        BadRow: If the image is missing or cannot be decoded.
    """
    with blaming_the_file(source):
        if isinstance(source, LazyImage) and source.is_lazy:
            return source.copy()
        if isinstance(source, Image.Image):
            source.load()
            is_faster = how in ("exact", "fast") and _is_plain_rgb(source)
            return LazyImage(source, is_fast=how == "fast") if is_faster else as_on_screen(source, describe(source))
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        image = open_header(data)
        if how in ("exact", "fast") and _is_plain_rgb(image) and image.format in _TRUE_TO_HEADER:
            jpeg = data if image.format == "JPEG" else None
            return LazyImage(image, is_fast=how == "fast", source=source, jpeg=jpeg)
        image.load()
        # Screenshots often have an alpha channel that hides nothing. Resizing gives the same colors without it.
        if how in ("exact", "fast") and image.mode == "RGBA" and image.getchannel("A").getextrema()[0] == 255:
            opaque = LazyImage(pixels_of(image), is_fast=how == "fast")
            opaque.info = dict(image.info)
            return opaque
        return as_on_screen(image, describe(source))


def _is_plain_rgb(image: Image.Image) -> bool:
    return image.mode == "RGB" and not may_be_transparent(image)


def open_grey(source: ImageSource, reduction: int) -> Image.Image:
    """Returns an image in grayscale, with each side divided by at most `reduction`. Decodes as little as possible."""
    with blaming_the_file(source):
        image = source if isinstance(source, Image.Image) else open_header(source)
        width = image.width
        if image is not source:
            image.draft("L", (math.ceil(width / reduction), math.ceil(image.height / reduction)))  # affects only JPEG
        image.load()
        return as_on_screen(image, describe(source)).convert("L").reduce(max(reduction * image.width // width, 1))


def looks_different_in_stock(header: Image.Image) -> bool:
    """Returns whether a stock host would show the image differently from a screen. This may decode the image."""
    if not is_deep(header) and not may_be_transparent(header):
        return False
    return is_deep(header) or header.convert("RGBA").getchannel("A").getextrema()[0] != 255


def render_image(media: Media, how: Decoding | None = None) -> Image.Image:
    """Returns the image to pass to the host: a blank image, the original, or the original resized to its target."""
    shape = media.target or media.shape
    if media.blank and shape:
        return BlankImage((shape.width, shape.height))
    if media.target is None:
        return open_image(media.source, how)
    size = media.target.width, media.target.height
    return open_image(media.source, how).convert("RGB").resize(size, Image.Resampling.BICUBIC)


def open_header(source: str | bytes) -> Image.Image:
    """Opens an image without decoding its pixels. Pillow's errors are raised unchanged."""
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)


def as_configured(media: Media, config: Config) -> Media:
    """Returns an image or a list of frames with the bit depth, orientation and mode that its dataset asks for."""
    if config.image_bits:
        media = _with_images(media, lambda source: _at_depth(source, config.image_bits))
    return upright(media) if config.exif_rotation == "apply" or media.follows_exif else media


def upright(media: Media) -> Media:
    """Returns an image or a list of frames rotated by its EXIF orientation, in the mode that its dataset asks for."""
    return _with_images(media, lambda source: _upright_image(source, media.mode))


def _with_images(media: Media, change: Callable[[ImageSource], ImageSource]) -> Media:
    """Applies `change` to an image or to each frame of a list. Audio and video files are returned unchanged."""
    if media.kind == "audio" or media.is_video_file:
        return media
    sources = media.source if media.kind == "video" else [media.source]
    images = list(map(change, sources))
    if all(image is source for image, source in zip(images, sources, strict=True)):
        return media
    width, height, *_ = probe_image(images[0])
    shape = media.shape._replace(width=width, height=height) if media.shape else None
    return replace(media, source=images if media.kind == "video" else images[0], shape=shape)


def _at_depth(source: ImageSource, bits: int | None) -> ImageSource:
    """Scales a deep image from `bits` to 8 bits. Any other source is returned unchanged."""
    with blaming_the_file(source):
        image = source if isinstance(source, Image.Image) else open_header(source)
        if not is_deep(image):
            return source
        image.load()
        return as_on_screen(image, describe(source), bits)


def _upright_image(source: ImageSource, mode: str | None = None) -> ImageSource:
    """Returns the image rotated upright and converted to `mode`, or `source` itself if nothing has to change."""
    with blaming_the_file(source):
        header = source if isinstance(source, Image.Image) else open_header(source)
        orientation = orientation_of(header) if header.format != "TIFF" else 1  # Pillow rotates a TIFF by itself
        if orientation == 1 and mode in (None, header.mode):
            return source
        image = open_image(source).copy()
        image.info = {name: value for name, value in image.info.items() if name == "transparency"}
        image.getexif().clear()
        image.getexif()[ExifTags.Base.Orientation] = orientation  # only this tag, since the other tags may be broken
        turned = ImageOps.exif_transpose(image) or image  # Pillow returns None only with `in_place`
        return turned.convert(mode) if mode else turned


def orientation_of(image: Image.Image) -> int:
    """Returns the EXIF orientation, from 1 (upright) to 8.

    Invalid EXIF data counts as upright. An OSError or a MemoryError while reading the file is still raised.
    """
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception as error:
        if isinstance(error, OSError | MemoryError):
            raise
        return 1
    return orientation if isinstance(orientation, int) and 2 <= orientation <= 8 else 1
