"""Pillow's resize, with the same pixels several times sooner.

The kernel is used only once it has matched the installed Pillow. Otherwise, and where it is not built, Pillow resizes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_data_plugin.media import kernels

Pixels = NDArray[np.uint8]  # height, width, RGBX: four bytes, as Pillow and libjpeg store a pixel
Size = tuple[int, int]  # width, height
PassOrder = Callable[[Size, Size], bool]  # whether the height goes first, from the old size to the new

FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)

# Pillow rounds to bytes between its two passes, so their order shows in the pixels. It has changed twice.
_PASS_ORDERS: list[PassOrder] = [
    lambda old, new: new[1] < old[1] and old[1] - new[1] > 2 * (old[0] - new[0]),  # since 13
    lambda old, new: new[1] < old[1] and old[1] > 100 * old[0],  # since 12.2
    lambda old, new: False,
]
_TRIALS: list[tuple[Size, Size]] = [
    ((64, 48), (27, 20)),
    ((21, 17), (40, 35)),
    ((700, 6), (90, 4)),  # wide
    ((6, 700), (4, 90)),  # tall
    ((6, 600), (4, 596)),  # on the line that each order draws,
    ((6, 601), (4, 596)),  # and just over it
    ((30, 30), (50, 20)),
    ((30, 30), (50, 35)),
    ((30, 30), (20, 50)),
]


def resize(image: Image.Image | NDArray[np.uint8], size: Size, resample: int = Image.Resampling.BICUBIC) -> Pixels:
    """What `Image.resize` gives, to the bit. It takes an RGB image, or an array of RGB or RGBX. RGBX is the fastest.

    An array of RGBX that has the size already is returned as it is. The fourth byte of a result means nothing.
    """
    source = image if isinstance(image, Image.Image) else pixels_of(image)
    old_size = source.size if isinstance(source, Image.Image) else size_of(source)
    if size == old_size:
        return pixels_of(source)
    compiled, order, sides = kernels.compiled(), pass_order(), (*old_size, *size)
    if compiled and order and resample in FILTERS and min(sides) >= 1 and max(sides) <= kernels.LONGEST_SIDE:
        return resize_with(compiled, order, pixels_of(source), size, resample)
    return pixels_of((source if isinstance(source, Image.Image) else view_of(source)).resize(size, resample))


def resize_with(compiled: kernels.Kernels, order: PassOrder, pixels: Pixels, size: Size, resample: int) -> Pixels:
    old_width, old_height = size_of(pixels)
    halfway = (old_width, size[1]) if order(size_of(pixels), size) else (size[0], old_height)
    for width, height in halfway, size:
        if (width, height) != size_of(pixels):
            pixels = compiled.resize_axis(pixels, height, width, resample)
    return pixels


@cache
def pass_order() -> PassOrder | None:
    """The one with which the kernel matches the installed Pillow. None if there is none, or no kernel."""
    compiled = kernels.compiled()
    if not compiled:
        return None
    orders, random = _PASS_ORDERS, np.random.default_rng(0)
    for number, (old, new) in enumerate(_TRIALS):
        noise = random.integers(0, 256, (old[1], old[0], 4), np.uint8)
        resample = FILTERS[number % len(FILTERS)]
        expected = np.asarray(image_of(noise).resize(new, resample))
        orders = [
            order
            for order in orders
            if np.array_equal(resize_with(compiled, order, noise, new, resample)[..., :3], expected)
        ]
    return orders[0] if orders else None


def pixels_of(image: Image.Image | NDArray[np.uint8]) -> Pixels:
    """A copy, unless it is such an array already."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.shape[2:] not in ((3,), (4,)):
            raise ValueError(f"Expected bytes of RGB or RGBX, not {image.dtype} of shape {image.shape}.")
        if image.shape[2] == 4:
            return np.ascontiguousarray(image)
        image = Image.fromarray(image)  # Pillow pads several times as fast as numpy
    if image.mode not in ("RGB", "RGBX"):
        raise ValueError(f"Expected an RGB image, not {image.mode}.")
    image.load()
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    if pixels.size:
        core: Any = view_of(pixels).im  # since `Image.paste` would write to a copy of the view
        core.paste(image.im, (0, 0, *image.size))
    return pixels


def image_of(pixels: Pixels) -> Image.Image:
    """An RGB image with a copy of them."""
    data: Any = pixels
    return Image.frombytes("RGB", size_of(pixels), data, "raw", "RGBX")


def view_of(pixels: Pixels) -> Image.Image:
    """An RGBX image that shares their memory."""
    data: Any = pixels
    return Image.frombuffer("RGBX", size_of(pixels), data, "raw", "RGBX", 0, 1)


def size_of(pixels: Pixels) -> Size:
    return pixels.shape[1], pixels.shape[0]
