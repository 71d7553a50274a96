"""Makes all ranks of a sharded model call the same media encoders, so that no rank waits forever for the others.

ms-swift adds a dummy image to a batch without images only for some models, and for most of those models only under
DeepSpeed.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from PIL import Image
from transformers import Trainer

from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.rows import PLACEHOLDERS
from vlm_data_plugin.hosts.swift.versions import Template
from vlm_data_plugin.media.audio import silence
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.types import IGNORED_LABEL, Batch, Kind, Media, Row, Shape

_SIDE = 64
_FEATURE_KEYS: dict[Kind, str] = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}


def call_same_encoders(trainer: Trainer, template: Template, encoder: Encoder) -> None:
    """Makes every rank call the same media encoders, for a trainer whose model is sharded by DeepSpeed or FSDP.

    If the template passes batches to the model unchanged, `DummyMedia` adds the missing media. For other templates,
    ms-swift's own dummy image is turned on under FSDP too.
    """
    if type(template)._post_encode is Template._post_encode:  # the model gets the batch exactly as collated
        Patches.PREPARE_INPUTS.wrap(DummyMedia(trainer, encoder).add_where_needed, on=trainer)
    elif trainer.is_fsdp_enabled:
        for name, module in list(sys.modules.items()):
            if name.startswith("swift.") and {"template", "model"} & set(name.split(".")):
                Patches.WANTS_DUMMY.wrap(lambda stock: True, on=module)


class DummyMedia:
    """Prepends masked dummy media to a batch that lacks a kind of media that another rank's batch has."""

    def __init__(self, trainer: Trainer, encoder: Encoder) -> None:
        self._trainer, self._encoder = trainer, encoder

    def add_where_needed(self, stock: Callable[[Batch], Batch], batch: Batch) -> Batch:
        """Adds the missing kinds of media to `batch`, and then calls `stock`, the Trainer's `_prepare_inputs`.

        This method runs an all-reduce. That is safe because every rank calls `_prepare_inputs` for each batch, in
        training and in evaluation.
        """
        if "input_ids" not in batch:  # a batch for generation, which is not encoded yet
            return stock(batch)
        device = self._trainer.args.device
        on_any_rank = torch.tensor([int(key in batch) for key in _FEATURE_KEYS.values()], device=device)
        dist.all_reduce(on_any_rank)
        for (kind, key), is_needed in zip(_FEATURE_KEYS.items(), on_any_rank.tolist(), strict=True):
            if is_needed and key not in batch:
                batch = _with_masked_prefix(batch, self._collate_dummies(kind, len(batch["input_ids"])))
        return stock(batch)

    def _collate_dummies(self, kind: Kind, sequences: int) -> Batch:
        """Returns a batch with dummy media in every sequence, since some models take their media row by row."""
        placeholder = PLACEHOLDERS[kind]
        media = {
            "image": Media(kind, Image.new("RGB", (_SIDE, _SIDE)), placeholder),
            "video": Media(kind, "", placeholder, shape=Shape(_SIDE, _SIDE, frames=4, seconds=1), blank=True),
            "audio": Media(kind, silence(1), placeholder),
        }[kind]
        messages = {"role": "user", "content": placeholder}, {"role": "assistant", "content": "."}
        features = self._encoder.encode(Row(messages, (media,))).load()
        if self._encoder.scores_sequences:  # the trainer's collator takes only whole rows, not single sequences
            return self._trainer.template._data_collator([dict(features) for _ in range(sequences)])
        rows = sequences // self._encoder.sequences_per_row
        return self._trainer.data_collator([dict(features) for _ in range(rows)])


def _with_masked_prefix(batch: Batch, dummies: Batch) -> Batch:
    """Returns `batch` with the tokens of `dummies` prepended and the features of `dummies` added.

    The dummy tokens are masked in the loss, and no real token attends to them.
    """
    device, length = batch["input_ids"].device, batch["input_ids"].shape[1]

    def has_value_per_token(value: Any, of: Batch) -> bool:
        return isinstance(value, torch.Tensor) and value.shape[:2] == of["input_ids"].shape

    merged = {**dummies, **batch}
    for key, value in merged.items():
        prefix = dummies.get(key)
        if has_value_per_token(prefix, dummies) and key not in batch:
            value = prefix.new_zeros((len(prefix), length, *prefix.shape[2:]))
        elif not has_value_per_token(batch.get(key), batch):
            continue
        if prefix is None or key in ("labels", "attention_mask", "loss_scale"):
            shape = (*dummies["input_ids"].shape, *value.shape[2:])
            prefix = value.new_full(shape, IGNORED_LABEL if key == "labels" else 0)
        merged[key] = torch.cat([prefix.to(device), value.to(device)], dim=1)
    return merged
