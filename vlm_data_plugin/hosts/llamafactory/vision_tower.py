"""Has every micro-batch call the vision tower once.

A model calls its tower for a batch's images, and again for its videos. Under DDP, reentrant checkpointing then reports
each of the tower's gradients twice, which is an error. Under ZeRO-3 and FSDP, every call gathers the weights, and waits
for ranks that make one call fewer. A dummy video in every batch would cure only the hang, and make the error certain.

Qwen's towers take both kinds alike, as patches on a grid of time, height and width. So the videos go in among the
images, once the collator has worked out the positions, which is all that the model tells them apart for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from llamafactory.model.model_utils.visual import COMPOSITE_MODELS
from transformers import PretrainedConfig, Trainer
from transformers.integrations import is_deepspeed_zero3_enabled

from vlm_data_plugin.log import logger
from vlm_data_plugin.types import Batch, Collate, Features

# The types of model whose `get_video_features` does just what their `get_image_features` does.
_TAKE_VIDEOS_AS_IMAGES = (
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen2_5_omni_thinker",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_omni_moe_thinker",
    "qwen3_5",
    "qwen3_5_moe",
)


def call_tower_once(trainer: Trainer, verify: Callable[[Batch], None]) -> None:
    """Wraps the trainer's collator, in a run that a second call could stop."""
    if trainer.args.world_size == 1:
        return
    is_sharded = trainer.is_fsdp_enabled or is_deepspeed_zero3_enabled()
    if is_sharded or _tower_trains(trainer.model):
        trainer.data_collator = JoiningCollator(trainer.data_collator, verify, trainer.model.config, is_sharded)


@dataclass(frozen=True)
class JoiningCollator:
    """Gives the host's batch, and changes only one that holds both images and videos. Its loss stays the same."""

    collate: Collate
    verify: Callable[[Batch], None]  # raises BadRow if media tokens and features do not match
    config: PretrainedConfig
    is_sharded: bool

    def __call__(self, rows: list[Features]) -> Batch:
        batch = self.collate(rows)
        if "pixel_values" not in batch or "pixel_values_videos" not in batch:
            return batch
        # With `predict_with_generate`, the collator leaves the positions to the model.
        if self.config.model_type in _TAKE_VIDEOS_AS_IMAGES and "position_ids" in batch:
            self.verify(batch)
            _join(batch, self.config)
        elif self.is_sharded:
            _warn_of_hanging()
        return batch


class _Item(NamedTuple):
    """An image or a video of a batch."""

    start: int  # its first token, counting through all rows
    grid: torch.Tensor
    patches: torch.Tensor


def _join(batch: Batch, config: PretrainedConfig) -> None:
    """The model fills the image tokens in order, so the items are sorted by where they stand."""
    input_ids = batch["input_ids"]
    is_image, is_video = input_ids == config.image_token_id, input_ids == config.video_token_id
    images = _items(is_image, batch["image_grid_thw"], batch["pixel_values"])
    videos = _items(is_video, batch.pop("video_grid_thw"), batch.pop("pixel_values_videos"))
    items = sorted(images + videos, key=lambda item: item.start)
    batch["input_ids"] = input_ids.masked_fill(is_video, config.image_token_id)
    batch["image_grid_thw"] = torch.stack([item.grid for item in items])
    batch["pixel_values"] = torch.cat([item.patches for item in items])


def _items(is_token: torch.Tensor, grids: torch.Tensor, patches: torch.Tensor) -> list[_Item]:
    places = is_token.flatten().nonzero().flatten()
    sizes = grids.prod(-1)
    patches_per_token = len(patches) // len(places)
    starts = places[(sizes.cumsum(0) - sizes) // patches_per_token]
    return list(map(_Item, starts.tolist(), grids, patches.split(sizes.tolist())))


def _tower_trains(model: torch.nn.Module) -> bool:
    parts = COMPOSITE_MODELS.get(model.config.model_type)
    keys = parts.vision_model_keys if parts else ()
    return any(weight.requires_grad and key in name for name, weight in model.named_parameters() for key in keys)


@cache  # once in each process
def _warn_of_hanging() -> None:
    logger.warning(
        "A batch holds both images and videos, which this model takes in two calls. If another rank makes only one, "
        "the run hangs. Then train with DDP and `use_reentrant_gc: false`, in place of ZeRO-3 or FSDP."
    )
