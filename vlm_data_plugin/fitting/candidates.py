"""The sizes that one image or video can be given, from its floor up to the original.

Fewer pixels is not always fewer tokens, so every candidate is measured. Candidates lie on one absolute scale, which
lets media of the same proportions share measurements.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.fitting.search import first_where, last_where
from vlm_data_plugin.fitting.token_counter import Cost
from vlm_data_plugin.types import Media, Shape

Measure = Callable[[Shape], Cost]  # raises BadRow for a shape that the host refuses

_SIZES_PER_DOUBLING = 24
_LONG_SIDES = sorted({round(28 * 2 ** (step / _SIZES_PER_DOUBLING)) for step in range(240)})  # from one patch up
_ROUNDING = 1.25  # how far a host's rounding to whole patches can move a count
_TILE = 448  # pixels on each side
_MOST_TILES = 12
_MOST_STRETCH = 1.5
_FEWEST_FRAMES_TO_COMPARE = 8  # below this, equal costs may come from a host that pads short videos


class Floor(NamedTuple):
    """How small media may get: the options `min_image_tokens` and `min_image_scale`."""

    features: int  # for an image, or for a pair of frames
    scale: float  # 1 keeps the resolution


class ResizeCandidates(Protocol):
    """The sizes of one image or video that are worth choosing from."""

    @property
    def floor(self) -> Shape:
        """The cheapest candidate."""

    def best(self, token_budget: int) -> Shape:
        """The most faithful candidate within the budget, or the floor."""

    def scale(self, shape: Shape) -> float:
        """The share of each side that is left, of the size that the host would have used."""


def resize_candidates(media: Media, original: Shape, measure: Measure, floor: Floor) -> ResizeCandidates:
    """The kind of candidates that suits this media and the model."""
    if media.kind == "video":
        return VideoCandidates(original, measure, floor, is_frame_list=media.is_frame_list)
    # Only a model that tiles by proportions charges more for a tiny oblong than for a whole square tile.
    if measure(Shape(_TILE, _TILE)).tokens < measure(Shape(64, 48)).tokens:
        return TiledCandidates(original, measure, floor)
    return ScaledCandidates(original, measure, floor)


class ScaledCandidates:
    """The same proportions at lower resolution."""

    def __init__(self, original: Shape, measure: Measure, floor: Floor) -> None:
        self._original = original
        self._measure = measure
        smaller = _smaller_shapes(original) if floor.scale < 1 else []
        shapes = self._without_refused([*smaller, original])
        lowest = self._lowest_useful(shapes, floor.features)
        if floor.scale:
            lowest = first_where(lowest, len(shapes) - 1, lambda i: self.scale(shapes[i]) >= floor.scale)
        self._shapes = shapes[lowest:]
        self.floor = self._shapes[0]

    def best(self, token_budget: int, frames: int | None = None) -> Shape:
        shapes = [shape._replace(frames=frames) for shape in self._shapes] if frames else self._shapes
        return shapes[last_where(0, len(shapes) - 1, lambda i: self._measure(shapes[i]).tokens <= token_budget)]

    def scale(self, shape: Shape) -> float:
        """Going by the tokens, since those show whatever limits the host has on pixels."""
        features = self._measure(shape._replace(frames=self._original.frames)).features
        original_features = max(self._measure(self._original).features, 1)
        return min(math.sqrt(features / original_features), 1)

    def _without_refused(self, shapes: list[Shape]) -> list[Shape]:
        """Some processors refuse a side that is shorter than a patch."""
        if self._is_accepted(shapes[0]):
            return shapes
        first = first_where(0, len(shapes) - 1, lambda i: self._is_accepted(shapes[i]))
        return shapes[first:]

    def _is_accepted(self, shape: Shape) -> bool:
        try:
            self._measure(shape)
        except BadRow:
            return False
        return True

    def _lowest_useful(self, shapes: list[Shape], least_features: int) -> int:
        """The index of the smallest shape that has enough features, and that the host does not enlarge again."""

        def features(index: int) -> int:
            return self._measure(shapes[index]).features

        lowest = first_where(0, len(shapes) - 1, lambda i: features(i) >= least_features)
        if lowest > 0:
            return lowest
        # The host enlarges what is smaller than some size, so going below that loses pixels and saves nothing.
        # Its rounding makes the cost uneven down there, so that size is approached from above.
        top = last_where(0, len(shapes) - 1, lambda i: features(i) <= _ROUNDING * features(0))
        bottom = max(top - _SIZES_PER_DOUBLING // 2, 0)
        return last_where(bottom, top, lambda i: features(i) <= features(0))


class TiledCandidates:
    """Sizes that are a whole grid of tiles. The model picks that grid, and would have stretched to it anyway."""

    def __init__(self, original: Shape, measure: Measure, floor: Floor) -> None:
        grids = _grids_like(original)
        original_tokens = measure(original).tokens
        self._hosts_grid = next((grid for grid in grids if measure(grid).tokens == original_tokens), original)
        # Of candidates that cost the same, `min` and `max` take the first, which is the least stretched.
        self._tokens = {original: original_tokens}
        for grid in grids:
            cost = measure(grid)
            if cost.tokens < original_tokens and cost.features >= floor.features and self.scale(grid) >= floor.scale:
                self._tokens[grid] = cost.tokens
        self.floor = min(self._tokens, key=lambda shape: self._tokens[shape])

    def best(self, token_budget: int) -> Shape:
        within = [shape for shape, tokens in self._tokens.items() if tokens <= token_budget]
        return max(within, key=lambda shape: self._tokens[shape], default=self.floor)

    def scale(self, shape: Shape) -> float:
        return min(shape.width / self._hosts_grid.width, shape.height / self._hosts_grid.height, 1)


class VideoCandidates:
    """Smaller frames first, then fewer of them. A host samples the frames of a file, and takes all those of a list."""

    def __init__(self, original: Shape, measure: Measure, floor: Floor, is_frame_list: bool) -> None:
        self._original = original
        self._measure = measure
        self._is_frame_list = is_frame_list
        # Models merge frames in pairs, so a pair is what the floor of an image applies to.
        pair = original._replace(frames=min(2, original.frames))
        self._frame_sizes = ScaledCandidates(pair, measure, floor)
        self.floor = self._frame_sizes.floor

    def best(self, token_budget: int) -> Shape:
        """As many frames as fit at the smallest size, and then the largest size at which those still fit."""
        frames, total = self.floor.frames, self._original.frames
        if self._is_frame_list and self._cost_of(total).tokens <= token_budget:
            return self._frame_sizes.best(token_budget, total)
        # Doubling stops at the budget or at the host's own sampling rate, and so never measures a whole long video.
        while frames < total:
            more = min(2 * frames, total)
            if self._cost_of(more).tokens > token_budget:
                most = last_where(frames, more - 1, lambda n: self._cost_of(n).tokens <= token_budget)
                return self._frame_sizes.best(token_budget, self._sampled_frames(most))
            if frames >= _FEWEST_FRAMES_TO_COMPARE and self._cost_of(more).features == self._cost_of(frames).features:
                break
            frames = more
        shape = self._frame_sizes.best(token_budget, self._sampled_frames(frames))
        is_full_size = (shape.width, shape.height) == (self._original.width, self._original.height)
        return self._original if is_full_size and not self._is_frame_list else shape

    def scale(self, shape: Shape) -> float:
        return self._frame_sizes.scale(shape)

    def _cost_of(self, frames: int) -> Cost:
        """At the smallest size."""
        return self._measure(self.floor._replace(frames=frames))

    def _sampled_frames(self, frames: int) -> int:
        """The frames that the host would really take of so many, in whole pairs."""

        def gives_as_much(fewer: int) -> bool:
            return self._cost_of(fewer).features >= self._cost_of(frames).features

        sampled = first_where(self.floor.frames, frames, gives_as_much)
        return min(sampled + sampled % 2, frames)


def _smaller_shapes(original: Shape) -> list[Shape]:
    """Smallest first, with both sides rounded up, and neither down to one pixel."""
    longest = max(original.width, original.height)
    shapes = []
    for long_side in _LONG_SIDES:
        if long_side >= longest:
            break
        width = (original.width * long_side + longest - 1) // longest
        height = (original.height * long_side + longest - 1) // longest
        if min(width, height) > 1:
            shapes.append(original._replace(width=width, height=height))
    return shapes


def _grids_like(original: Shape) -> list[Shape]:
    """The grids that stretch it little, or least for so many tiles. The least stretched comes first."""

    def stretch(grid: Shape) -> float:
        """The factor by which the proportions change, in either direction."""
        return math.exp(abs(math.log(grid.width * original.height / (grid.height * original.width))))

    counts = range(1, _MOST_TILES + 1)
    grids = [Shape(x * _TILE, y * _TILE) for x in counts for y in counts if x * y <= _MOST_TILES]
    closest = set()
    for tiles in counts:
        within = [grid for grid in grids if grid.width * grid.height <= tiles * _TILE**2]
        closest.add(min(within, key=stretch))
    return sorted((grid for grid in grids if grid in closest or stretch(grid) <= _MOST_STRETCH), key=stretch)
