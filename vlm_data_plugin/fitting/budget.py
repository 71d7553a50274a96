"""Shares the tokens that a row's text leaves between its media."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from vlm_data_plugin.fitting.candidates import Floor, ResizeCandidates, resize_candidates
from vlm_data_plugin.fitting.search import last_where
from vlm_data_plugin.fitting.token_counter import Cost, TokenCounter
from vlm_data_plugin.types import Media, Row, Shape

_MOST_FOR_MEDIA = 0.8  # of the limit, where the next size above half is a large step
_STEPS_PER_LIMIT = 40  # how finely the budget for media is raised towards that


class Allocation(NamedTuple):
    """The version of an image, video or sound that was chosen, and what it costs."""

    media: Media
    cost: Cost


class MediaSizes:
    """The versions of one image, video or sound that fitting can choose from. With no `floor` it keeps its size.

    A version that is not resized is the very object `media`, so `is` tells whether it was.
    """

    def __init__(self, media: Media, row: Row, counter: TokenCounter, floor: Floor | None) -> None:
        self.media = media
        self._original = media.target or media.shape  # one that had to be stretched has a target already
        self._row = row
        self._counter = counter
        self._candidates: ResizeCandidates | None = None
        if self._original and floor:
            self._candidates = resize_candidates(media, self._original, self._measure, floor)

    @property
    def pixels(self) -> int:
        """In all the frames of the original. Audio has none."""
        if not self._original:
            return 0
        return self._original.width * self._original.height * self._original.frames

    @cached_property
    def floor(self) -> Media:
        """The smallest version that is allowed."""
        if self._candidates:
            return self.media.resized(self._candidates.floor)
        return self.measurable(self.media)

    @cached_property
    def floor_tokens(self) -> int:
        return self.cost(self.floor).tokens

    def measurable(self, version: Media) -> Media:
        """The version with a target, so that a blank can stand in for it. A whole video file has to be read."""
        if version.target or not self._original or version.is_video_file:
            return version
        return version.resized(self._original)

    def cost(self, version: Media) -> Cost:
        return self._counter.cost(version, self._row) if version.target else self._whole_cost

    def best(self, token_budget: int) -> Allocation:
        """The most faithful version within the budget, or the floor."""
        version = self.media
        if self._candidates:
            shape = self._candidates.best(token_budget)
            if shape != self._original:
                version = replace(self.media, target=shape, scale=self._candidates.scale(shape))
        return Allocation(version, self.cost(version))

    @cached_property
    def _whole_cost(self) -> Cost:
        return self._counter.cost(self.measurable(self.media), self._row)

    def _measure(self, shape: Shape) -> Cost:
        return self._counter.cost(self.media.resized(shape), self._row)


def share_budget(items: Sequence[MediaSizes], token_budget: int) -> list[Allocation]:
    """An equal share for each, or its floor if that is more. What one leaves unused goes to the others."""
    # The small ones go first, since they are the likeliest to leave some of their share.
    smallest_first = sorted(items, key=lambda item: item.pixels)
    chosen: dict[MediaSizes, Allocation] = {}
    left = token_budget
    for served, item in enumerate(smallest_first):
        share = _equal_share([waiting.floor_tokens for waiting in smallest_first[served:]], left)
        chosen[item] = item.best(max(share, item.floor_tokens))
        left -= chosen[item].cost.tokens

    # Sizes come in steps, so the last may have left enough for an earlier one to grow.
    for item in sorted(smallest_first[:-1], key=lambda item: chosen[item].cost.tokens):
        if left > 0 and chosen[item].media is not item.media:
            left += chosen[item].cost.tokens
            chosen[item] = item.best(left)
            left -= chosen[item].cost.tokens
    return [chosen[item] for item in items]


def reserve_half(items: Sequence[MediaSizes], limit: int) -> list[Allocation]:
    """The least that media keeps when text has to go anyway: half of the limit, or its full size if that is less."""
    for token_budget in range(limit // 2, int(limit * _MOST_FOR_MEDIA), limit // _STEPS_PER_LIMIT + 1):
        chosen = share_budget(items, token_budget)
        is_whole = all(allocation.media is item.media for allocation, item in zip(chosen, items, strict=True))
        if is_whole or sum(allocation.cost.features for allocation in chosen) >= limit / 2:
            return chosen
    return share_budget(items, limit // 2)


def _equal_share(floors: Sequence[int], token_budget: int) -> int:
    """The most that each can have, when those whose floor is higher get their floor."""
    return last_where(0, token_budget, lambda share: sum(max(share, floor) for floor in floors) <= token_budget)
