"""Shares the room that a row's text leaves between its media."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from vlm_data_plugin.fitting.candidates import Floor, ResizeCandidates, resize_candidates
from vlm_data_plugin.fitting.search import last_where
from vlm_data_plugin.fitting.token_counter import Cost, TokenCounter
from vlm_data_plugin.types import Media, Row, Shape

_MOST_FOR_MEDIA = 0.8  # of the limit, where the next size above half is a large step


class Share(NamedTuple):
    media: Media
    cost: Cost


class Claim:
    """One medium's claim on the room. With no `floor` it keeps its size."""

    def __init__(self, media: Media, row: Row, counter: TokenCounter, floor: Floor | None) -> None:
        self.media = media
        self.original = media.target or media.shape  # one that had to be stretched has a target already
        self._row = row
        self._counter = counter
        self._candidates: ResizeCandidates | None = None
        if self.original and floor:
            self._candidates = resize_candidates(media, self.original, self._measure, floor)

    @cached_property
    def floor(self) -> Media:
        return self.media.resized(self._candidates.floor) if self._candidates else self.stand_in(self.media)

    @cached_property
    def floor_tokens(self) -> int:
        return self.cost(self.floor).tokens

    def stand_in(self, version: Media) -> Media:
        """The version with a target, so that a blank can stand in for it. A whole video file has to be read."""
        if version.target or not self.original or version.is_video_file:
            return version
        return version.resized(self.original)

    def cost(self, version: Media) -> Cost:
        return self._counter.cost(version, self._row) if version.target else self._whole_cost

    def best(self, tokens: int) -> Share:
        """The most faithful version within `tokens`, or the floor."""
        version = self.media
        if self._candidates and (shape := self._candidates.best(tokens)) != self.original:
            version = replace(self.media, target=shape, scale=self._candidates.scale(shape))
        return Share(version, self.cost(version))

    @cached_property
    def _whole_cost(self) -> Cost:
        return self._counter.cost(self.stand_in(self.media), self._row)

    def _measure(self, shape: Shape) -> Cost:
        return self._counter.cost(self.media.resized(shape), self._row)


def share_budget(claims: Sequence[Claim], room: int) -> list[Share]:
    """Equal shares, above each floor. What one leaves unused goes to the others."""
    order = sorted(claims, key=lambda claim: math.prod(claim.original[:3]) if claim.original else 0)
    chosen: dict[Claim, Share] = {}
    for served, claim in enumerate(order):
        share = _equal_share([waiting.floor_tokens for waiting in order[served:]], room)
        chosen[claim] = claim.best(max(share, claim.floor_tokens))
        room -= chosen[claim].cost.tokens
    for claim in sorted(order[:-1], key=lambda claim: chosen[claim].cost.tokens):
        if room > 0 and chosen[claim].media is not claim.media:
            room += chosen[claim].cost.tokens
            chosen[claim] = claim.best(room)
            room -= chosen[claim].cost.tokens
    return [chosen[claim] for claim in claims]


def keep_half(claims: Sequence[Claim], limit: int) -> list[Share]:
    """The least that media keeps when text has to go anyway: half of the limit, or its full size if that is less."""
    for room in range(limit // 2, int(limit * _MOST_FOR_MEDIA), limit // 40 + 1):
        shares = share_budget(claims, room)
        is_whole = all(share.media is claim.media for share, claim in zip(shares, claims, strict=True))
        if is_whole or sum(share.cost.features for share in shares) >= limit / 2:
            return shares
    return share_budget(claims, limit // 2)


def _equal_share(floors: Sequence[int], room: int) -> int:
    return last_where(0, room, lambda share: sum(max(share, floor) for floor in floors) <= room)
