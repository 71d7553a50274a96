"""All that differs between LLaMA-Factory 0.9.5 and 0.9.4. The format of a pack does too, but the host builds those."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vlm_data_plugin.hosts.api import Shape
from vlm_data_plugin.hosts.llamafactory.patches import Patches


def mending_packs() -> AbstractContextManager[None]:
    """0.9.5 lengthens the mask of a pack with no images twice, and gives no positions to the collator's padding."""
    return Patches.PACK_POSITIONS.wrapped(_mend)


def true_timestamps(processor: Any, thinned: Shape | None) -> AbstractContextManager[None]:
    """For Qwen3-VL, 0.9.4 takes frames to be `video_fps` apart, however few there are."""
    if not thinned:
        return nullcontext()
    true_fps = max(thinned.frames - 1, 1) / max(thinned.seconds, 0.01)

    def at_true_rate(stock: Callable[..., Any], frames: Any, fps: float, *rest: Any) -> Any:
        return stock(frames, min(fps, true_fps), *rest)

    return Patches.TIMESTAMPS.wrapped(at_true_rate, on=processor)


def _mend(stock: Callable[..., None], collator: Any, features: Any, media: Any, packs: Any, *rest: Any) -> None:
    mask, has_dummy_image = features["attention_mask"], rest[-1]
    if not has_dummy_image:  # the last stretch of a pack is its padding
        ends = [[*pack["sequence_boundaries"][:-1], mask.shape[-1]] for pack in packs]
        packs = [{**pack, "sequence_boundaries": each} for pack, each in zip(packs, ends, strict=True)]
    stock(collator, features, media, packs, *rest)
    features["attention_mask"] = mask
