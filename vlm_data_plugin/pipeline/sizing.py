"""Counts the tokens of a row without the pixels of its images.

The text is encoded round tiny blanks, and each image adds what a blank of its size costs over a tiny one. That is
measured once for each size.
"""

import contextlib
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from vlm_data_plugin.errors import UnusableRow
from vlm_data_plugin.fit.row import Row
from vlm_data_plugin.fit.ruler import Ruler, excerpt_size
from vlm_data_plugin.fit.text import excerpt
from vlm_data_plugin.media.item import Media, Shape
from vlm_data_plugin.pipeline.encoder import Encoded, Encoder, encode_flat
from vlm_data_plugin.pipeline.ledger import Estimate

_TINY = Shape(56, 56)
_TRIAL_SHAPES = Shape(230, 470), Shape(640, 90)


class Size(NamedTuple):
    tokens: int
    text_tokens: int
    has_labels: bool


class Sizer:
    def __init__(self, encoder: Encoder, ruler: Ruler) -> None:
        self._encoder = encoder
        self._ruler = ruler
        self._placeholder = ""

    def size(self, row: Row) -> Size | None:
        """None for a row that has to be encoded as it is. The digits of a box depend on the size of its image."""
        if not row.media or row.marks or any(media.kind != "image" for media in row.media):
            return None
        self._placeholder = row.media[0].placeholder
        with contextlib.suppress(UnusableRow):
            return self._add_up(row) if self._costs_add_up else None
        return None

    def estimate(self, row: Row, limit: int) -> Size | None:
        """For a row that is far too long to be worth tokenizing, from an excerpt. None for any other."""
        if (part := excerpt(row, excerpt_size(limit))) is row:
            return None
        text = self._text_tokens(part)
        if text <= limit:
            return None
        text = round(text * row.characters() / part.characters())
        media = sum(self._ruler.cost(_measurable(item), row).tokens for item in row.media)
        return Size(Estimate(text + media), text, has_labels=True)

    def text_tokens(self, row: Row, encoded: Encoded) -> int:
        return self._text_tokens(row) if row.media else len(encoded.tokens)

    def _text_tokens(self, row: Row) -> int:
        with contextlib.suppress(UnusableRow):
            return len(encode_flat(self._encoder, row.without_media()).tokens)
        return 0

    def _add_up(self, row: Row) -> Size:
        tiny = [replace(media, target=_TINY, blank=True) for media in row.media]
        encoded = encode_flat(self._encoder, replace(row, media=tuple(tiny)))
        text = len(encoded.tokens) - sum(self._ruler.cost(media, row).tokens for media in tiny)
        whole = sum(self._ruler.cost(replace(media, target=media.shape), row).tokens for media in row.media)
        return Size(text + whole, text, encoded.has_labels)

    @cached_property
    def _costs_add_up(self) -> bool:
        """They do not where a processor pads images to a common size, or shares a budget of tiles between them."""
        images = [Media("image", None, self._placeholder, i, s, s, blank=True) for i, s in enumerate(_TRIAL_SHAPES)]
        messages = {"role": "user", "content": self._placeholder * 2 + "Why?"}, {"role": "assistant", "content": "Yes."}
        row = Row(messages, tuple(images))
        try:
            return self._add_up(row).tokens == len(encode_flat(self._encoder, row).tokens)
        except UnusableRow:
            return False


def _measurable(media: Media) -> Media:
    return media.resized(media.shape) if media.kind == "image" and media.shape else media
