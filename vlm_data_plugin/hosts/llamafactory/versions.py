"""All that differs between LLaMA-Factory 0.9.5 and 0.9.4. The format of a pack does too, but the host builds those."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from transformers import ProcessorMixin

from vlm_data_plugin.hosts.api import Batch, Shape
from vlm_data_plugin.hosts.llamafactory.patches import Patches


def mending_packs() -> AbstractContextManager[None]:
    """0.9.5 lengthens the mask of a pack with no images twice, and gives no positions to the collator's padding."""
    return Patches.PACK_POSITIONS.wrapped(_mend)


def true_timestamps(processor: ProcessorMixin, thinned: Shape | None) -> AbstractContextManager[None]:
    """For Qwen3-VL, 0.9.4 takes frames to be `video_fps` apart, however few there are."""
    if not thinned:
        return nullcontext()
    true_fps = max(thinned.frames - 1, 1) / max(thinned.seconds, 0.01)

    def at_true_rate(stock: Callable[..., Any], frames: list[int], fps: float, *rest: Any) -> Any:
        return stock(frames, min(fps, true_fps), *rest)

    return Patches.TIMESTAMPS.wrapped(at_true_rate, on=processor)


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
