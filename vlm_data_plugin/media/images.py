"""Reads an image: its size from the header, and its pixels, turned upright or resized where that is asked for."""

import io
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from vlm_data_plugin.media.blank_image import BlankImage
from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.media.lazy_image import LazyImage
from vlm_data_plugin.types import Decoding, Media, Shape

ImageSource = str | bytes | Image.Image

_TRUE_TO_HEADER = {"BMP", "JPEG", "MPO", "PNG", "WEBP"}  # others, such as TIFF, can change size as they load
_QUARTER_TURNS = (5, 6, 7, 8)  # of the EXIF orientations
_BIT_DEPTHS = (8, 10, 12, 14, 16)


class SizeOnly(Image.Image):
    """An RGB image with a size and no pixels, for counting tokens. It can only be resized and converted.

    It goes through a host's resizing rules at no cost, and comes out with the size that real pixels would have.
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
    """The size that `open_image` would give, from the header alone."""
    if isinstance(source, Image.Image):
        return Shape(*source.size)
    with blaming_the_file(source), open_header(source) as image:
        tags = getattr(image, "tag_v2", {})
        if tags.get(ExifTags.Base.Orientation) in _QUARTER_TURNS:  # Pillow turns a TIFF as it loads it
            return Shape(tags[ExifTags.Base.ImageLength], tags[ExifTags.Base.ImageWidth])
        return Shape(*image.size)


def open_image(source: ImageSource, how: Decoding | None = None) -> Image.Image:
    """In the file's own mode: hosts differ in whether they resize or convert first, and it shows in the pixels."""
    with blaming_the_file(source):
        if isinstance(source, LazyImage) and source.is_lazy:
            return source.copy()
        if isinstance(source, Image.Image):
            source.load()
            is_faster = how in ("exact", "fast") and source.mode == "RGB"
            return LazyImage(source, is_fast=how == "fast") if is_faster else _in_eight_bits(source)
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        image = open_header(data)
        if how in ("exact", "fast") and image.mode == "RGB" and image.format in _TRUE_TO_HEADER:
            jpeg = data if image.format == "JPEG" else None
            return LazyImage(image, is_fast=how == "fast", source=source, jpeg=jpeg)
        image.load()
        return _in_eight_bits(image)


def open_grey(source: ImageSource, reduction: int) -> Image.Image:
    """Returns an image in grey, with each side divided by at most `reduction`, for as little decoding as possible."""
    with blaming_the_file(source):
        image = source if isinstance(source, Image.Image) else open_header(source)
        width = image.width
        if image is not source:
            image.draft("L", (math.ceil(width / reduction), math.ceil(image.height / reduction)))  # for a JPEG
        image.load()
        return _in_eight_bits(image).convert("L").reduce(max(reduction * image.width // width, 1))


def is_16_bit(image: Image.Image) -> bool:
    """Whether it is grey, with 16 bits to a pixel."""
    if image.mode.startswith("I;16"):
        return True
    # Pillow widens some to 32 bits, such as the signed TIFF of a CT scan.
    is_16_bit_tiff = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (16,)
    return image.mode == "I" and (is_16_bit_tiff or image.format in ("PNG", "PPM"))


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Converting would clip it to white. Scanners store 8 to 14 bits in 16, so its brightest pixel tells the depth."""
    if not is_16_bit(image):
        return image
    pixels = np.asarray(image)
    pixels = pixels - min(int(pixels.min()), 0)
    depth = next(bits for bits in _BIT_DEPTHS if int(pixels.max()) < 2**bits)
    return Image.fromarray((pixels >> (depth - 8)).astype(np.uint8))


def render_image(media: Media, how: Decoding | None = None) -> Image.Image:
    """The image to hand the host: blank, as it is, or at its target size."""
    shape = media.target or media.shape
    if media.blank and shape:
        return BlankImage((shape.width, shape.height))
    if media.target is None:
        return open_image(media.source, how)
    size = media.target.width, media.target.height
    return open_image(media.source, how).convert("RGB").resize(size, Image.Resampling.BICUBIC)


def open_header(source: str | bytes) -> Image.Image:
    """Decodes no pixels, and leaves Pillow's errors as they are."""
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)


def upright(media: Media) -> Media:
    """An image or a list of frames, turned as its EXIF says, and in the mode that its dataset asks for."""
    if media.kind == "audio" or media.is_video_file:
        return media
    sources = media.source if media.kind == "video" else [media.source]
    images = [_upright_image(source, media.mode) for source in sources]
    if all(image is source for image, source in zip(images, sources, strict=True)):
        return media
    width, height, *_ = probe_image(images[0])
    shape = media.shape._replace(width=width, height=height) if media.shape else None
    return replace(media, source=images if media.kind == "video" else images[0], shape=shape)


def _upright_image(source: ImageSource, mode: str | None = None) -> ImageSource:
    """`source` itself, if there is nothing to change."""
    with blaming_the_file(source):
        header = source if isinstance(source, Image.Image) else open_header(source)
        orientation = orientation_of(header) if header.format != "TIFF" else 1  # which Pillow turns by itself
        if orientation == 1 and mode in (None, header.mode):
            return source
        image = open_image(source).copy()
        image.info = {name: value for name, value in image.info.items() if name == "transparency"}
        image.getexif().clear()
        image.getexif()[ExifTags.Base.Orientation] = orientation  # alone, since the other tags may be broken
        turned = ImageOps.exif_transpose(image) or image  # None is only for `in_place`
        return turned.convert(mode) if mode else turned


def orientation_of(image: Image.Image) -> int:
    """From 1, upright, to 8. EXIF that makes no sense says nothing. A file that cannot be read is another matter."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception as error:
        if isinstance(error, OSError | MemoryError):
            raise
        return 1
    return orientation if isinstance(orientation, int) and 2 <= orientation <= 8 else 1
