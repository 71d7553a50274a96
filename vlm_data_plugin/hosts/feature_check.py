"""Checks that the media tokens of a batch match its features, which the model would otherwise crash on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.types import KINDS, Batch, Row

if TYPE_CHECKING:
    from transformers import ProcessorMixin

# Each media token, with the number of features of every item in the batch that fills it.
_FeatureCounts = Iterator[tuple[str, list[int]]]
_Rule = Callable[[Batch, "ProcessorMixin"], _FeatureCounts]


def _by_grid(batch: Batch, processor: "ProcessorMixin") -> _FeatureCounts:
    for kind in "image", "video":
        grids = batch.get(f"{kind}_grid_thw")
        sizes = [] if grids is None else (grids.prod(-1) // processor.image_processor.merge_size**2).tolist()
        yield getattr(processor, f"{kind}_token"), sizes


def _by_tile(batch: Batch, processor: "ProcessorMixin") -> _FeatureCounts:
    tiles = len(batch.get("pixel_values", ()))
    yield processor.image_token, [processor.image_seq_length] * tiles


def _by_patch(batch: Batch, processor: "ProcessorMixin") -> _FeatureCounts:
    side = processor.patch_size * getattr(processor, "spatial_merge_size", 1)
    sizes = [int(height // side) * int(width // side) for height, width in batch.get("image_sizes", ())]
    yield processor.image_token, sizes


# For the rest, the hosts take their counts from the features themselves.
_RULES: dict[str, _Rule] = {
    "InternVLProcessor": _by_tile,
    "PixtralProcessor": _by_patch,
    "Qwen2VLProcessor": _by_grid,
    "Qwen2_5_VLProcessor": _by_grid,
    "Qwen3VLProcessor": _by_grid,
}


class FeatureCheck:
    """Raises BadRow for text or a batch whose media tokens the model could not match to features.

    `processor` may be a bare tokenizer, or None. `media_tokens` are any that the host knows beyond the processor's.
    """

    def __init__(self, processor: "ProcessorMixin", media_tokens: Iterable[str | None] = ()) -> None:
        self._processor = processor
        self._rule = _RULES.get(type(processor).__name__)
        own = (getattr(processor, f"{kind}_token", None) for kind in KINDS)
        tokenizer = getattr(processor, "tokenizer", processor)
        special = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        self._tokens = sorted({token for token in (*own, *media_tokens) if isinstance(token, str) and token in special})

    def check_text(self, row: Row) -> None:
        """The model cannot tell a media token in the text from one that stands for media."""
        placeholders = {media.placeholder for media in row.media}
        for text in row.all_texts():
            for placeholder in placeholders:
                text = text.replace(placeholder, "")
            text = reveal_placeholders(text)
            for token in self._tokens:
                if token in text:
                    raise BadRow(
                        Reason.TOKEN_MISMATCH, f"the text holds {token}, which this model keeps for media. Remove it."
                    )

    def check_batch(self, batch: Batch) -> None:
        """A script's own collator may give a batch of any form. Only the one that models take can be checked."""
        if not self._rule or not isinstance(batch, Mapping) or getattr(batch.get("input_ids"), "ndim", 0) != 2:
            return
        for token, sizes in self._rule(batch, self._processor):
            token_id = self._processor.tokenizer.convert_tokens_to_ids(token)
            counts = (batch["input_ids"] == token_id).sum(-1).tolist()  # of each row
            # Each row has to end where an item ends, so that the errors of two rows cannot cancel.
            item_ends = {0, *accumulate(sizes)}
            if sum(counts) != sum(sizes) or not item_ends.issuperset(accumulate(counts)):
                raise BadRow(
                    Reason.TOKEN_MISMATCH, f"it has {sum(counts):,} {token} tokens for {sum(sizes):,} features."
                )
