"""Joins the features of rows, either into a padded batch or into one packed sequence."""

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.types import IGNORED_LABEL, Features

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PER_TOKEN = ("input_ids", "labels", "attention_mask", "token_type_ids", "mm_token_type_ids")

# The model types for which tests show that packed rows do not attend to each other if each row's positions start at 0.
_KEEP_PACKED_ROWS_APART = ("qwen2_5_vl", "qwen3_vl", "internvl", "llava")


def pad_together(rows: Sequence[Features], fillers: Mapping[str, int], multiple: int = 1) -> Features:
    """Returns a batch of `rows`, with each feature padded on the right and concatenated along its first axis.

    Args:
        rows: The features of each row. A row may lack some features, such as `pixel_values`.
        fillers: The padding value of each feature, by name. Any other feature is padded with zeros.
        multiple: The length of the per-token features is rounded up to a multiple of this number.
    """
    names = dict.fromkeys(name for row in rows for name in row)
    return {
        name: _joined(
            [torch.as_tensor(row[name]) for row in rows if name in row],
            fillers.get(name, 0),
            multiple if name in PER_TOKEN else 1,
        )
        for name in names
    }


def concatenate(rows: Sequence[Features]) -> Features:
    """Returns a batch with one sequence, in which the tokens of `rows` follow each other."""
    joined = pad_together([{name: row[name] for name in row if name not in PER_TOKEN} for row in rows], {})
    for name in PER_TOKEN:
        if any(name in row for row in rows):
            joined[name] = torch.cat([row.get(name, torch.zeros_like(row["input_ids"])) for row in rows], dim=1)
    return joined


class Packer:
    """Packs rows into one sequence for a given model.

    transformers keeps packed rows from attending to each other if the model gets `position_ids` that restart for each
    row, no attention mask and no cache. The constructor raises StreamError for a model type that is not known to do so.
    """

    def __init__(self, model: "PreTrainedModel") -> None:
        model_type = model.config.model_type
        if model_type not in _KEEP_PACKED_ROWS_APART:
            raise StreamError(
                f"Packed rows might attend to each other in a {model_type} model. Leave out `pack_for`, or use a model "
                f"of type {', '.join(_KEEP_PACKED_ROWS_APART)}."
            )
        # `get_rope_index` reads only the model's config and no weights, so a worker can call it.
        owners = (module for module in model.modules() if hasattr(type(module), "get_rope_index"))
        self._rope_index = getattr(next(owners, None), "get_rope_index", None)

    def __call__(self, rows: Sequence[Features]) -> Features:
        batch = concatenate(rows)
        batch["position_ids"] = torch.cat(list(map(self._positions, rows)), dim=-1)
        # Mask the first token of each row, so that the end of one row is not trained to predict the next row.
        batch["labels"][0, batch["position_ids"].flatten(0, -2)[0] == 0] = IGNORED_LABEL
        del batch["attention_mask"]
        return batch | {"use_cache": False}

    def _positions(self, row: Features) -> torch.Tensor:
        """Returns the `position_ids` of one row. Qwen-VL gets four sets: for the text, time, height and width."""
        in_text = torch.arange(row["input_ids"].shape[1])[None]
        if not self._rope_index:
            return in_text
        wanted = inspect.signature(self._rope_index).parameters
        given = {"mm_token_type_ids": torch.zeros_like(in_text), **row}
        in_space, _ = self._rope_index(**{name: given[name] for name in wanted if name in given})
        return torch.cat([in_text[None], in_space])


def _joined(tensors: list[torch.Tensor], filler: int, multiple: int) -> torch.Tensor:
    """Concatenates tensors along the first axis, and pads the other axes to a common size."""
    if len(tensors) == 1 and multiple == 1:
        return tensors[0]
    shape = [max(sizes) + -max(sizes) % multiple for sizes in zip(*(each.shape[1:] for each in tensors), strict=True)]
    joined = tensors[0].new_full((sum(map(len, tensors)), *shape), filler)
    start = 0
    for tensor in tensors:
        stop = start + len(tensor)
        unpadded = [slice(size) for size in tensor.shape[1:]]
        joined[(slice(start, stop), *unpadded)] = tensor
        start = stop
    return joined
