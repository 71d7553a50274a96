"""Images: their size from the header, their pixels, and a stand-in that has a size and nothing else."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from vlm_data_plugin.media.faults import decoding
from vlm_data_plugin.media.item import Decoding, Media, Shape
from vlm_data_plugin.media.picture import Picture

# Image generators and editors store whole projects in a PNG, and Pillow refuses more than 1 MiB of that.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

_TRUE_TO_HEADER = {"BMP", "JPEG", "MPO", "PNG", "WEBP"}  # others, such as TIFF, can change size as they load
_QUARTER_TURNS = (5, 6, 7, 8)  # of the EXIF orientations
_BIT_DEPTHS = (8, 10, 12, 14, 16)


class SizeOnly(Image.Image):
    """Goes through a host's resizing rules at no cost, and comes out with the size that real pixels would have."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size = size
        self._mode = "RGB"

    def resize(self, size: Any, *args: Any, **kwargs: Any) -> "SizeOnly":
        return SizeOnly((size[0], size[1]))

    def convert(self, *args: Any, **kwargs: Any) -> "SizeOnly":
        return self


def probe_image(source: Any) -> Shape:
    if isinstance(source, Image.Image):
        return Shape(*source.size)
    with decoding(source), open_header(source) as image:
        tags = getattr(image, "tag_v2", {})
        if tags.get(ExifTags.Base.Orientation) in _QUARTER_TURNS:  # Pillow turns a TIFF as it loads it
            return Shape(tags[ExifTags.Base.ImageLength], tags[ExifTags.Base.ImageWidth])
        return Shape(*image.size)


def open_image(source: Any, how: Decoding | None = None) -> Image.Image:
    """In the file's own mode: hosts differ in whether they resize or convert first, and it shows in the pixels."""
    with decoding(source):
        if isinstance(source, Image.Image):
            source.load()
            return _in_eight_bits(source)
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        image = open_header(data)
        if how in ("exact", "fast") and image.mode == "RGB" and image.format in _TRUE_TO_HEADER:
            return Picture(image, how == "fast", source, data if image.format == "JPEG" else None)
        image.load()
        return _in_eight_bits(image)


def is_deep(image: Image.Image) -> bool:
    """Whether it is grey, with 16 bits to a pixel."""
    is_signed = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (16,)  # as in CT scans
    return image.mode.startswith("I;16") or (image.mode == "I" and (is_signed or image.format in ("PNG", "PPM")))


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Converting would clip it to white. Scanners store 8 to 14 bits in 16, so its brightest pixel tells the depth."""
    if not is_deep(image):
        return image
    pixels = np.asarray(image)
    pixels = pixels - min(int(pixels.min()), 0)
    depth = next(bits for bits in _BIT_DEPTHS if int(pixels.max()) < 2**bits)
    return Image.fromarray((pixels >> (depth - 8)).astype(np.uint8))


def render_image(media: Media, how: Decoding | None = None) -> Image.Image:
    if media.blank and (shape := media.target or media.shape):
        return Image.new("RGB", (shape.width, shape.height))
    if media.target is None:
        return open_image(media.source, how)
    size = media.target.width, media.target.height
    return open_image(media.source, how).convert("RGB").resize(size, Image.Resampling.BICUBIC)


def open_header(source: Any) -> Image.Image:
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
