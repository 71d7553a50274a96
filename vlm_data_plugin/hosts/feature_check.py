"""Checks that all the media of a row reaches the model, and that the media tokens of a batch match its features."""

import inspect
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from vlm_data_plugin.errors import BadRow, MediaTokenInText, Reason
from vlm_data_plugin.fitting.placeholders import count_literal, reveal_placeholders
from vlm_data_plugin.hosts.records import is_typed_part
from vlm_data_plugin.types import KINDS, Batch, Row, text_of

if TYPE_CHECKING:
    from transformers import ProcessorMixin

# Yields each media token, with the number of features of each image, video or tile that fills that token in the batch.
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


# Other processors need no rule, because the hosts derive their token counts from the features themselves.
_RULES: dict[str, _Rule] = {
    "InternVLProcessor": _by_tile,
    "PixtralProcessor": _by_patch,
    "Qwen2VLProcessor": _by_grid,
    "Qwen2_5_VLProcessor": _by_grid,
    "Qwen3VLProcessor": _by_grid,
}
# The roles in whose messages a typed part written as JSON text is a mistake. In an answer, such JSON may be intended.
_GIVEN_ROLES = ("user", "tool", "tool_response", "observation")


def audio_window_of(processor: "ProcessorMixin") -> float:
    """Returns the seconds of audio after which the feature extractor truncates by default, or infinity if never."""
    extractor: Any = getattr(processor, "feature_extractor", None)
    if not getattr(extractor, "sampling_rate", None):
        return math.inf
    default = getattr(inspect.signature(extractor.__call__).parameters.get("max_length"), "default", None)
    samples = getattr(extractor, "n_samples", None) or default
    return float(samples / extractor.sampling_rate) if isinstance(samples, int) else math.inf


def _media_part_in(text: str) -> Mapping[str, object] | None:
    """Returns a typed part that names a file, if the whole text is JSON and has such a part at any depth."""
    found: list[Mapping[str, object]] = []

    def note(value: dict[str, object]) -> object:
        if is_typed_part(value) and "text" not in str(value["type"]) and len(value) > 1:
            found.append(value)
        return value

    if text.startswith(("[", "{")) and '"type"' in text:
        with suppress(ValueError, RecursionError):
            json.loads(text, object_hook=note)
            return next(iter(found), None)
    return None


class FeatureCheck:
    """Raises BadRow for a row or a batch whose media tokens the model could not match to features.

    Args:
        processor: The model's processor. It may also be a bare tokenizer, or None.
        media_tokens: Any media tokens that the host knows in addition to the processor's tokens.
    """

    def __init__(self, processor: "ProcessorMixin", media_tokens: Iterable[str | None] = ()) -> None:
        self._processor = processor
        self._rule = _RULES.get(type(processor).__name__)
        own = (getattr(processor, f"{kind}_token", None) for kind in KINDS)
        tokenizer = getattr(processor, "tokenizer", processor)
        special = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        self._tokens = sorted({token for token in (*own, *media_tokens) if isinstance(token, str) and token in special})
        self._tokenizer, self._special_ids = tokenizer, set(special.values())
        self._media_ids = {special[token] for token in self._tokens}

    def check_text(self, row: Row) -> None:
        """Raises MediaTokenInText if the row's text contains one of the model's media tokens.

        The model cannot tell such a token from a token that marks real media.
        """
        placeholders = {media.placeholder for media in row.media}
        for text in row.all_texts():
            for placeholder in placeholders:
                text = text.replace(placeholder, "")
            text = reveal_placeholders(text)
            for token in self._tokens:
                if token in text:
                    raise MediaTokenInText(
                        Reason.TOKEN_MISMATCH,
                        f"the text holds {token}, which this model reserves for media. Remove that token.",
                    )

    def check_row(self, row: Row, tokens: Sequence[int]) -> None:
        """Raises BadRow if some of the row's media is missing from `tokens`, the token ids of the encoded row.

        A template can drop a file without an error or leave its placeholder as text, for example if the model does not
        support that kind of media. A file is also lost if its typed part is stored as JSON text.
        """
        for message in row.messages:
            if message["role"] in _GIVEN_ROLES and (part := _media_part_in(text_of(message))):
                detail = (
                    f"a message holds a part of type {part['type']!r} as JSON text. Store the message's content as a "
                    "list of parts, not as a string."
                )
                raise BadRow(Reason.MEDIA_LOST, detail)
        if not row.media:
            return
        text = self._tokenizer.decode([token for token in tokens if token >= 0 and token not in self._special_ids])
        lost = [each for each in row.media if text.count(each.placeholder) > count_literal(row, each.placeholder)]
        media_tokens = (token for token in tokens if token < 0 or token in self._media_ids)
        if self._media_ids and len(list(itertools.islice(media_tokens, len(row.media)))) < len(row.media):
            lost = lost or list(row.media)
        if lost:
            raise BadRow(
                Reason.MEDIA_LOST,
                f"the template does not pass all of the row's `{lost[0].kind}s` to the model. Use a model that accepts "
                "this kind of media, or set the option text_only to true.",
            )

    def check_batch(self, batch: Batch) -> None:
        """Raises BadRow if the number of media tokens in a batch does not match the number of features.

        A script's own collator may return a batch of any form. The check runs only on a mapping with two-dimensional
        `input_ids`, and only for the processors in `_RULES`.
        """
        if not self._rule or not isinstance(batch, Mapping) or getattr(batch.get("input_ids"), "ndim", 0) != 2:
            return
        for token, sizes in self._rule(batch, self._processor):
            token_id = self._processor.tokenizer.convert_tokens_to_ids(token)
            counts = (batch["input_ids"] == token_id).sum(-1).tolist()  # one count for each row
            # Each row must end where an image, video or tile ends, so that the errors of two rows cannot cancel out.
            item_ends = {0, *accumulate(sizes)}
            if sum(counts) != sum(sizes) or not item_ends.issuperset(accumulate(counts)):
                raise BadRow(
                    Reason.TOKEN_MISMATCH, f"the row has {sum(counts):,} {token} tokens for {sum(sizes):,} features."
                )
