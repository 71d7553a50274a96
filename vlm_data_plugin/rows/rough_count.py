"""Counts a row's tokens from its text and its media headers, which is much cheaper than loading the row."""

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

# The two lengths of blank video or silent audio that are measured, in seconds, or in frames for a list of frames. The
# token count for any other length is read from the straight line through those two measurements.
_SPANS = 4, 8
_BLANK_FPS = 4
_SIDES_PER_DOUBLING = 4  # how many side lengths `_rounded` has between one power of two and the next
_CHARACTERS_PER_TOKEN = 3


class RoughCount(NamedTuple):
    """A row's token count. Unless `is_estimate` is set, the error is at most one token for each media file."""

    tokens: int
    other_tokens: int
    is_estimate: bool
    has_labels: bool = True


class RoughCounter:
    """Encodes only the text of a row, and adds the tokens of blank images, blank videos and silent audio.

    It does not decode the row's media, and does not fit the row.
    """

    def __init__(self, encoder: Encoder, counter: TokenCounter) -> None:
        self._encoder = encoder
        self._counter = counter
        self._audio_costs: dict[int, int] = {}  # token counts by duration in seconds

    def count(self, row: Row) -> RoughCount:
        """Returns the rough token count of a row whose media shapes have already been read.

        Raises:
            UnusableRow: If a row without media cannot be encoded. A row with media is estimated at the length limit
                instead.
        """
        try:
            text = self._count_text(row.without_media())
            media_tokens = sum(self._cost(media, row) for media in row.media)
        except UnusableRow:
            if not row.media:
                raise
            return RoughCount(self._encoder.limit, 0, is_estimate=True)  # the row may still work with its real media
        return RoughCount(
            text.tokens + media_tokens,
            text.other_tokens + media_tokens if text.other_tokens else 0,
            text.is_estimate or not self._counter.can_add_up(row),
            text.has_labels,
        )

    def looks_too_long(self, row: Row) -> bool:
        """Guesses whether a row with images or videos is over the length limit.

        The guess is almost free once the token counts of a few sizes are cached.
        """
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
        seed_globals(0)  # token counts are cached, so they must not depend on which row needed them first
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
            if span not in self._audio_costs:
                self._audio_costs[span] = self._counter.cost(replace(media, source=silence(span)), row).tokens
            return self._audio_costs[span]
        if media.shape is None:
            return 0
        width, height = _rounded(media.shape.width), _rounded(media.shape.height)
        if media.is_frame_list:
            shape = Shape(width, height, frames=span)
        else:
            shape = Shape(width, height, frames=span * _BLANK_FPS + 1, seconds=span, has_audio=media.shape.has_audio)
        return self._counter.cost(replace(media, shape=shape), row).tokens


def _rounded(side: int) -> int:
    """Rounds a width or height to one of a few even values, so that similar media share a cached token count."""
    nearest = 2 ** (round(math.log2(max(side, 2)) * _SIDES_PER_DOUBLING) / _SIDES_PER_DOUBLING)
    return 2 * round(nearest / 2)
