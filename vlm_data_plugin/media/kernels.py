"""Calls kernels.c, where it was compiled. Whatever uses it has a slower way to the same result."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.ctypeslib import ndpointer
from numpy.typing import NDArray

LIBRARY = Path(__file__).with_name("libkernels.so")  # hatch_build.py makes it
LONGEST_SIDE = 2**20

_BAD_ARGUMENT, _NO_MEMORY = 1, 2


class Kernels:
    """The compiled loops. Each releases the GIL, and raises ValueError for arrays that it cannot take.

    `portable` keeps to the plain C that every processor but an x86-64 with AVX2 runs.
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
        """One of Pillow's two passes, over four-byte pixels. Either the height or the width changes."""
        if pixels.shape[2:] != (4,) or max(height, width) > LONGEST_SIDE:
            raise ValueError(f"Cannot resize an array of shape {pixels.shape} to {width} x {height}.")
        result = np.empty((height, width, 4), np.uint8)
        images = [value for image in (pixels, result) for value in (image, image.nbytes, *image.shape[:2])]
        self._call("resize_axis", *images, resample, not self.uses_avx2)
        return result

    def look_up(self, source: NDArray[np.uint8], tables: NDArray[np.float32], target: NDArray[np.float32]) -> None:
        """Sets `target[..., frame, channel, y, x]` to `tables[channel, source[..., frame, channel, y, x]]`.

        Both may be any view, so long as the target has no gaps along y and x.
        """
        if source.shape != target.shape or tables.shape[1:] != (256,):
            raise ValueError(f"Cannot look up {source.shape} in {tables.shape} to give {target.shape}.")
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
            raise ValueError(f"{name} cannot take these sizes, or this filter.")


@cache
def compiled() -> Kernels | None:
    """None if they were not built, or were built for another machine."""
    try:
        return Kernels(LIBRARY)
    except OSError:
        return None
