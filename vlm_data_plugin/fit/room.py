"""Shares the room that a row's text leaves between its media."""

import math
from collections.abc import Sequence
from functools import cached_property

from vlm_data_plugin.fit.ladders import Ladder, choose_ladder
from vlm_data_plugin.fit.row import Row
from vlm_data_plugin.fit.ruler import Cost, Ruler
from vlm_data_plugin.fit.search import last_where
from vlm_data_plugin.media.item import Media, Shape


class Claim:
    """One medium's claim on the room. Its versions carry a target even at full size, so that blanks can stand in."""

    def __init__(self, media: Media, row: Row, ruler: Ruler, min_features: int | None) -> None:
        """With no `min_features` the medium keeps its size."""
        self.media = media
        self.original = media.shape
        self._row = row
        self._ruler = ruler
        self._ladder: Ladder | None = None
        if self.original and min_features is not None:
            is_clip = media.kind == "video" and not isinstance(media.source, list)
            self._ladder = choose_ladder(self.original, is_clip, self._measure, min_features)

    @cached_property
    def floor(self) -> Media:
        if self._ladder:
            return self.media.resized(self._ladder.floor)
        return self.media.resized(self.original) if self.original and self.media.kind == "image" else self.media

    @cached_property
    def floor_tokens(self) -> int:
        return self._ruler.cost(self.floor, self._row).tokens

    def best(self, tokens: int) -> tuple[Media, int]:
        """The most faithful version within `tokens`, and what it uses of them."""
        if not self._ladder:
            return self.media, self.floor_tokens
        shape = self._ladder.best(tokens)
        if shape != self.original:
            return self.media.resized(shape), self._measure(shape).tokens
        whole = self.media if self.media.kind == "video" else self.media.resized(shape)
        return self.media, self._ruler.cost(whole, self._row).tokens

    def _measure(self, shape: Shape) -> Cost:
        return self._ruler.cost(self.media.resized(shape), self._row)


def share_room(claims: Sequence[Claim], room: int) -> list[Media]:
    """Equal shares, above each floor. What one leaves unused goes to the others."""
    order = sorted(claims, key=lambda claim: math.prod(claim.original[:3]) if claim.original else 0)
    chosen: dict[Claim, tuple[Media, int]] = {}
    for served, claim in enumerate(order):
        share = _equal_share([waiting.floor_tokens for waiting in order[served:]], room)
        chosen[claim] = claim.best(max(share, claim.floor_tokens))
        room -= chosen[claim][1]
    for claim in sorted(order[:-1], key=lambda claim: chosen[claim][1]):
        if room > 0 and chosen[claim][0].target:
            room += chosen[claim][1]
            chosen[claim] = claim.best(room)
            room -= chosen[claim][1]
    return [chosen[claim][0] for claim in claims]


def _equal_share(floors: Sequence[int], room: int) -> int:
    return last_where(0, room, lambda share: sum(max(share, floor) for floor in floors) <= room)
