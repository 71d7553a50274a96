"""Writes bytes as floats, by a table for each channel, in the order in which a vision model takes them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vlm_data_plugin.media import kernels

Frames = NDArray[np.uint8]  # frames, channels, height, width, with any strides. An image is one frame
Tables = NDArray[np.float32]  # channels, 256


class UnevenSize(ValueError):
    """An image is no whole number of tiles or patches."""


def write_tiles(images: Sequence[Frames], tables: Tables, target: NDArray[np.float32]) -> None:
    """As InternVL takes them. Each image is cut up in reading order, into a `target` of tiles, channels, y and x."""
    _, channels, height, width = target.shape
    start = 0
    for image in images:
        rows, columns = _grid(image, height, width)
        tiles = image.reshape(channels, rows, height, columns, width).transpose(1, 3, 0, 2, 4)
        _look_up(tiles, tables, target[start : start + rows * columns].reshape(tiles.shape))
        start += rows * columns
    if start != len(target):
        raise ValueError(f"The images make {start} tiles, and not {len(target)}.")


def write_patches(
    frames: Frames, tables: Tables, target: NDArray[np.float32], side: int, merged: int, depth: int
) -> None:
    """As Qwen-VL takes them. A row of `target` is a patch, `side` pixels square and `depth` frames deep.

    Patches come in blocks of `merged` by `merged`. The last frame is repeated to make up the depth.
    """
    channels = frames.shape[1]
    rows, columns = _grid(frames, side * merged, side * merged)
    slabs = target.reshape(-1, rows, columns, merged, merged, channels, depth, side, side).swapaxes(5, 6)
    for start, slab in zip(range(0, len(frames), depth), slabs, strict=True):
        group = frames[start : start + depth]
        if 1 < len(group) < depth:
            group = group[np.minimum(np.arange(depth), len(group) - 1)]
        blocks = group.reshape(-1, channels, rows, merged, side, columns, merged, side)
        _look_up(np.broadcast_to(blocks.transpose(2, 5, 3, 6, 0, 1, 4, 7), slab.shape), tables, slab)


def _grid(frames: Frames, height: int, width: int) -> tuple[int, int]:
    if frames.shape[2] % height or frames.shape[3] % width:
        raise UnevenSize
    return frames.shape[2] // height, frames.shape[3] // width


def _look_up(source: NDArray[np.uint8], tables: Tables, target: NDArray[np.float32]) -> None:
    compiled = kernels.compiled()
    if compiled:
        compiled.look_up(source, tables, target)
        return
    for values, floats in zip(source, target, strict=True):  # few at a time, since numpy widens each index to 8 bytes
        if values.strides[-4] == 0:
            values = values[..., :1, :, :, :]  # a repeated frame is looked up once
        for channel, table in enumerate(tables):
            floats[..., channel, :, :] = table.take(values[..., channel, :, :], mode="wrap")
