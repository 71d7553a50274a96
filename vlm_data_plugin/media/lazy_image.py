"""An image that is decoded only when a host needs its pixels, by which time the size it wants is known.

With `decode: fast` it is then resized by torch, which has Pillow's filters vectorised, and a JPEG is decoded at half
size where that is safe. There a pixel has four bytes, as libjpeg writes it and torch resizes it without repacking.
"""

import contextlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_data_plugin.media.faults import blaming_the_file

Pixels = NDArray[np.uint8]  # height, width, RGBX
Size = tuple[int, int]  # width, height

_FILTERS = {None: "bicubic", Image.Resampling.BICUBIC: "bicubic", Image.Resampling.BILINEAR: "bilinear"}
_LEAST_SHRINKING = 2.5  # below this, even photos lose too much at half size
_LARGEST_ERROR = 255**2 / 10**3.8  # mean squared, at 38 dB
_ERROR_PER_DETAIL = 0.16  # the worst of photos, textures, noise and print down to 10 pixels


class LazyImage(Image.Image):
    """An RGB image. Until its pixels are asked for, its copies cost nothing, and all share one decoding.

    Loading gives it pixels of its own, so a change to one copy never shows in another.
    """

    _shared: Image.Image | None = None  # None once it has pixels of its own

    def __init__(
        self, image: Image.Image, is_fast: bool, source: str | bytes | None = None, jpeg: bytes | None = None
    ) -> None:
        """`image` need not be loaded, and must keep its size when it is.

        `source` is blamed if decoding fails. `jpeg` is the image's file, if it is one.
        """
        super().__init__()  # type: ignore[no-untyped-call]
        self._size = image.size
        self._mode = "RGB"
        self.info = dict(image.info)
        self._shared = image
        self._is_fast = is_fast and "torch" in sys.modules
        self._source = source
        self._jpeg = jpeg

    def copy(self) -> Image.Image:
        if not self._shared:
            return super().copy()
        return LazyImage(self._shared, self._is_fast, self._source, self._jpeg)

    def __deepcopy__(self, memo: object) -> Image.Image:
        return self.copy()

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        is_copy = mode == self.mode and not args and not kwargs
        return self.copy() if is_copy else super().convert(mode, *args, **kwargs)

    def load(self) -> Any:
        if self._shared:
            self.im = self._decoded().copy().im
            self._shared = None
            self._jpeg = None
        return super().load()

    def resize(self, size: Size, resample: Any = None, *args: Any, **kwargs: Any) -> Image.Image:
        width, height = size
        if args or kwargs or not self._shared:
            return super().resize(size, resample, *args, **kwargs)
        if (width, height) == self.size:
            return self.copy()
        if not self._is_fast or resample not in _FILTERS or min(width, height) < 1:
            return self._decoded().resize(size, resample)
        return resize(self._pixels_for((width, height)), (width, height), _FILTERS[resample])

    def _decoded(self) -> Image.Image:
        assert self._shared
        with blaming_the_file(self._source):
            self._shared.load()
        return self._shared

    def _pixels_for(self, wanted: Size) -> Pixels:
        if self._jpeg:
            with contextlib.suppress(ValueError):  # the usual route below says what is wrong
                return jpeg_pixels(self._jpeg, self.size, wanted)
        return pixels_of(self._decoded())


def resize(pixels: Pixels, size: Size, method: str) -> Image.Image:
    """Within 2/255 of Pillow."""
    torch = sys.modules["torch"]
    planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)  # a batch of one, channels first
    planes = torch.nn.functional.interpolate(planes, size[::-1], mode=method, antialias=True)
    return Image.frombytes("RGB", size, planes.permute(0, 2, 3, 1).contiguous().numpy(), "raw", "RGBX")


def pixels_of(image: Image.Image) -> Pixels:
    return np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8).reshape(image.height, image.width, 4)


def jpeg_pixels(data: bytes, size: Size, wanted: Size) -> Pixels:
    """Enough of them to be resized to `wanted`. Raises ValueError on a damaged file."""
    shrinking = min(size[0] / wanted[0], size[1] / wanted[1])
    if shrinking >= _LEAST_SHRINKING and size[0] % 2 == size[1] % 2 == 0:  # an odd side would be padded
        half = _decode(data, size, scale=2)
        # Halving blurs, which shows in proportion to the fine detail, and less the more the image shrinks after it.
        if _ERROR_PER_DETAIL * _detail(half) / shrinking**3 <= _LARGEST_ERROR:
            return half
    return _decode(data, size, scale=1)


def _decode(data: bytes, size: Size, scale: int) -> Pixels:
    width, height = size[0] // scale, size[1] // scale
    pixels: Any = np.empty((height, width, 4), np.uint8)
    # Pillow decodes straight into the array. The last arguments are its JPEG decoder's: modes, scale and draft.
    view = Image.frombuffer("RGBX", (width, height), pixels, "raw", "RGBX", 0, 1)
    view.frombytes(data, "jpeg", "RGBX", "", scale, 0)
    return np.asarray(pixels)


def _detail(pixels: Pixels) -> float:
    """The mean squared second difference across and down, at every third pixel of every third row."""
    whole = pixels.view(np.uint32)[..., 0]  # picking words is several times as fast as picking their bytes
    height, width = whole.shape

    def shifted(down: int, across: int) -> NDArray[np.float32]:
        picked = whole[1 + down : height - 1 + down : 3, 1 + across : width - 1 + across : 3]
        return picked.flatten().view(np.uint8).astype(np.float32)

    centre = 2 * shifted(0, 0)
    across = shifted(0, -1) + shifted(0, 1) - centre
    down = shifted(-1, 0) + shifted(1, 0) - centre
    colour_values = centre.size * 3 / 4  # the fourth byte is padding
    return float(across @ across + down @ down) / max(colour_values, 1)
