"""Measures rows and single media by running the host's own encoding on blanks.

Counts the tokens of a row without the pixels of its images.

The text is encoded round tiny blanks, and each image adds what a blank of its size costs over a tiny one. That is
measured once for each size.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from vlm_data_plugin.errors import BadRow, UnusableRow
from vlm_data_plugin.fitting.text import excerpt
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.types import CALL_ROLES, Encoded, EstimatedTokens, Kind, Media, Message, Row, Shape, Tokenized

_CHARACTERS_PER_TOKEN = 16  # four times what prose has
_ALWAYS_TOKENIZED = 2**17  # characters

_TINY = Shape(56, 56)
_TRIAL_SHAPES = Shape(230, 470), Shape(640, 90)


def encode_flat(encoder: Encoder, row: Row) -> Encoded:
    """With tokens and labels as plain lists. Processors give them as a batch of one."""
    encoded = encoder.encode(row)
    return Encoded(
        _flat(encoded.tokens),
        encoded.has_labels,
        encoded.load,
        encoded.paired_tokens,
        None if encoded.labels is None else _flat(encoded.labels),
        encoded.sides,
    )


def _flat(values: Any) -> Any:
    values = values.tolist() if hasattr(values, "tolist") else values
    is_batch = len(values) > 0 and (isinstance(values[0], list | tuple) or getattr(values[0], "ndim", 0) > 0)
    return _flat(max(values, key=len)) if is_batch else values


class Cost(NamedTuple):
    tokens: int  # all that it adds to a row
    features: int  # without delimiters, line breaks and timestamps
    feature_token: int | None = None


def excerpt_size(limit: int) -> int:
    """So many characters are far more than `limit` tokens in any ordinary text, and still quick to tokenize."""
    return max(_CHARACTERS_PER_TOKEN * limit, _ALWAYS_TOKENIZED)


def longest(sides: Sequence[Tokenized]) -> Tokenized:
    return max(sides, key=lambda side: len(side.tokens))


class TokenCounter:
    """`tokenize` gives one sequence for a row, and two for a preference pair. Costs of blanks are remembered."""

    def __init__(self, tokenize: Callable[[Row], Sequence[Tokenized]]) -> None:
        self._tokenize = tokenize
        self._blank_cost = lru_cache(maxsize=8192)(self._measure_blank)

    def sides(self, row: Row) -> Sequence[Tokenized]:
        """With blanks for all media that has a target."""
        media = tuple(replace(item, blank=item.target is not None) for item in row.media)
        return self._tokenize(replace(row, media=media))

    def measure(self, row: Row, limit: int) -> Tokenized:
        """The row's longer side. Of a huge row, that of an excerpt which is itself over `limit`."""
        size = excerpt_size(limit)
        while True:
            part = excerpt(row, size)
            side = longest(self.sides(part))
            if part is row or len(side.tokens) > limit:
                return side
            size *= 4

    def learnt_messages(self, row: Row) -> list[bool] | None:
        """Whether the host learns each message. None if the template leaves out, repeats or rejects some.

        Every message becomes one digit. Encoding with two different digits shows where each lands.
        """
        bare = row.without_media()
        try:
            ones, twos = (
                self._tokenize(replace(bare, messages=tuple(_as_digit(m, digit) for m in bare.messages)))[0]
                for digit in "12"
            )
        except BadRow:
            return None
        if len(ones.tokens) != len(twos.tokens) or ones.labels is None:
            return None
        places = [place for place, token in enumerate(ones.tokens) if token != twos.tokens[place]]
        learnt = [bool(ones.weight(place)) and ones.labels[place] == ones.tokens[place] for place in places]
        return learnt if len(learnt) == len(row.messages) else None

    def cost(self, media: Media, row: Row) -> Cost:
        """What `media` adds to `row`."""
        settings = json.dumps(row.media_settings, sort_keys=True, default=str)
        if media.target is None:
            return self._measure(media, settings)
        listed = len(media.source) if isinstance(media.source, list) else 0
        return self._blank_cost(media.kind, media.placeholder, media.target, listed, settings)

    def _measure_blank(self, kind: Kind, placeholder: str, shape: Shape, listed: int, settings: str) -> Cost:
        return self._measure(Media(kind, [None] * listed or None, placeholder, target=shape, blank=True), settings)

    def _measure(self, media: Media, settings: str) -> Cost:
        def tokenize(*items: Media) -> Sequence[int]:
            question = "".join(item.placeholder for item in items) + "Why?"
            messages = {"role": "user", "content": question}, {"role": "assistant", "content": "Yes."}
            return self._tokenize(Row(messages, items, media_settings=json.loads(settings)))[0].tokens

        with_media, without = tokenize(media), tokenize()
        added = Counter(with_media) - Counter(without)
        token = max(added, key=added.__getitem__, default=None)
        return Cost(len(with_media) - len(without), max(added.values(), default=0), token)


def _as_digit(message: Message, digit: str) -> Message:
    text = f"({digit})"  # the brackets keep it from merging with its neighbours
    is_call = message["role"] in CALL_ROLES
    return {**message, "content": json.dumps({"name": text, "arguments": {}}) if is_call else text}


class RowSize(NamedTuple):
    tokens: int
    text_tokens: int
    has_labels: bool


class Sizer:
    def __init__(self, encoder: Encoder, counter: TokenCounter) -> None:
        self._encoder = encoder
        self._counter = counter
        self._placeholder = ""

    def size(self, row: Row) -> RowSize | None:
        """None for a row that has to be encoded as it is. The digits of a box depend on the size of its image."""
        if not row.media or row.marks or any(media.kind != "image" for media in row.media):
            return None
        self._placeholder = row.media[0].placeholder
        with contextlib.suppress(UnusableRow):
            return self._add_up(row) if self._costs_add_up else None
        return None

    def estimate(self, row: Row, limit: int) -> RowSize | None:
        """For a row that is far too long to be worth tokenizing, from an excerpt. None for any other."""
        if (part := excerpt(row, excerpt_size(limit))) is row:
            return None
        text = self._text_tokens(part)
        if text <= limit:
            return None
        text = round(text * row.characters() / part.characters())
        media = sum(self._counter.cost(_measurable(item), row).tokens for item in row.media)
        return RowSize(EstimatedTokens(text + media), text, has_labels=True)

    def text_tokens(self, row: Row, encoded: Encoded) -> int:
        return self._text_tokens(row) if row.media else len(encoded.tokens)

    def _text_tokens(self, row: Row) -> int:
        with contextlib.suppress(UnusableRow):
            return len(encode_flat(self._encoder, row.without_media()).tokens)
        return 0

    def _add_up(self, row: Row) -> RowSize:
        tiny = [replace(media, target=_TINY, blank=True) for media in row.media]
        encoded = encode_flat(self._encoder, replace(row, media=tuple(tiny)))
        text = len(encoded.tokens) - sum(self._counter.cost(media, row).tokens for media in tiny)
        whole = sum(self._counter.cost(replace(media, target=media.shape), row).tokens for media in row.media)
        return RowSize(text + whole, text, encoded.has_labels)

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
