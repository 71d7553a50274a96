"""An image that is decoded only when a host needs its pixels, by which time the size it wants is known.

Its pixels stay in one array from libjpeg to the image processor, with four bytes each, and are never repacked. With
`decode: fast` it is resized by torch, whose weights have fewer bits, and a JPEG is decoded at half size where that is
safe.
"""

import contextlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.media.resizing import (
    FILTERS,
    Pixels,
    Size,
    image_of,
    pass_order,
    pixels_of,
    resize,
    size_of,
    view_of,
)

_TORCH_FILTERS = {Image.Resampling.BICUBIC: "bicubic", Image.Resampling.BILINEAR: "bilinear"}
_LEAST_SHRINKING = 2.5  # below this, even photos lose too much at half size
_LARGEST_ERROR = 255**2 / 10**3.8  # mean squared, at 38 dB
_ERROR_PER_DETAIL = 0.16  # the worst of photos, textures, noise and print down to 10 pixels


class LazyImage(Image.Image):
    """An RGB image. Until Pillow needs its pixels, its copies cost nothing, and all share one decoding.

    Loading gives it pixels of its own, so a change to one copy never shows in another.
    """

    _shared: "_Content | None" = None  # None once it has pixels of its own

    def __init__(
        self,
        image: Image.Image | Pixels,
        is_fast: bool = False,
        source: str | bytes | None = None,
        jpeg: bytes | None = None,
    ) -> None:
        """`image` need not be loaded, and must keep its size when it is. An array is never written to.

        `source` is blamed if decoding fails. `jpeg` is the image's file, if it is one.
        """
        super().__init__()  # type: ignore[no-untyped-call]
        self._shared = _Content(image, is_fast, source, jpeg)
        self._size = self._shared.size
        self._mode = "RGB"
        self.info = dict(image.info) if isinstance(image, Image.Image) else {}

    @property
    def is_lazy(self) -> bool:
        """Whether it still shares its pixels, and so cannot have been changed."""
        return self._shared is not None

    @property
    def may_be_halved(self) -> bool:
        """Whether resizing it could still save on decoding."""
        return bool(self._shared and self._shared.may_be_halved)

    def pixels(self) -> Pixels:
        """Decodes it, if nothing has yet. They may be shared, and must not be written to."""
        return self._shared.pixels() if self._shared else pixels_of(self)

    def copy(self) -> Image.Image:
        if not self._shared:
            return super().copy()
        twin = LazyImage.__new__(LazyImage)
        Image.Image.__init__(twin)  # type: ignore[no-untyped-call]
        twin._shared, twin._size, twin._mode, twin.info = self._shared, self._size, self._mode, dict(self.info)
        return twin

    def __deepcopy__(self, memo: object) -> Image.Image:
        return self.copy()

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        is_copy = mode == self.mode and not args and not kwargs
        return self.copy() if is_copy else super().convert(mode, *args, **kwargs)

    def load(self) -> Any:
        if self._shared:
            self.im = image_of(self._shared.pixels()).im
            self._shared = None
        return super().load()

    def resize(self, size: Size, resample: Any = None, *args: Any, **kwargs: Any) -> Image.Image:
        width, height = size
        if args or kwargs or not self._shared or resample not in (None, *FILTERS) or min(width, height) < 1:
            return super().resize(size, resample, *args, **kwargs)
        if (width, height) == self.size:
            return self.copy()
        resized = LazyImage(self._shared.resized((width, height), resample or Image.Resampling.BICUBIC))
        resized.info = dict(self.info)
        return resized


class _Content:
    """What the copies of a LazyImage share: an image or a file until its pixels are asked for, and then only those."""

    def __init__(
        self, image: Image.Image | Pixels, is_fast: bool, source: str | bytes | None, jpeg: bytes | None
    ) -> None:
        self.size = image.size if isinstance(image, Image.Image) else size_of(image)
        self._image = image
        self._is_fast = is_fast and "torch" in sys.modules
        self._source = source
        self._jpeg = jpeg

    @property
    def may_be_halved(self) -> bool:
        return self._is_fast and bool(self._jpeg) and isinstance(self._image, Image.Image)

    def pixels(self) -> Pixels:
        if self._jpeg and isinstance(self._image, Image.Image):
            with contextlib.suppress(ValueError):  # the usual route below says what is wrong
                self._image = _decode(self._jpeg, self.size, scale=1)
        with blaming_the_file(self._source):
            self._image = pixels_of(self._image)
        return self._image

    def resized(self, size: Size, resample: Image.Resampling) -> Pixels:
        if self._is_fast and resample in _TORCH_FILTERS:
            return _resize_with_torch(self._pixels_for(size), size, _TORCH_FILTERS[resample])
        if isinstance(self._image, Image.Image) and not pass_order():  # Pillow will resize it, and so keeps it
            with blaming_the_file(self._source):
                self._image.load()
            return resize(self._image, size, resample)
        return resize(self.pixels(), size, resample)

    def _pixels_for(self, wanted: Size) -> Pixels:
        """Enough of them to be resized to `wanted`."""
        half = None
        if self._jpeg and self.may_be_halved:
            with contextlib.suppress(ValueError):
                half = at_half_size(self._jpeg, self.size, wanted)
        return self.pixels() if half is None else half


def _resize_with_torch(pixels: Pixels, size: Size, method: str) -> Pixels:
    """Within 2/255 of Pillow."""
    torch = sys.modules["torch"]
    planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)  # a batch of one, channels first
    planes = torch.nn.functional.interpolate(planes, size[::-1], mode=method, antialias=True)
    return np.ascontiguousarray(planes[0].permute(1, 2, 0).numpy())


def at_half_size(jpeg: bytes, size: Size, wanted: Size) -> Pixels | None:
    """None if that would show once it is resized to `wanted`. Raises ValueError on a damaged file."""
    shrinking = min(size[0] / wanted[0], size[1] / wanted[1])
    if shrinking < _LEAST_SHRINKING or size[0] % 2 or size[1] % 2:  # an odd side would be padded
        return None
    half = _decode(jpeg, size, scale=2)
    # Halving blurs, which shows in proportion to the fine detail, and less the more the image shrinks after it.
    return half if _ERROR_PER_DETAIL * _detail(half) / shrinking**3 <= _LARGEST_ERROR else None


def _decode(data: bytes, size: Size, scale: int) -> Pixels:
    width, height = size[0] // scale, size[1] // scale
    pixels = np.empty((height, width, 4), np.uint8)
    # Pillow decodes straight into the array. The last arguments are its JPEG decoder's: modes, scale and draft.
    view_of(pixels).frombytes(data, "jpeg", "RGBX", "", scale, 0)
    return pixels


def _detail(pixels: Pixels) -> float:
    """The mean squared second difference across and down, at every few pixels of every few rows."""
    whole = pixels.view(np.uint32)[..., 0]  # picking words is several times as fast as picking their bytes
    height, width = whole.shape
    step = 3 if whole.size < 500_000 else 5  # odd, so as to fall on every part of a JPEG's blocks

    def shifted(down: int, across: int) -> NDArray[np.float32]:
        picked = whole[1 + down : height - 1 + down : step, 1 + across : width - 1 + across : step]
        return picked.flatten().view(np.uint8).astype(np.float32)

    centre = 2 * shifted(0, 0)
    across = shifted(0, -1) + shifted(0, 1) - centre
    down = shifted(-1, 0) + shifted(1, 0) - centre
    colour_values = centre.size * 3 / 4  # the fourth byte is padding
    return float(across @ across + down @ down) / max(colour_values, 1)
