"""Images: their size from the header, their pixels, and a stand-in that has a size and nothing else."""

import io
from typing import Any

from PIL import Image

from vlm_data_plugin.media.faults import decoding
from vlm_data_plugin.media.item import Media, Shape


class SizeOnly(Image.Image):
    """Goes through a host's resizing rules at no cost, and comes out with the size that real pixels would have."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self._size = size
        self._mode = "RGB"

    def resize(self, size: Any, *args: Any, **kwargs: Any) -> "SizeOnly":
        return SizeOnly((size[0], size[1]))

    def convert(self, *args: Any, **kwargs: Any) -> "SizeOnly":
        return self


def probe_image(source: Any) -> Shape:
    if isinstance(source, Image.Image):
        return Shape(*source.size)
    with decoding(source), _open(source) as image:
        return Shape(*image.size)


def decode_image(source: Any) -> Image.Image:
    """In the file's own mode: hosts differ in whether they resize or convert first, and it shows in the pixels."""
    with decoding(source):
        if isinstance(source, Image.Image):
            source.load()
            return source
        with (image := _open(source)):
            image.load()
            return image


def render_image(media: Media) -> Image.Image:
    if media.target is None:
        return decode_image(media.source)
    size = media.target.width, media.target.height
    if media.blank:
        return Image.new("RGB", size)
    image = decode_image(media.source)
    return (image if image.mode == "RGB" else image.convert("RGB")).resize(size, Image.Resampling.BICUBIC)


def _open(source: Any) -> Image.Image:
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
