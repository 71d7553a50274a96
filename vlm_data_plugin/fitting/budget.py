"""Shares the tokens that a row's text leaves between its media."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from vlm_data_plugin.config import Config
from vlm_data_plugin.fitting.candidates import Candidates, find_candidates
from vlm_data_plugin.fitting.legibility import least_legible_scale
from vlm_data_plugin.fitting.token_counter import Cost, TokenCounter
from vlm_data_plugin.types import Media, Row, Shape

_MOST_FOR_MEDIA = 0.8  # of the tokens that the first prompt leaves, when the answers have to be cut
_STEPS_PER_LIMIT = 40  # how finely the budget for media is raised from half of the limit towards that
# The pixels that a side of a frame can lose, as a host rounds down to whole patches to keep a limit on pixels.
_ROUNDING_OF_FILES, _ROUNDING_OF_FRAME_LISTS = 32, 64


class MediaSizes:
    """The versions of one image, video or audio file that fitting can choose from.

    Attributes:
        media: The version that is not resized. `best` returns this very object, so `is` tells whether it resized.
        is_held: Whether print, coordinates or `min_image_scale` rule out sizes that would have fewer tokens.
    """

    def __init__(self, media: Media, row: Row, counter: TokenCounter, config: Config, keeps_size: bool) -> None:
        self.media = media
        self._row = row
        self._counter = counter
        self._versions = [media]  # from the fewest tokens to the most
        self._original = media.target or media.shape  # media that had to be stretched has a target already
        self.is_held = False
        if self._original:
            self._candidates = find_candidates(media, self._original, row, counter, config.min_image_tokens)
            shapes = [] if keeps_size else self._allowed_shapes(self._candidates, self._original, config)
            self._versions[:0] = map(media.resized, shapes)
            self.is_held = self._candidates.shapes[:1] != shapes[:1]

    @property
    def pixels(self) -> int:
        """In all the frames of the original. Audio has none."""
        if not self._original:
            return 0
        return self._original.width * self._original.height * self._original.frames

    @property
    def floor(self) -> Media:
        """The smallest version that is allowed."""
        return self._versions[0]

    @cached_property
    def floor_tokens(self) -> int:
        return self.cost(self.floor).tokens

    def cost(self, version: Media) -> Cost:
        return self._whole_cost if version is self.media else self._counter.cost(version, self._row)

    def best(self, token_budget: int) -> Media:
        """Returns the largest version within the budget, or the floor."""
        versions = self._versions
        version = versions[bisect_right(versions, token_budget, lo=1, key=lambda each: self.cost(each).tokens) - 1]
        if version is self.media:
            return version
        assert version.target
        return replace(version, scale=self._candidates.scale(version.target))

    @cached_property
    def _whole_cost(self) -> Cost:
        """The counter remembers only what blanks cost, and audio has no blank."""
        return self._counter.cost(self.media, self._row)

    def _allowed_shapes(self, candidates: Candidates, original: Shape, config: Config) -> list[Shape]:
        if config.min_image_scale != "auto":
            return candidates.with_scale_from(config.min_image_scale)
        if not candidates.shapes:
            return []
        smallest = candidates.shapes[0]
        shown = min(smallest.share_of(original) / candidates.scale(smallest), 1)  # of the file, without fitting
        least = least_legible_scale(self.media, shown)
        lost = 0
        if least and self.media.kind == "video":
            lost = _ROUNDING_OF_FRAME_LISTS if self.media.is_frame_list else _ROUNDING_OF_FILES
        return [
            shape
            for shape in candidates.shapes
            if Shape(shape.width - lost, shape.height - lost).share_of(original) >= least
        ]


def share_budget(items: Sequence[MediaSizes], token_budget: int) -> tuple[Media, ...]:
    """Gives each item an equal share, or its floor if that is more. What one leaves unused goes to the others."""
    # The small ones go first, since they are the likeliest to leave some of their share.
    smallest_first = sorted(items, key=lambda item: item.pixels)
    chosen: dict[MediaSizes, Media] = {}

    def tokens(item: MediaSizes) -> int:
        return item.cost(chosen[item]).tokens

    left = token_budget
    for served, item in enumerate(smallest_first):
        share = _equal_share([waiting.floor_tokens for waiting in smallest_first[served:]], left)
        chosen[item] = item.best(max(share, item.floor_tokens))
        left -= tokens(item)

    # Sizes come in steps, so the last may have left enough for an earlier one to grow.
    for item in sorted(smallest_first[:-1], key=tokens):
        if left > 0 and chosen[item] is not item.media:
            left += tokens(item)
            chosen[item] = item.best(left)
            left -= tokens(item)
    return tuple(chosen[item] for item in items)


def reserve_half(items: Sequence[MediaSizes], limit: int, prompt_tokens: int = 0) -> tuple[Media, ...]:
    """Returns the media for a row that has to lose text: at half of the limit, or at its full size if that is less.

    The media gets less where the `prompt_tokens` before the first answer would otherwise leave that answer too few.
    """
    most = int((limit - prompt_tokens) * _MOST_FOR_MEDIA)
    for token_budget in range(limit // 2, most, limit // _STEPS_PER_LIMIT + 1):
        chosen = share_budget(items, token_budget)
        pairs = list(zip(items, chosen, strict=True))
        is_whole = all(version is item.media for item, version in pairs)
        if is_whole or sum(item.cost(version).features for item, version in pairs) >= limit / 2:
            return chosen
    return share_budget(items, min(limit // 2, most))


def _equal_share(floors: Sequence[int], token_budget: int) -> int:
    """The most that each can have, when those whose floor is higher get their floor."""
    shares = range(token_budget + 1)
    return bisect_right(shares, token_budget, lo=1, key=lambda share: sum(max(share, floor) for floor in floors)) - 1
