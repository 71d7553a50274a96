"""Divides the tokens that a row's text leaves free among the row's images, videos and audio files."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from vlm_data_plugin.config import Config
from vlm_data_plugin.fitting.candidates import Candidates, find_candidates
from vlm_data_plugin.fitting.legibility import least_legible_scale
from vlm_data_plugin.fitting.token_counter import Cost, TokenCounter
from vlm_data_plugin.types import Media, Row, Shape

_MOST_FOR_MEDIA = 0.8  # if answers must be cut, the media's largest share of the tokens left by the first prompt
_STEPS_PER_LIMIT = 40  # `reserve_half` raises the media's budget in steps of about the limit divided by this
# How many pixels a side of a frame can lose when a host rounds down to whole patches to stay within a pixel limit.
_ROUNDING_OF_FILES, _ROUNDING_OF_FRAME_LISTS = 32, 64


class MediaSizes:
    """The versions of one image, video or audio file that fitting can choose from.

    Args:
        keeps_size: Whether shrinking is forbidden, as it is for a row with pixel coordinates.

    Attributes:
        media: The version that is not resized. `best` returns this same object when it does not resize, so callers can
            compare with `is`.
        is_held: Whether text in the image, pixel coordinates or `min_image_scale` rule out sizes with fewer tokens.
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
        """The number of pixels in all the frames of the original, or 0 for audio."""
        if not self._original:
            return 0
        return self._original.width * self._original.height * self._original.frames

    @property
    def floor(self) -> Media:
        """The smallest version that is allowed."""
        return self._versions[0]

    @cached_property
    def floor_tokens(self) -> int:
        """The number of tokens of the smallest version that is allowed."""
        return self.cost(self.floor).tokens

    def cost(self, version: Media) -> Cost:
        """Returns the tokens that `version` adds to the row."""
        return self._whole_cost if version is self.media else self._counter.cost(version, self._row)

    def best(self, token_budget: int) -> Media:
        """Returns the largest version within `token_budget`, or the smallest allowed version if no version fits."""
        versions = self._versions
        version = versions[bisect_right(versions, token_budget, lo=1, key=lambda each: self.cost(each).tokens) - 1]
        if version is self.media:
            return version
        assert version.target
        return replace(version, scale=self._candidates.scale(version.target))

    @cached_property
    def _whole_cost(self) -> Cost:
        """The cost without resizing. It is cached here, because the counter caches only images and videos."""
        return self._counter.cost(self.media, self._row)

    def _allowed_shapes(self, candidates: Candidates, original: Shape, config: Config) -> list[Shape]:
        """Returns the shapes that `min_image_scale` allows. With "auto", these are the shapes with legible text."""
        if config.min_image_scale != "auto":
            return candidates.with_scale_from(config.min_image_scale)
        if not candidates.shapes:
            return []
        smallest = candidates.shapes[0]
        # The fraction of each side of the file that the host would show without fitting.
        shown = min(smallest.share_of(original) / candidates.scale(smallest), 1)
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
    """Divides `token_budget` among `items`, and returns the chosen version of each item, in the same order.

    Each item gets an equal share, or the tokens of its smallest allowed version if that is more. Tokens that one item
    leaves unused go to the other items.
    """
    # Small items go first, since they are the most likely to leave part of their share unused.
    smallest_first = sorted(items, key=lambda item: item.pixels)
    chosen: dict[MediaSizes, Media] = {}

    def tokens(item: MediaSizes) -> int:
        return item.cost(chosen[item]).tokens

    left = token_budget
    for served, item in enumerate(smallest_first):
        share = _equal_share([waiting.floor_tokens for waiting in smallest_first[served:]], left)
        chosen[item] = item.best(max(share, item.floor_tokens))
        left -= tokens(item)

    # Sizes come in steps, so the last item may have left enough tokens for an earlier item to grow.
    for item in sorted(smallest_first[:-1], key=tokens):
        if left > 0 and chosen[item] is not item.media:
            left += tokens(item)
            chosen[item] = item.best(left)
            left -= tokens(item)
    return tuple(chosen[item] for item in items)


def reserve_half(items: Sequence[MediaSizes], limit: int, prompt_tokens: int = 0) -> tuple[Media, ...]:
    """Returns the media for a row that has to lose text, sized to take half of `limit`, or less if it is that small.

    Args:
        items: The versions of each image, video or audio file of the row.
        limit: The length limit, in tokens.
        prompt_tokens: The text tokens before the first answer. The media gets less than half of the limit if the answer
            would otherwise have too few tokens left.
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
    """Returns the largest equal share within the budget, given that each item gets at least its entry in `floors`."""
    shares = range(token_budget + 1)
    return bisect_right(shares, token_budget, lo=1, key=lambda share: sum(max(share, floor) for floor in floors)) - 1
