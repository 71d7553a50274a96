"""Resizes images several times faster than Pillow, with identical pixels.

The compiled kernel is used only after it has matched the installed Pillow on test images. If the kernel does not match
or was not built, Pillow does the resizing.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_data_plugin.media import kernels

Pixels = NDArray[np.uint8]  # (height, width, 4) in RGBX order, as Pillow and libjpeg store pixels
Size = tuple[int, int]  # width, height
PassOrder = Callable[[Size, Size], bool]  # takes the old and the new size; True if the height is resized first

FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)

# Pillow rounds to bytes between its two passes, so the order of the passes affects the pixels. Pillow has changed its
# rule for that order twice.
_PASS_ORDERS: list[PassOrder] = [
    lambda old, new: new[1] < old[1] and old[1] - new[1] > 2 * (old[0] - new[0]),  # since Pillow 13
    lambda old, new: new[1] < old[1] and old[1] > 100 * old[0],  # since Pillow 12.2
    lambda old, new: False,
]
_TRIALS: list[tuple[Size, Size]] = [
    ((64, 48), (27, 20)),
    ((21, 17), (40, 35)),
    ((700, 6), (90, 4)),  # wide
    ((6, 700), (4, 90)),  # tall
    ((6, 600), (4, 596)),  # exactly at the threshold of both rules
    ((6, 601), (4, 596)),  # just past both thresholds
    ((30, 30), (50, 20)),
    ((30, 30), (50, 35)),
    ((30, 30), (20, 50)),
]


def resize(image: Image.Image | NDArray[np.uint8], size: Size, resample: int = Image.Resampling.BICUBIC) -> Pixels:
    """Returns exactly the pixels that `Image.resize` would return, as an RGBX array.

    Args:
        image: An RGB image, or an RGB or RGBX array. An RGBX array is the fastest.
        size: The new width and height.
        resample: A Pillow filter.

    Returns:
        The pixels, in which the fourth byte is padding with no defined value. An RGBX array that already has the right
        size is returned without a copy.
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
    """Resizes `pixels` with the compiled kernel, one axis at a time. `order` decides which axis comes first."""
    old_width, old_height = size_of(pixels)
    halfway = (old_width, size[1]) if order(size_of(pixels), size) else (size[0], old_height)
    for width, height in halfway, size:
        if (width, height) != size_of(pixels):
            pixels = compiled.resize_axis(pixels, height, width, resample)
    return pixels


@cache
def pass_order() -> PassOrder | None:
    """Returns the pass order with which the kernel matches the installed Pillow.

    Returns None if no order matches, or if the kernel is unavailable.
    """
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
    """Returns the pixels as a contiguous RGBX array. The result is a copy, unless `image` is already such an array.

    Raises:
        ValueError: If `image` is not 8-bit RGB, RGBX or RGBA.
    """
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.shape[2:] not in ((3,), (4,)):
            raise ValueError(f"Expected a uint8 RGB or RGBX array, not {image.dtype} of shape {image.shape}.")
        if image.shape[2] == 4:
            return np.ascontiguousarray(image)
        image = Image.fromarray(image)  # Pillow adds the fourth byte several times faster than numpy
    if image.mode not in ("RGB", "RGBX", "RGBA"):
        raise ValueError(f"Expected an RGB image, not {image.mode}.")
    image.load()
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    if pixels.size:
        core: Any = view_of(pixels).im  # use the core object, since `Image.paste` would write to a copy of the view
        core.paste(image.im, (0, 0, *image.size))
    return pixels


def image_of(pixels: Pixels) -> Image.Image:
    """Returns an RGB image that holds a copy of `pixels`."""
    data: Any = pixels
    return Image.frombytes("RGB", size_of(pixels), data, "raw", "RGBX")


def view_of(pixels: Pixels) -> Image.Image:
    """Returns an RGBX image that shares its memory with `pixels`."""
    data: Any = pixels
    return Image.frombuffer("RGBX", size_of(pixels), data, "raw", "RGBX", 0, 1)


def size_of(pixels: Pixels) -> Size:
    """Returns the width and the height of `pixels`."""
    return pixels.shape[1], pixels.shape[0]
