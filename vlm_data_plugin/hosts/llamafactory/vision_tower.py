"""Makes the model call its vision tower only once for each micro-batch.

A model calls its vision tower once for a batch's images, and again for its videos. Under DDP with reentrant gradient
checkpointing, each of the tower's gradients is then reported twice, which is an error. Under ZeRO-3 and FSDP, every
call all-gathers the weights, so the run hangs if another rank makes one call fewer. A dummy video in every batch would
fix the hang, but would cause the DDP error in every batch.

Qwen's vision towers treat images and videos alike, as patches on a grid of time, height and width. The model
distinguishes them only to compute the positions. So once the collator has computed the positions, this module passes
the videos as images.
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

# The model types whose `get_video_features` does exactly the same as their `get_image_features`.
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
    """Wraps the trainer's collator in a `JoiningCollator`, if a second call of the vision tower could break the run.

    That is the case with several ranks, if the weights are sharded or the vision tower is trained. `verify` checks each
    batch before its videos are joined to its images.
    """
    if trainer.args.world_size == 1:
        return
    is_sharded = trainer.is_fsdp_enabled or is_deepspeed_zero3_enabled()
    if is_sharded or _tower_trains(trainer.model):
        trainer.data_collator = JoiningCollator(trainer.data_collator, verify, trainer.model.config, is_sharded)


@dataclass(frozen=True)
class JoiningCollator:
    """Wraps the host's collator, and passes the videos as images in a batch that has both. The loss does not change."""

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

    start: int  # the index of its first token in the flattened `input_ids`
    grid: torch.Tensor
    patches: torch.Tensor


def _join(batch: Batch, config: PretrainedConfig) -> None:
    """Turns the batch's videos into images in place, sorted by position, because the model fills tokens in order."""
    input_ids = batch["input_ids"]
    is_image, is_video = input_ids == config.image_token_id, input_ids == config.video_token_id
    images = _items(is_image, batch["image_grid_thw"], batch["pixel_values"])
    videos = _items(is_video, batch.pop("video_grid_thw"), batch.pop("pixel_values_videos"))
    items = sorted(images + videos, key=lambda item: item.start)
    batch["input_ids"] = input_ids.masked_fill(is_video, config.image_token_id)
    batch["image_grid_thw"] = torch.stack([item.grid for item in items])
    batch["pixel_values"] = torch.cat([item.patches for item in items])


def _items(is_token: torch.Tensor, grids: torch.Tensor, patches: torch.Tensor) -> list[_Item]:
    """Splits the patches of one kind of media into items. `is_token` marks that kind's tokens in the batch."""
    positions = is_token.flatten().nonzero().flatten()
    sizes = grids.prod(-1)
    patches_per_token = len(patches) // len(positions)
    starts = positions[(sizes.cumsum(0) - sizes) // patches_per_token]
    return list(map(_Item, starts.tolist(), grids, patches.split(sizes.tolist())))


def _tower_trains(model: torch.nn.Module) -> bool:
    parts = COMPOSITE_MODELS.get(model.config.model_type)
    keys = parts.vision_model_keys if parts else ()
    return any(weight.requires_grad and key in name for name, weight in model.named_parameters() for key in keys)


@cache  # once in each process
def _warn_of_hanging() -> None:
    logger.warning(
        "A batch holds both images and videos, which this model takes in two calls of its vision tower. If another "
        "rank makes only one call, the run hangs. In that case, train with DDP and `use_reentrant_gc: false` "
        "instead of ZeRO-3 or FSDP."
    )
