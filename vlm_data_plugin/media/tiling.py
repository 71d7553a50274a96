"""Converts pixel bytes to floats with one lookup table per channel, in the layout that a vision model takes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vlm_data_plugin.media import kernels

Frames = NDArray[np.uint8]  # (frames, channels, height, width), with any strides; an image is one frame
Tables = NDArray[np.float32]  # (channels, 256): the float for each byte value


class UnevenSize(ValueError):
    """The size of an image is not a whole number of tiles or patches."""


def write_tiles(images: Sequence[Frames], tables: Tables, target: NDArray[np.float32]) -> None:
    """Cuts each image into tiles in reading order, and writes the tiles to `target` in InternVL's layout.

    `target` has the shape (tiles, channels, height, width).

    Raises:
        UnevenSize: If an image is not a whole number of tiles.
        ValueError: If the images do not have as many tiles as `target`.
    """
    _, channels, height, width = target.shape
    start = 0
    for image in images:
        rows, columns = _grid(image, height, width)
        tiles = image.reshape(channels, rows, height, columns, width).transpose(1, 3, 0, 2, 4)
        _look_up(tiles, tables, target[start : start + rows * columns].reshape(tiles.shape))
        start += rows * columns
    if start != len(target):
        raise ValueError(f"The images have {start} tiles, but the target has {len(target)}.")


def write_patches(
    frames: Frames, tables: Tables, target: NDArray[np.float32], side: int, merged: int, depth: int
) -> None:
    """Cuts frames into patches, and writes the patches to `target` in Qwen-VL's layout.

    Args:
        frames: The frames of a video, or an image as one frame.
        tables: The float for each byte value of each channel.
        target: The output, with one row per patch.
        side: The width and height of a patch, in pixels.
        merged: Patches are ordered in blocks of `merged` by `merged`.
        depth: The number of frames in a patch. The last frame is repeated to fill the last patches.

    Raises:
        UnevenSize: If a frame is not a whole number of blocks.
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
    # Convert one slice at a time, since numpy widens each index to 8 bytes.
    for values, floats in zip(source, target, strict=True):
        if values.strides[-4] == 0:
            values = values[..., :1, :, :, :]  # a repeated frame is looked up once
        for channel, table in enumerate(tables):
            floats[..., channel, :, :] = table.take(values[..., channel, :, :], mode="wrap")
