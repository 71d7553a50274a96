"""Measures rows and single media by running the host's own encoding on blanks."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from vlm_data_plugin.fit.row import Row
from vlm_data_plugin.media.item import Kind, Media, Shape


class Cost(NamedTuple):
    tokens: int  # all that it adds to a row
    features: int  # without delimiters, line breaks and timestamps


class Ruler:
    def __init__(self, tokenize: Callable[[Row], Sequence[int]]) -> None:
        self._tokenize = tokenize
        self._blank_cost = lru_cache(maxsize=8192)(self._measure_blank)

    def length(self, row: Row) -> int:
        media = tuple(replace(item, blank=item.target is not None) for item in row.media)
        return len(self._tokenize(replace(row, media=media)))

    def cost(self, media: Media, row: Row) -> Cost:
        """What `media` adds to `row`."""
        settings = json.dumps(row.media_settings, sort_keys=True, default=str)
        if media.target is None:
            return self._measure(media, settings)
        return self._blank_cost(media.kind, media.placeholder, media.target, isinstance(media.source, list), settings)

    def _measure_blank(self, kind: Kind, placeholder: str, shape: Shape, listed: bool, settings: str) -> Cost:
        source = [None] * shape.frames if listed else None
        return self._measure(Media(kind, source, placeholder, target=shape, blank=True), settings)

    def _measure(self, media: Media, settings: str) -> Cost:
        def tokenize(*items: Media) -> Sequence[int]:
            question = "".join(item.placeholder for item in items) + "Why?"
            messages = {"role": "user", "content": question}, {"role": "assistant", "content": "Yes."}
            return self._tokenize(Row(messages, items, media_settings=json.loads(settings)))

        with_media, without = tokenize(media), tokenize()
        added = Counter(with_media) - Counter(without)
        return Cost(len(with_media) - len(without), max(added.values(), default=0))
