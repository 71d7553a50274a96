"""Calls the compiled code of kernels.c, if it was built. Every caller has a slower fallback with the same result."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.ctypeslib import ndpointer
from numpy.typing import NDArray

LIBRARY = Path(__file__).with_name("libkernels.so")  # built by hatch_build.py
LONGEST_SIDE = 2**20

_BAD_ARGUMENT, _NO_MEMORY = 1, 2


class Kernels:
    """The compiled loops. Each method releases the GIL, and raises ValueError for arrays that it does not support.

    Args:
        path: The shared library.
        portable: Whether to use the plain C loops even on an x86-64 processor with AVX2. All other processors always
            use the plain C loops.
    """

    def __init__(self, path: Path, portable: bool = False) -> None:
        self._library = library = ctypes.CDLL(str(path))
        self.uses_avx2 = not portable and bool(library.has_avx2())
        size, integer = ctypes.c_ssize_t, ctypes.c_int
        sizes = ctypes.POINTER(size)
        image: list[Any] = [ndpointer(np.uint8, flags="C_CONTIGUOUS"), size, size, size]
        library.resize_axis.argtypes = [*image, *image, integer, integer]
        source, target = ndpointer(np.uint8), ndpointer(np.float32, flags=("ALIGNED", "WRITEABLE"))
        tables = ndpointer(np.float32, flags=("ALIGNED", "C_CONTIGUOUS"))
        library.look_up.argtypes = [source, sizes, target, sizes, sizes, integer, tables, size]

    def resize_axis(self, pixels: NDArray[np.uint8], height: int, width: int, resample: int) -> NDArray[np.uint8]:
        """Resizes four-byte pixels along one axis, like one of the two passes of Pillow's resize.

        Exactly one of `height` and `width` must differ from the size of `pixels`. `resample` is a Pillow filter.
        """
        if pixels.shape[2:] != (4,) or max(height, width) > LONGEST_SIDE:
            raise ValueError(f"Cannot resize an array of shape {pixels.shape} to {width} x {height}.")
        result = np.empty((height, width, 4), np.uint8)
        images = [value for image in (pixels, result) for value in (image, image.nbytes, *image.shape[:2])]
        self._call("resize_axis", *images, resample, not self.uses_avx2)
        return result

    def look_up(self, source: NDArray[np.uint8], tables: NDArray[np.float32], target: NDArray[np.float32]) -> None:
        """Sets `target[..., frame, channel, y, x]` to `tables[channel, source[..., frame, channel, y, x]]`.

        `source` and `target` may have any strides, except that `target` must be contiguous along y and x.
        """
        if source.shape != target.shape or tables.shape[1:] != (256,):
            raise ValueError(
                f"The source {source.shape} and the target {target.shape} must have the same shape, "
                f"and the tables {tables.shape} must have 256 columns."
            )
        arrays = source, source.ctypes.strides, target, target.ctypes.strides
        self._call("look_up", *arrays, source.ctypes.shape, source.ndim, tables, len(tables))

    def _call(self, name: str, *arguments: object) -> None:
        try:
            status = getattr(self._library, name)(*arguments)
        except ctypes.ArgumentError as error:
            raise ValueError(f"{name}: {error}") from error
        if status == _NO_MEMORY:
            raise MemoryError
        if status == _BAD_ARGUMENT:
            raise ValueError(f"{name} does not support these array sizes or this filter.")


@cache
def compiled() -> Kernels | None:
    """Returns the compiled loops, or None if the library was not built or was built for another machine."""
    try:
        return Kernels(LIBRARY)
    except OSError:
        return None
