"""Fixes the collation of packs in LLaMA-Factory 0.9.5.

Version 0.9.4 needs no fix. The format of a pack also differs between the versions, but the host builds the packs
itself.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from vlm_data_plugin.hosts.llamafactory.patches import Patches
from vlm_data_plugin.types import Batch


def fixing_packs() -> AbstractContextManager[None]:
    """Returns a context manager that fixes two bugs in how the collator of 0.9.5 handles packs.

    That collator extends the attention mask of a pack with no images twice, and computes no positions for the padding
    that it adds.
    """
    return Patches.PACK_POSITIONS.wrapped(_compute_fixed_positions)


def _compute_fixed_positions(
    stock: Callable[..., None],
    collator: object,
    features: Batch,
    media: dict[str, Any],
    packs: list[dict[str, Any]],
    *rest: Any,
) -> None:
    mask = features["attention_mask"]
    has_dummy_image = rest[-1]
    if not has_dummy_image:
        packs = [_ending_at(mask.shape[-1], pack) for pack in packs]
    stock(collator, features, media, packs, *rest)
    features["attention_mask"] = mask


def _ending_at(length: int, pack: dict[str, Any]) -> dict[str, Any]:
    """Returns `pack` with its last sequence, which is padding, extended to `length` to cover the collator's padding."""
    return {**pack, "sequence_boundaries": [*pack["sequence_boundaries"][:-1], length]}
