"""Counts tokens by running the host's own encoding on blanks, so that no image has to be decoded for it.

No formula of ours stands in for the host: the helpers that processors offer for counting disagree with what the
hosts really encode. What a blank of one size costs is measured once, and remembered.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from vlm_data_plugin.errors import BadRow, UnusableRow
from vlm_data_plugin.fitting.text import excerpt
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.types import CALL_ROLES, Encoded, EstimatedTokens, Kind, Media, Message, Row, Shape, Tokenized

_CHARACTERS_PER_TOKEN = 16  # four times what prose has
_ALWAYS_TOKENIZED = 2**17  # characters

_TINY = Shape(56, 56)
_UNLIKE_SHAPES = Shape(230, 470), Shape(640, 90)


class Cost(NamedTuple):
    """What one image, video or sound adds to a row."""

    tokens: int
    features: int  # those tokens without delimiters, line breaks and timestamps
    feature_token: int | None = None


class RowSize(NamedTuple):
    """The length of a whole row that was not encoded as it is."""

    tokens: int
    text_tokens: int
    has_labels: bool


class TokenCounter:
    """Measures rows and single media for one encoder. It opens no medium that has a `target`."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._blank_cost = lru_cache(maxsize=8192)(self._measure_blank)
        self._costs_add_up = lru_cache(maxsize=None)(self._try_adding_up)

    def sides(self, row: Row) -> Sequence[Tokenized]:
        """One sequence for a row, and two for a preference pair, with blanks for all media that has a target."""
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

    def cost(self, media: Media, row: Row) -> Cost:
        """What `media` adds to `row`."""
        settings = json.dumps(row.media_settings, sort_keys=True, default=str)
        if media.target is None:
            return self._measure_media(media, settings)
        listed_frames = len(media.source) if media.is_frame_list else 0
        return self._blank_cost(media.kind, media.placeholder, media.target, listed_frames, settings)

    def can_add_up(self, row: Row) -> bool:
        """Not so for video and sound, nor for boxes, whose digits depend on the size of their image."""
        if not row.media:
            return True
        if row.marks or any(media.kind != "image" for media in row.media):
            return False
        return self._costs_add_up(row.media[0].placeholder)

    def add_up(self, row: Row) -> RowSize | None:
        """The exact size of a row with images, from their headers. None if it has to be encoded as it is."""
        if not row.media or not self.can_add_up(row):
            return None
        try:
            return self._add_up(row)
        except UnusableRow:
            return None

    def estimate(self, row: Row, limit: int) -> RowSize | None:
        """For a row that is far too long to be worth tokenizing, from an excerpt. None for any other."""
        part = excerpt(row, excerpt_size(limit))
        if part is row:
            return None
        excerpt_tokens = self._tokens_without_media(part)
        if excerpt_tokens <= limit:
            return None
        text_tokens = round(excerpt_tokens * row.characters() / part.characters())
        media_tokens = sum(self.cost(_measurable(media), row).tokens for media in row.media)
        return RowSize(EstimatedTokens(text_tokens + media_tokens), text_tokens, has_labels=True)

    def text_tokens(self, row: Row, tokens: int) -> int:
        """How many of the row's `tokens` are not those of its media."""
        if not row.media:
            return tokens
        size = self.add_up(row)
        return size.text_tokens if size else self._tokens_without_media(row)

    def learnt_messages(self, row: Row) -> list[bool] | None:
        """Whether the host learns each message. None if the template leaves out, repeats or rejects some.

        Every message becomes one digit. Encoding with two different digits shows where each lands.
        """
        bare = row.without_media()

        def with_digit(digit: str) -> Tokenized:
            messages = tuple(_as_digit(message, digit) for message in bare.messages)
            return self._tokenize(replace(bare, messages=messages))[0]

        try:
            ones, twos = with_digit("1"), with_digit("2")
        except BadRow:
            return None
        if len(ones.tokens) != len(twos.tokens) or ones.labels is None:
            return None
        places = [place for place, token in enumerate(ones.tokens) if token != twos.tokens[place]]
        learnt = [bool(ones.weight(place)) and ones.labels[place] == ones.tokens[place] for place in places]
        return learnt if len(learnt) == len(row.messages) else None

    def _tokenize(self, row: Row) -> Sequence[Tokenized]:
        return encode_flat(self._encoder, row).tokenized()

    def _tokens_without_media(self, row: Row) -> int:
        try:
            return len(encode_flat(self._encoder, row.without_media()).tokens)
        except UnusableRow:
            return 0

    def _add_up(self, row: Row) -> RowSize:
        """The text is encoded round tiny blanks, and each image adds what a blank of its size costs over a tiny one."""
        tiny = [replace(media, target=_TINY, blank=True) for media in row.media]
        encoded = encode_flat(self._encoder, replace(row, media=tuple(tiny)))
        text_tokens = len(encoded.tokens) - sum(self.cost(media, row).tokens for media in tiny)
        media_tokens = sum(self.cost(replace(media, target=media.shape), row).tokens for media in row.media)
        return RowSize(text_tokens + media_tokens, text_tokens, encoded.has_labels)

    def _try_adding_up(self, placeholder: str) -> bool:
        """Costs do not add up where a processor pads images to a common size, or shares a budget of tiles."""
        images = [
            Media("image", None, placeholder, number, shape=shape, target=shape, blank=True)
            for number, shape in enumerate(_UNLIKE_SHAPES)
        ]
        row = _row_about(images)
        try:
            return self._add_up(row).tokens == len(encode_flat(self._encoder, row).tokens)
        except UnusableRow:
            return False

    def _measure_blank(self, kind: Kind, placeholder: str, shape: Shape, listed_frames: int, settings: str) -> Cost:
        source = [None] * listed_frames if listed_frames else None
        return self._measure_media(Media(kind, source, placeholder, target=shape, blank=True), settings)

    def _measure_media(self, media: Media, settings: str) -> Cost:
        """`settings` are the row's, as JSON, so that they can be part of a cache's key."""
        with_media = self._tokenize(_row_about([media], settings))[0].tokens
        without = self._tokenize(_row_about([], settings))[0].tokens
        added = Counter(with_media) - Counter(without)
        feature_token = max(added, key=added.__getitem__, default=None)
        return Cost(len(with_media) - len(without), max(added.values(), default=0), feature_token)


def encode_flat(encoder: Encoder, row: Row) -> Encoded:
    """With tokens and labels as plain lists. Processors give them as a batch of one."""
    encoded = encoder.encode(row)
    labels = None if encoded.labels is None else _flat(encoded.labels)
    return Encoded(
        _flat(encoded.tokens), encoded.has_labels, encoded.load, encoded.paired_tokens, labels, encoded.sides
    )


def excerpt_size(limit: int) -> int:
    """So many characters are far more than `limit` tokens in any ordinary text, and still quick to tokenize."""
    return max(_CHARACTERS_PER_TOKEN * limit, _ALWAYS_TOKENIZED)


def longest(sides: Sequence[Tokenized]) -> Tokenized:
    return max(sides, key=lambda side: len(side.tokens))


def _flat(values: Any) -> Any:
    if hasattr(values, "tolist"):
        values = values.tolist()
    is_batch = len(values) > 0 and (isinstance(values[0], list | tuple) or getattr(values[0], "ndim", 0) > 0)
    return _flat(max(values, key=len)) if is_batch else values


def _row_about(media: Sequence[Media], settings: str = "{}") -> Row:
    question = "".join(item.placeholder for item in media) + "Why?"
    messages = {"role": "user", "content": question}, {"role": "assistant", "content": "Yes."}
    return Row(messages, tuple(media), media_settings=json.loads(settings))


def _as_digit(message: Message, digit: str) -> Message:
    text = f"({digit})"  # the brackets keep it from merging with its neighbours
    is_call = message["role"] in CALL_ROLES
    return {**message, "content": json.dumps({"name": text, "arguments": {}}) if is_call else text}


def _measurable(media: Media) -> Media:
    return media.resized(media.shape) if media.kind == "image" and media.shape else media
