"""All that differs between LLaMA-Factory 0.9.5 and 0.9.4. The format of a pack does too, but the host builds those."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from llamafactory.data import MultiModalDataCollatorForSeq2Seq as Collator

from vlm_data_plugin.hosts.seams import replaced

_POSITIONS_OF_PACKS = "_compute_rope_position_ids_with_packing"


def mending_packs() -> AbstractContextManager[None]:
    """0.9.5 lengthens the mask of a pack with no images twice for its dummy image, and the model crashes on that."""
    return replaced(Collator, _POSITIONS_OF_PACKS, _mend) if hasattr(Collator, _POSITIONS_OF_PACKS) else nullcontext()


def _mend(stock: Callable[..., None], collator: Any, features: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    mask = features["attention_mask"]
    stock(collator, features, *args, **kwargs)
    features["attention_mask"] = mask
