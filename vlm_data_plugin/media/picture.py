"""An image that is decoded only when a host needs its pixels, by which time the size it wants is known."""

import contextlib
import sys
from typing import Any

from PIL import Image

from vlm_data_plugin.media import fast
from vlm_data_plugin.media.faults import decoding

_FILTERS = {None: "bicubic", Image.Resampling.BICUBIC: "bicubic", Image.Resampling.BILINEAR: "bilinear"}


class Picture(Image.Image):
    """An RGB image. Until its pixels are asked for, its copies cost nothing, and all share one decoding.

    Loading gives it pixels of its own, so a change to one copy never shows in another.
    """

    _shared: Image.Image | None = None

    def __init__(self, image: Image.Image, is_fast: bool, source: Any = None, jpeg: bytes | None = None) -> None:
        """`image` need not be loaded, and must keep its size when it is. `jpeg` is its file, if it is one."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._size, self._mode, self.info = image.size, "RGB", dict(image.info)
        self._shared = image
        self._is_fast = is_fast and "torch" in sys.modules
        self._source = source
        self._jpeg = jpeg

    def copy(self) -> Image.Image:
        return Picture(self._shared, self._is_fast, self._source, self._jpeg) if self._shared else super().copy()

    def __deepcopy__(self, memo: object) -> Image.Image:
        return self.copy()

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        is_copy = mode == self.mode and not args and not kwargs
        return self.copy() if is_copy else super().convert(mode, *args, **kwargs)

    def load(self) -> Any:
        if self._shared:
            self.im, self._shared, self._jpeg = self._decoded().copy().im, None, None
        return super().load()

    def resize(self, size: Any, resample: Any = None, *args: Any, **kwargs: Any) -> Image.Image:
        width, height = size
        if args or kwargs or not self._shared:
            return super().resize(size, resample, *args, **kwargs)
        if (width, height) == self.size:
            return self.copy()
        if not self._is_fast or resample not in _FILTERS or min(width, height) < 1:
            return self._decoded().resize(size, resample)
        return fast.resize(self._pixels_for((width, height)), (width, height), _FILTERS[resample])

    def _decoded(self) -> Image.Image:
        assert self._shared
        with decoding(self._source):
            self._shared.load()
        return self._shared

    def _pixels_for(self, wanted: tuple[int, int]) -> fast.Pixels:
        if self._jpeg:
            with contextlib.suppress(ValueError):  # the usual route below says what is wrong
                return fast.jpeg_pixels(self._jpeg, self.size, wanted)
        return fast.pixels_of(self._decoded())
