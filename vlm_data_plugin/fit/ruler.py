"""Measures rows and single media by running the host's own encoding on blanks."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.fit.labels import Tokenized
from vlm_data_plugin.fit.row import CALL_ROLES, Message, Row
from vlm_data_plugin.fit.text import excerpt
from vlm_data_plugin.media.item import Kind, Media, Shape

_CHARACTERS_PER_TOKEN = 16  # four times what prose has
_ALWAYS_TOKENIZED = 2**17  # characters


class Cost(NamedTuple):
    tokens: int  # all that it adds to a row
    features: int  # without delimiters, line breaks and timestamps
    feature_token: int | None = None


def excerpt_size(limit: int) -> int:
    """So many characters are far more than `limit` tokens in any ordinary text, and still quick to tokenize."""
    return max(_CHARACTERS_PER_TOKEN * limit, _ALWAYS_TOKENIZED)


def longest(sides: Sequence[Tokenized]) -> Tokenized:
    return max(sides, key=lambda side: len(side.tokens))


class Ruler:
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
