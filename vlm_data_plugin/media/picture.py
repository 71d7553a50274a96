"""An image that is decoded only when a host needs its pixels, by which time the size it wants is known."""

import contextlib
import sys
from typing import Any

from PIL import Image

from vlm_data_plugin.media import fast
from vlm_data_plugin.media.faults import decoding

_FILTERS = {None: "bicubic", Image.Resampling.BICUBIC: "bicubic", Image.Resampling.BILINEAR: "bilinear"}


class Picture(Image.Image):
    """An RGB image. Hosts copy images to be safe and never change them in place, so its copies are itself."""

    def __init__(self, image: Image.Image, is_fast: bool, source: Any = None, jpeg: bytes | None = None) -> None:
        """`image` need not be loaded. `jpeg` is its file, if it is one."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._size, self._mode, self.info = image.size, "RGB", image.info
        self._image = image
        self._is_fast = is_fast and "torch" in sys.modules
        self._source = source
        self._jpeg = jpeg

    def __deepcopy__(self, memo: object) -> "Picture":
        return self

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        return self if mode == "RGB" and not args and not kwargs else super().convert(mode, *args, **kwargs)

    def load(self) -> Any:
        with decoding(self._source):
            self._image.load()
        self.im = self._image.im
        return super().load()

    def resize(self, size: Any, resample: Any = None, *args: Any, **kwargs: Any) -> Image.Image:
        width, height = size
        if args or kwargs:
            return super().resize(size, resample, *args, **kwargs)
        if (width, height) == self.size:
            return self
        if not self._is_fast or resample not in _FILTERS or min(width, height) < 1:
            return super().resize(size, resample)
        return fast.resize(self._pixels_for((width, height)), (width, height), _FILTERS[resample])

    def _pixels_for(self, wanted: tuple[int, int]) -> fast.Pixels:
        if self._jpeg:
            with contextlib.suppress(ValueError):  # the usual route below says what is wrong
                return fast.jpeg_pixels(self._jpeg, self.size, wanted)
        return fast.pixels_of(self)
