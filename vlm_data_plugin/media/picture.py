"""An image that is decoded only when a host needs its pixels, by which time the size it wants is known."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from PIL import Image

_FILTERS = {None: "bicubic", Image.Resampling.BICUBIC: "bicubic", Image.Resampling.BILINEAR: "bilinear"}
# A JPEG decodes at 1/4 or 1/2 of its size when it is to shrink by this much. Any sooner, text falls below 38 dB.
_LEAST_SHRINKING = {4: 12, 2: 4.5}


class Picture(Image.Image):
    """An RGB image. Hosts copy images to be safe and never change them in place, so its copies are itself."""

    def __init__(self, header: Image.Image, decode: Callable[[int], Image.Image], fast: bool) -> None:
        """`decode` may return the image smaller, by up to the factor that it is given."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._size, self._mode, self.info = header.size, "RGB", header.info
        self._decode = decode
        self._fast = fast and "torch" in sys.modules
        self._decoded: Image.Image | None = None

    def __deepcopy__(self, memo: object) -> "Picture":
        return self

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        return self if mode == "RGB" and not args and not kwargs else super().convert(mode, *args, **kwargs)

    def load(self) -> Any:
        if self._decoded is None:
            self._decoded = self._decode(1)
            self.im = self._decoded.im
        return super().load()

    def resize(self, size: Any, resample: Any = None, *args: Any, **kwargs: Any) -> Image.Image:
        width, height = size
        if args or kwargs:
            return super().resize(size, resample, *args, **kwargs)
        if (width, height) == self.size:
            return self
        if not self._fast or resample not in _FILTERS or min(width, height) < 1:
            return super().resize(size, resample)
        shrinking = min(self.width / width, self.height / height)
        # A size that does not divide would be padded, which shifts every pixel.
        scales = (
            s for s, least in _LEAST_SHRINKING.items() if shrinking >= least and not self.width % s + self.height % s
        )
        return _resize_vectorised(self._decode(next(scales, 1)), width, height, _FILTERS[resample])


def _resize_vectorised(image: Image.Image, width: int, height: int, method: str) -> Image.Image:
    """Pillow's filter, within 2/255. Both libraries keep four bytes a pixel inside, so nothing is repacked."""
    torch = sys.modules["torch"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about a read-only buffer, which is only read
        pixels = torch.frombuffer(image.tobytes("raw", "RGBX"), dtype=torch.uint8)
    pixels = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    pixels = torch.nn.functional.interpolate(pixels, (height, width), mode=method, antialias=True)
    return Image.frombytes("RGB", (width, height), pixels.permute(0, 2, 3, 1).contiguous().numpy(), "raw", "RGBX")
