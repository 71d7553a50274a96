"""Images: their size from the header, their pixels, and a stand-in that has a size and nothing else."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from vlm_data_plugin.media.faults import decoding
from vlm_data_plugin.media.item import Decoding, Media, Shape
from vlm_data_plugin.media.picture import Picture

# Image generators and editors store whole projects in a PNG, and Pillow refuses more than 1 MiB of that.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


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
        return Shape(*image.size)


def open_image(source: Any, how: Decoding | None = None) -> Image.Image:
    """In the file's own mode: hosts differ in whether they resize or convert first, and it shows in the pixels."""
    with decoding(source):
        if isinstance(source, Image.Image):
            source.load()
            return source
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        image = open_header(data)
        if how in ("exact", "fast") and image.mode == "RGB":
            return Picture(image, how == "fast", source, data if image.format == "JPEG" else None)
        image.load()
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PNG"):
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # converting would clip it to white
        return image


def render_image(media: Media, how: Decoding | None = None) -> Image.Image:
    if media.blank and (shape := media.target or media.shape):
        return Image.new("RGB", (shape.width, shape.height))
    if media.target is None:
        return open_image(media.source, how)
    size = media.target.width, media.target.height
    return open_image(media.source, how).convert("RGB").resize(size, Image.Resampling.BICUBIC)


def open_header(source: Any) -> Image.Image:
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
