"""All that differs between LLaMA-Factory 0.9.5 and 0.9.4. The format of a pack does too, but the host builds those."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from vlm_data_plugin.hosts.llamafactory.patches import Patches
from vlm_data_plugin.types import Batch


def mending_packs() -> AbstractContextManager[None]:
    """0.9.5 lengthens the mask of a pack with no images twice, and gives no positions to the collator's padding."""
    return Patches.PACK_POSITIONS.wrapped(_mend)


def _mend(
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
    """The last sequence of a pack is its padding, so it takes in the collator's too."""
    return {**pack, "sequence_boundaries": [*pack["sequence_boundaries"][:-1], length]}
