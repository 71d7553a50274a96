"""`decode: fast`: Pillow's resizing filters, vectorised, on pixels that are decoded at half size where that is safe.

Pixels are arrays of four bytes each, the layout that libjpeg writes and torch resizes without repacking.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[np.uint8]
Size = tuple[int, int]

_LEAST_SHRINKING = 2.5  # below this, even photos lose too much at half size
_LARGEST_ERROR = 255**2 / 10**3.8  # mean squared, at 38 dB
_ERROR_PER_DETAIL = 0.16  # the worst of photos, textures, noise and print down to 10 pixels


def resize(pixels: Pixels, size: Size, method: str) -> Image.Image:
    """Within 2/255 of Pillow."""
    torch = sys.modules["torch"]
    planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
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
    Image.frombuffer("RGBX", (width, height), pixels, "raw", "RGBX", 0, 1).frombytes(data, "jpeg", "RGBX", "", scale, 0)
    return np.asarray(pixels)


def _detail(pixels: Pixels) -> float:
    """The mean squared second difference across and down, at every third pixel of every third row."""
    whole = pixels.view(np.uint32)[..., 0]  # picking words is several times as fast as picking their bytes
    height, width = whole.shape

    def shifted(down: int, across: int) -> NDArray[np.float32]:
        picked = whole[1 + down : height - 1 + down : 3, 1 + across : width - 1 + across : 3]
        return picked.flatten().view(np.uint8).astype(np.float32)

    centre = 2 * shifted(0, 0)
    across, down = shifted(0, -1) + shifted(0, 1) - centre, shifted(-1, 0) + shifted(1, 0) - centre
    return float(across @ across + down @ down) / max(centre.size * 3 / 4, 1)
