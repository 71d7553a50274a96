"""Counts a row's tokens for a small part of what loading it costs, from its text and the headers of its media."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from vlm_data_plugin.errors import UnusableRow
from vlm_data_plugin.fitting.token_counter import TokenCounter, encode_flat
from vlm_data_plugin.media.audio import audio_seconds, silence
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.rows.seeding import seed_globals
from vlm_data_plugin.types import Media, Row, Shape

_SPANS = 4, 8  # of the blanks, in seconds or in listed frames. The cost of any other span is drawn through theirs
_BLANK_FPS = 4
_SIDES_PER_DOUBLING = 4  # that rounded blanks come in
_CHARACTERS_PER_TOKEN = 3


class RoughCount(NamedTuple):
    """Unless it is an estimate, it is right to within a token for each medium."""

    tokens: int
    other_tokens: int
    is_estimate: bool
    has_labels: bool = True


class RoughCounter:
    """Encodes the text alone, and adds what blanks cost. It decodes no media, and fits nothing."""

    def __init__(self, encoder: Encoder, counter: TokenCounter) -> None:
        self._encoder = encoder
        self._counter = counter
        self._sound_costs: dict[int, int] = {}  # by seconds

    def count(self, row: Row) -> RoughCount:
        """`row` has the shapes of its media. Raises UnusableRow only for one that has none."""
        try:
            text = self._count_text(row.without_media())
            media_tokens = sum(self._cost(media, row) for media in row.media)
        except UnusableRow:
            if not row.media:
                raise
            return RoughCount(self._encoder.limit, 0, is_estimate=True)  # the real row may yet be usable
        return RoughCount(
            text.tokens + media_tokens,
            text.other_tokens + media_tokens if text.other_tokens else 0,
            text.is_estimate or not self._counter.can_add_up(row),
            text.has_labels,
        )

    def looks_too_long(self, row: Row) -> bool:
        """A guess for a row with images or videos, which costs nothing once a few sizes have been seen."""
        if not row.of_kind("video") and not (row.media and self._counter.can_add_up(row)):
            return False
        tokens = row.characters() / _CHARACTERS_PER_TOKEN
        with suppress(UnusableRow):
            for media in row.media:
                if media.shape:
                    rounded = media.shape._replace(
                        width=_rounded(media.shape.width), height=_rounded(media.shape.height)
                    )
                    tokens += self._cost(replace(media, shape=rounded), row)
        return tokens > self._encoder.limit

    def _count_text(self, row: Row) -> RoughCount:
        huge = self._counter.estimate(row, self._encoder.limit)
        if huge:
            return RoughCount(huge.tokens, 0, is_estimate=True)
        encoded = encode_flat(self._encoder, row)
        return RoughCount(len(encoded.tokens), encoded.other_tokens, is_estimate=False, has_labels=encoded.has_labels)

    def _cost(self, media: Media, row: Row) -> int:
        seed_globals(0)  # costs are remembered, so they must not depend on the row that first asked for one
        if media.kind == "image":
            return self._counter.cost(media, row).tokens
        short, long = (self._cost_of_span(media, span, row) for span in _SPANS)
        per_unit = (long - short) / (_SPANS[1] - _SPANS[0])
        return max(round(short + per_unit * (self._span_of(media) - _SPANS[0])), 1)

    def _span_of(self, media: Media) -> float:
        if media.kind == "audio":
            return audio_seconds(media.source) or 0
        shape = media.shape or Shape(0, 0)
        return shape.frames if media.is_frame_list else min(shape.seconds, self._encoder.most_video_seconds)

    def _cost_of_span(self, media: Media, span: int, row: Row) -> int:
        if media.kind == "audio":
            if span not in self._sound_costs:
                self._sound_costs[span] = self._counter.cost(replace(media, source=silence(span)), row).tokens
            return self._sound_costs[span]
        if media.shape is None:
            return 0
        width, height = _rounded(media.shape.width), _rounded(media.shape.height)
        if media.is_frame_list:
            shape = Shape(width, height, frames=span)
        else:
            shape = Shape(width, height, frames=span * _BLANK_FPS + 1, seconds=span, has_audio=media.shape.has_audio)
        return self._counter.cost(replace(media, shape=shape), row).tokens


def _rounded(side: int) -> int:
    """To one of a few even sizes, so that media share their blanks."""
    nearest = 2 ** (round(math.log2(max(side, 2)) * _SIDES_PER_DOUBLING) / _SIDES_PER_DOUBLING)
    return 2 * round(nearest / 2)
