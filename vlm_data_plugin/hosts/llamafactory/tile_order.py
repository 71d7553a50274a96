"""Keeps InternVL's tiles in the order of their tokens.

InternVL uses the same token and the same tensor of tiles for images and for video frames. The multimodal plugin fills
that tensor with all the images of a batch and then all the videos. So a video that comes before an image swaps pixels
with that image, even if the two are in different rows.

The host does keep the order within one list, also in preference pairs, packs and batches. So this module puts the
videos into the list of images, in the order of their placeholders.
"""

import itertools
import re
from typing import Any

import torch
from llamafactory.data.mm_plugin import BasePlugin, InternVLPlugin

from vlm_data_plugin.hosts.llamafactory.decoding import VideoPath, extended
from vlm_data_plugin.hosts.llamafactory.messages import PLACEHOLDERS
from vlm_data_plugin.types import Features, MediaSource, Row


class _TilesInOrder:
    """A mixin that lets InternVL's multimodal plugin accept videos in the list of images."""

    def get_mm_inputs(self, images: list[MediaSource], videos: list[MediaSource], *rest: Any) -> Any:
        stock = super().get_mm_inputs  # type: ignore[misc]
        runs = itertools.groupby([*images, *videos], lambda item: isinstance(item, VideoPath | list))
        parts = [stock([], list(run), *rest) if is_video else stock(list(run), [], *rest) for is_video, run in runs]
        return parts[0] if len(parts) == 1 else {"pixel_values": torch.cat([part["pixel_values"] for part in parts])}


def keeping_tile_order(plugin: BasePlugin) -> BasePlugin:
    """Returns a copy of InternVL's multimodal plugin that keeps tiles in order.

    Any other multimodal plugin is returned unchanged, because it keeps images and videos in separate tensors.
    """
    return extended(plugin, _TilesInOrder) if isinstance(plugin, InternVLPlugin) else plugin


def visual_features(plugin: BasePlugin, row: Row, images: list[MediaSource], videos: list[MediaSource]) -> Features:
    """Returns the `images` and `videos` features of a row, in the form that a collator with this `plugin` takes."""
    if not isinstance(plugin, _TilesInOrder):
        return {"images": images, "videos": videos}
    items = {PLACEHOLDERS["image"]: iter(images), PLACEHOLDERS["video"]: iter(videos)}
    pattern = "|".join(map(re.escape, items))
    placeholders = [found for text in row.texts() for found in re.findall(pattern, text)]
    return {"images": [next(items[placeholder]) for placeholder in placeholders], "videos": []}
