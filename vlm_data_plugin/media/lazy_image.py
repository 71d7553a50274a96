"""Provides an image that is decoded only when a host needs its pixels. By then, the target size is known.

The pixels stay in one array, with four bytes per pixel, from libjpeg to the image processor, and are never repacked.
With `decode: fast`, torch resizes the image, using filter weights that have fewer bits than Pillow's. A JPEG is then
also decoded at half size where that is safe.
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
_LEAST_SHRINKING = 2.5  # if an image shrinks by a smaller factor, even photos lose too much at half size
_LARGEST_ERROR = 255**2 / 10**3.8  # the mean squared error at a PSNR of 38 dB
_ERROR_PER_DETAIL = 0.16  # the worst case among photos, textures, noise, and text down to 10 pixels high


class LazyImage(Image.Image):
    """An RGB image that is decoded on first use. Until then, copies cost nothing and all share one decoding.

    `load` gives a copy its own pixels, so a change to one copy never affects another copy.
    """

    _shared: "_Content | None" = None  # None once the image has its own pixels

    def __init__(
        self,
        image: Image.Image | Pixels,
        is_fast: bool = False,
        source: str | bytes | None = None,
        jpeg: bytes | None = None,
    ) -> None:
        """Wraps an image without decoding it.

        Args:
            image: A PIL image or an array. A PIL image need not be loaded, but loading must not change its size. An
                array is never written to.
            is_fast: Whether to use the approximations of `decode: fast`.
            source: The file that the error names if decoding fails.
            jpeg: The content of the image's file, if that file is a JPEG.
        """
        super().__init__()  # type: ignore[no-untyped-call]
        self._shared = _Content(image, is_fast, source, jpeg)
        self._size = self._shared.size
        self._mode = "RGB"
        self.info = dict(image.info) if isinstance(image, Image.Image) else {}

    @property
    def is_lazy(self) -> bool:
        """Whether the image still shares its pixels, and so cannot have been modified."""
        return self._shared is not None

    @property
    def may_be_halved(self) -> bool:
        """Whether `resize` may still decode the JPEG at half size, which saves time."""
        return bool(self._shared and self._shared.may_be_halved)

    def pixels(self) -> Pixels:
        """Returns the pixels, and decodes them on first use. The array may be shared, so do not write to it."""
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
    """The data that the copies of a LazyImage share: an image or a file at first, and only the pixels once decoded."""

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
            with contextlib.suppress(ValueError):  # Pillow's normal decoding below reports the error
                self._image = _decode(self._jpeg, self.size, scale=1)
        with blaming_the_file(self._source):
            self._image = pixels_of(self._image)
        return self._image

    def resized(self, size: Size, resample: Image.Resampling) -> Pixels:
        if self._is_fast and resample in _TORCH_FILTERS:
            return _resize_with_torch(self._pixels_for(size), size, _TORCH_FILTERS[resample])
        if isinstance(self._image, Image.Image) and not pass_order():  # Pillow will resize, so keep the PIL image
            with blaming_the_file(self._source):
                self._image.load()
            return resize(self._image, size, resample)
        return resize(self.pixels(), size, resample)

    def _pixels_for(self, wanted: Size) -> Pixels:
        """Returns the pixels to resize to `wanted`: at half size if that is safe, and otherwise at full size."""
        half = None
        if self._jpeg and self.may_be_halved:
            with contextlib.suppress(ValueError):
                half = at_half_size(self._jpeg, self.size, wanted)
        return self.pixels() if half is None else half


def _resize_with_torch(pixels: Pixels, size: Size, method: str) -> Pixels:
    """Resizes with torch. Each value is within 2/255 of Pillow's result."""
    torch = sys.modules["torch"]
    planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)  # a batch of one, channels first
    planes = torch.nn.functional.interpolate(planes, size[::-1], mode=method, antialias=True)
    return np.ascontiguousarray(planes[0].permute(1, 2, 0).numpy())


def at_half_size(jpeg: bytes, size: Size, wanted: Size) -> Pixels | None:
    """Decodes a JPEG of `size` at half size, or returns None if the loss would be visible after resizing to `wanted`.

    Raises:
        ValueError: If the file is damaged.
    """
    shrinking = min(size[0] / wanted[0], size[1] / wanted[1])
    if shrinking < _LEAST_SHRINKING or size[0] % 2 or size[1] % 2:  # an odd side would be padded
        return None
    half = _decode(jpeg, size, scale=2)
    # Halving blurs the image. The error grows with the amount of fine detail, and falls with further shrinking.
    return half if _ERROR_PER_DETAIL * _detail(half) / shrinking**3 <= _LARGEST_ERROR else None


def _decode(data: bytes, size: Size, scale: int) -> Pixels:
    width, height = size[0] // scale, size[1] // scale
    pixels = np.empty((height, width, 4), np.uint8)
    # Pillow decodes straight into the array. The last arguments go to the JPEG decoder: two modes, scale and draft.
    view_of(pixels).frombytes(data, "jpeg", "RGBX", "", scale, 0)
    return pixels


def _detail(pixels: Pixels) -> float:
    """Estimates the fine detail as the mean squared second difference along both axes, on a sample of the pixels."""
    whole = pixels.view(np.uint32)[..., 0]  # indexing 32-bit words is several times faster than indexing bytes
    height, width = whole.shape
    step = 3 if whole.size < 500_000 else 5  # odd, so that the sample covers every position in a JPEG block

    def shifted(down: int, across: int) -> NDArray[np.float32]:
        picked = whole[1 + down : height - 1 + down : step, 1 + across : width - 1 + across : step]
        return picked.flatten().view(np.uint8).astype(np.float32)

    centre = 2 * shifted(0, 0)
    across = shifted(0, -1) + shifted(0, 1) - centre
    down = shifted(-1, 0) + shifted(1, 0) - centre
    colour_values = centre.size * 3 / 4  # the fourth byte is padding
    return float(across @ across + down @ down) / max(colour_values, 1)
