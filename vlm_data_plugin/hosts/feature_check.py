"""Checks that the media tokens of a batch match its features, which the model would otherwise crash on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.types import Row

# A rule yields media tokens, each with the number of features of every item in the batch that fills them.
_Rule = Callable[[Mapping[str, Any], Any], Iterator[tuple[str, list[int]]]]


def _by_grid(batch: Mapping[str, Any], processor: Any) -> Iterator[tuple[str, list[int]]]:
    for kind in "image", "video":
        grids = batch.get(f"{kind}_grid_thw")
        sizes = [] if grids is None else (grids.prod(-1) // processor.image_processor.merge_size**2).tolist()
        yield getattr(processor, f"{kind}_token"), sizes


def _by_tile(batch: Mapping[str, Any], processor: Any) -> Iterator[tuple[str, list[int]]]:
    yield processor.image_token, [processor.image_seq_length] * len(batch.get("pixel_values", ()))


def _by_patch(batch: Mapping[str, Any], processor: Any) -> Iterator[tuple[str, list[int]]]:
    side = processor.patch_size * getattr(processor, "spatial_merge_size", 1)
    yield processor.image_token, [int(h // side) * int(w // side) for h, w in batch.get("image_sizes", ())]


# For the rest, the hosts take their counts from the features themselves.
_RULES: dict[str, _Rule] = {
    "InternVLProcessor": _by_tile,
    "PixtralProcessor": _by_patch,
    "Qwen2VLProcessor": _by_grid,
    "Qwen2_5_VLProcessor": _by_grid,
    "Qwen3VLProcessor": _by_grid,
}


class FeatureCheck:
    def __init__(self, processor: Any, media_tokens: Iterable[str | None] = ()) -> None:
        self._processor = processor
        self._rule = _RULES.get(type(processor).__name__)
        own = (getattr(processor, f"{kind}_token", None) for kind in ("image", "video", "audio"))
        tokenizer = getattr(processor, "tokenizer", processor)
        special = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        self._tokens = sorted({token for token in (*own, *media_tokens) if isinstance(token, str) and token in special})

    def check_text(self, row: Row) -> None:
        """The model cannot tell a media token in the text from one that stands for media."""
        placeholders = {media.placeholder for media in row.media}
        for text in row.all_texts():
            for placeholder in placeholders:
                text = text.replace(placeholder, "")
            if token := next((token for token in self._tokens if token in reveal_placeholders(text)), None):
                raise BadRow(
                    Reason.TOKEN_MISMATCH, f"the text holds {token}, which this model keeps for media. Remove it."
                )

    def check_batch(self, batch: Mapping[str, Any]) -> None:
        if not self._rule or "input_ids" not in batch:
            return
        for token, sizes in self._rule(batch, self._processor):
            counts = (batch["input_ids"] == self._processor.tokenizer.convert_tokens_to_ids(token)).sum(-1).tolist()
            # Each row has to end where an item ends, so that the errors of two rows cannot cancel.
            if sum(counts) != sum(sizes) or not {0, *accumulate(sizes)}.issuperset(accumulate(counts)):
                raise BadRow(
                    Reason.TOKEN_MISMATCH, f"it has {sum(counts):,} {token} tokens for {sum(sizes):,} features."
                )
