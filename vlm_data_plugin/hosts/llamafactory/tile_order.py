"""Keeps InternVL's tiles in the order of their tokens.

Its images and frames share one token, and one tensor of tiles. The host's plugin fills that with all of a batch's
images and then all of its videos, so a video that comes before an image swaps pixels with it, even across rows.
The host keeps one list in order through pairs, packs and batches. So here the videos travel in the list of images.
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
    """A mixin for the host's plugin, which takes videos among the images."""

    def get_mm_inputs(self, images: list[MediaSource], videos: list[MediaSource], *rest: Any) -> Any:
        stock = super().get_mm_inputs  # type: ignore[misc]
        runs = itertools.groupby([*images, *videos], lambda item: isinstance(item, VideoPath | list))
        parts = [stock([], list(run), *rest) if is_video else stock(list(run), [], *rest) for is_video, run in runs]
        return parts[0] if len(parts) == 1 else {"pixel_values": torch.cat([part["pixel_values"] for part in parts])}


def keeping_tile_order(plugin: BasePlugin) -> BasePlugin:
    """Other plugins keep images and videos apart, and are returned as they are."""
    return extended(plugin, _TilesInOrder) if isinstance(plugin, InternVLPlugin) else plugin


def visual_features(plugin: BasePlugin, row: Row, images: list[MediaSource], videos: list[MediaSource]) -> Features:
    """The row's media, as a collator with this plugin takes them."""
    if not isinstance(plugin, _TilesInOrder):
        return {"images": images, "videos": videos}
    items = {PLACEHOLDERS["image"]: iter(images), PLACEHOLDERS["video"]: iter(videos)}
    pattern = "|".join(map(re.escape, items))
    placeholders = [found for text in row.texts() for found in re.findall(pattern, text)]
    return {"images": [next(items[placeholder]) for placeholder in placeholders], "videos": []}
