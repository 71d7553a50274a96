"""Counts tokens by running the host's own encoding on blank images and videos, so that no real image is decoded.

The plugin uses no formula in place of the host, because the counting helpers that processors offer disagree with what
the hosts really encode. The cost of a blank image or video of each size is measured once, and then cached.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from vlm_data_plugin.errors import UnusableRow
from vlm_data_plugin.fitting.excerpts import excerpt, excerpt_size
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.types import Encoded, EstimatedTokens, Kind, Media, Row, Shape, Tokenized

_TINY = Shape(56, 56)
_UNLIKE_SHAPES = Shape(230, 470), Shape(640, 90)


class Cost(NamedTuple):
    """The tokens that one image, video or audio file adds to a row."""

    tokens: int
    features: int  # `tokens` without the delimiters, line breaks and timestamps
    token_ids: frozenset[int]  # the ids of all the added tokens


class RowSize(NamedTuple):
    """The length of a whole row, found without encoding the row with its real media."""

    tokens: int
    text_tokens: int
    has_labels: bool
    labels: int = 0  # the number of tokens in the loss, or 0 if it is not known
    other_tokens: int = 0  # as in `Encoded`


class Measurement(NamedTuple):
    """A row that was tokenized with blank images and videos.

    For a huge row, `row` is an excerpt that is itself over the limit.
    """

    row: Row
    characters: int  # the `characters` argument that was passed to `excerpt`
    sides: Sequence[Tokenized]

    @property
    def tokens(self) -> int:
        """The length of the longest sequence."""
        return max(len(side.tokens) for side in self.sides)


class TokenCounter:
    """Counts the tokens of rows and of single media files for one encoder, without opening any image or video."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._blank_cost = lru_cache(maxsize=8192)(self._measure_blank)
        self._tokens_of_question = lru_cache(64)(lambda settings: self._tokenize(row_about([], settings))[0].tokens)
        self._costs_add_up = lru_cache(maxsize=None)(self._try_adding_up)

    def sides(self, row: Row) -> Sequence[Tokenized]:
        """Tokenizes a row with blank images and videos. Returns its sequence, and one for each alternative reply."""
        media = tuple(replace(item, blank=item.shape is not None) for item in row.media)
        return self._tokenize(replace(row, media=media))

    def measure(self, row: Row, limit: int) -> Measurement:
        """Tokenizes a row. Of a huge row, only an excerpt is tokenized, if that excerpt is already over `limit`."""
        characters = excerpt_size(limit)
        while True:
            part = excerpt(row, characters)
            measured = Measurement(part, characters, self.sides(part))
            if part is row or measured.tokens > limit:
                return measured
            characters *= 4

    def cost(self, media: Media, row: Row) -> Cost:
        """Returns the tokens that `media` adds to `row`."""
        settings = json.dumps(row.media_settings, sort_keys=True, default=str)
        if media.shape is None:
            return self._measure_media(media, settings)
        if media.kind == "image":  # the key omits the original size, so that more images share a measurement
            size = media.target or media.shape
            return self._blank_cost("image", media.placeholder, size, size, False, settings)
        return self._blank_cost("video", media.placeholder, media.shape, media.target, media.is_frame_list, settings)

    def can_add_up(self, row: Row) -> bool:
        """Returns whether the row's length is the length of its text plus the cost of each image.

        Returns False for a row with video or audio, and for a row with boxes, whose digits depend on the image's size.
        """
        if not row.media:
            return True
        if row.marks or any(media.kind != "image" for media in row.media) or not self._encoder.shares_media(row):
            return False
        return self._costs_add_up(row.media[0].placeholder)

    def add_up(self, row: Row) -> RowSize | None:
        """Returns the exact size of a row with images from their headers, or None if the row has to be encoded."""
        if not row.media or not self.can_add_up(row):
            return None
        try:
            return self._add_up(row)
        except UnusableRow:
            return None

    def size_with_blanks(self, row: Row) -> RowSize | None:
        """Returns the size of a row from one encoding with blank images and videos, or None if that encoding fails."""
        try:
            (side,) = self.sides(row)
        except UnusableRow:
            return None
        return RowSize(len(side.tokens), self._tokens_without_media(row), has_labels=True, labels=side.label_count)

    def estimate(self, row: Row, limit: int) -> RowSize | None:
        """Estimates the size of a row from an excerpt, if the row is far too long to be worth tokenizing.

        Returns None for any other row.
        """
        part = excerpt(row, excerpt_size(limit))
        if part is row:
            return None
        excerpt_tokens = self._tokens_without_media(part)
        if excerpt_tokens <= limit:
            return None
        text_tokens = round(excerpt_tokens * row.characters() / part.characters())
        media_tokens = sum(self.cost(media, row).tokens for media in row.media)
        return RowSize(EstimatedTokens(text_tokens + media_tokens), text_tokens, has_labels=True)

    def text_tokens(self, row: Row, tokens: int) -> int:
        """Returns the number of tokens in the row's text. `tokens` is the length of the row including its media."""
        if not row.media:
            return tokens
        size = self.add_up(row)
        return size.text_tokens if size else self._tokens_without_media(row)

    def _tokenize(self, row: Row) -> Sequence[Tokenized]:
        return encode_flat(self._encoder, row).tokenized()

    def _tokens_without_media(self, row: Row) -> int:
        try:
            return len(encode_flat(self._encoder, row.without_media()).tokens)
        except UnusableRow:
            return 0

    def _add_up(self, row: Row) -> RowSize:
        """Encodes the row with tiny blank images, and then replaces their cost with the cost at each image's size."""
        tiny = [replace(media, target=_TINY, blank=True) for media in row.media]
        encoded = encode_flat(self._encoder, replace(row, media=tuple(tiny)))
        text_tokens = len(encoded.tokens) - sum(self.cost(media, row).tokens for media in tiny)
        media_tokens = sum(self.cost(media, row).tokens for media in row.media)
        tokens = text_tokens + media_tokens
        other_tokens = encoded.other_tokens + (tokens - len(encoded.tokens)) * len(encoded.sides[1:])
        return RowSize(tokens, text_tokens, encoded.has_labels, encoded.label_count, other_tokens)

    def _try_adding_up(self, placeholder: str) -> bool:
        """Tests whether the encoder's image costs add up, on two blank images of different shapes.

        Costs do not add up if a processor pads images to a common size, or divides a budget of tiles among them.
        """
        images = [
            Media("image", None, placeholder, number, shape=shape, target=shape, blank=True)
            for number, shape in enumerate(_UNLIKE_SHAPES)
        ]
        row = row_about(images)
        try:
            return self._add_up(row).tokens == len(encode_flat(self._encoder, row).tokens)
        except UnusableRow:
            return False

    def _measure_blank(
        self, kind: Kind, placeholder: str, shape: Shape, target: Shape | None, is_frame_list: bool, settings: str
    ) -> Cost:
        source = [None] * shape.frames if is_frame_list else None
        return self._measure_media(Media(kind, source, placeholder, shape=shape, target=target, blank=True), settings)

    def _measure_media(self, media: Media, settings: str) -> Cost:
        """Measures `media` by encoding a short row with and without it.

        `settings` holds the row's media settings as JSON, so that the settings can be part of a cache key.
        """
        with_media = self._tokenize(row_about([media], settings))[0].tokens
        without = self._tokens_of_question(settings)
        added = Counter(with_media) - Counter(without)
        return Cost(len(with_media) - len(without), max(added.values(), default=0), frozenset(added))


def encode_flat(encoder: Encoder, row: Row) -> Encoded:
    """Encodes a row, and returns its tokens and labels as plain lists. Processors return them as a batch of one."""
    encoded = encoder.encode(row)
    labels = None if encoded.labels is None else _flat(encoded.labels)
    return Encoded(_flat(encoded.tokens), encoded.has_labels, encoded.load, labels, encoded.sides)


def _flat(values: Any) -> Any:
    if hasattr(values, "tolist"):
        values = values.tolist()
    is_batch = len(values) > 0 and (isinstance(values[0], list | tuple) or getattr(values[0], "ndim", 0) > 0)
    return _flat(max(values, key=len)) if is_batch else values


def row_about(media: Sequence[Media], settings: str = "{}") -> Row:
    """Returns a minimal question and answer that hold `media`."""
    question = "".join(item.placeholder for item in media) + "Why?"
    messages = {"role": "user", "content": question}, {"role": "assistant", "content": "Yes."}
    return Row(messages, tuple(media), media_settings=json.loads(settings))
