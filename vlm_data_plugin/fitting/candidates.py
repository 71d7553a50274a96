"""Lists the smaller sizes to which one image, or the frames of one video, can be resized.

Fewer pixels do not always mean fewer tokens, so every candidate is measured. All media takes its candidates from one
fixed list of side lengths, so that images with the same aspect ratio share their measurements.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.fitting.token_counter import Cost, TokenCounter
from vlm_data_plugin.types import Media, Row, Shape

Measure = Callable[[Shape], Cost]  # raises BadRow for a shape that the host refuses

_SIZES_PER_DOUBLING = 24
_LONG_SIDES = sorted({round(28 * 2 ** (step / _SIZES_PER_DOUBLING)) for step in range(240)})  # from one patch up
_ROUNDING = 1.25  # the factor by which a host's rounding to whole patches can change a token count
_TILE = 448  # pixels on each side
_MOST_TILES = 12
_MOST_STRETCH = 1.5
_SHARE_FOR_FRAMES = 0.25  # the fraction of `min_image_tokens` that a pair of frames keeps


class Candidates(Protocol):
    """The smaller sizes of one image or video."""

    @property
    def shapes(self) -> list[Shape]:
        """The smaller sizes, from the fewest tokens to the most. The list is empty if no smaller size saves tokens."""

    def scale(self, shape: Shape) -> float:
        """Returns the fraction of each side that `shape` keeps.

        The fraction is relative to the file's size or to the size that the host would use, whichever is smaller.
        """

    def with_scale_from(self, least: float) -> list[Shape]:
        """Returns the shapes whose `scale` is at least `least`."""


def find_candidates(media: Media, original: Shape, row: Row, counter: TokenCounter, least_tokens: int) -> Candidates:
    """Returns the candidates that suit `media` and the model: grids of tiles, or scaled versions of the original.

    Args:
        media: An image or a video.
        original: The shape of `media` before fitting.
        row: The row that holds `media`. The row's media settings affect the token counts.
        counter: Measures each candidate.
        least_tokens: The option `min_image_tokens`.
    """

    def measure(shape: Shape) -> Cost:
        return counter.cost(media.resized(shape), row)

    def measure_two_frames(shape: Shape) -> Cost:
        """Measures a video of only two frames, so that all videos of one size share the measurement.

        Two frames are used because many models merge frames in pairs.
        """
        pair = replace(media, shape=Shape(original.width, original.height, 2, 0.5, has_audio=original.has_audio))
        return counter.cost(pair if shape == original else pair.resized(Shape(shape.width, shape.height, 2)), row)

    if media.kind == "video":
        return ScaledCandidates(original, measure_two_frames, math.ceil(least_tokens * _SHARE_FOR_FRAMES))
    # Only a model that picks a grid of tiles by aspect ratio uses more tokens for a tiny rectangle than for one whole
    # square tile.
    if measure(Shape(_TILE, _TILE)).tokens < measure(Shape(64, 48)).tokens:
        return TiledCandidates(original, measure, least_tokens)
    return ScaledCandidates(original, measure, least_tokens)


class ScaledCandidates:
    """Sizes with the original's aspect ratio and a lower resolution."""

    def __init__(self, original: Shape, measure: Measure, least_features: int) -> None:
        self._original = original
        self._measure = measure
        self.shapes = []
        if self._is_accepted(original):  # a template that needs many frames refuses a video of two frames
            shapes = self._without_refused([*_smaller_shapes(original), original])
            lowest = self._lowest_useful(shapes, least_features)
            if measure(shapes[lowest]).features < measure(original).features:
                self.shapes = shapes[lowest:-1]

    def scale(self, shape: Shape) -> float:
        """Infers the size that the host would use from token counts, which reflect all of the host's pixel limits."""
        of_host = math.sqrt(self._measure(shape).features / max(self._measure(self._original).features, 1))
        return min(max(of_host, shape.share_of(self._original)), 1)

    def with_scale_from(self, least: float) -> list[Shape]:
        shapes = self.shapes
        return shapes[bisect_left(shapes, least, key=self.scale) :] if least else shapes

    def _without_refused(self, shapes: list[Shape]) -> list[Shape]:
        """Returns the shapes that the host accepts. Some processors refuse a side that is shorter than a patch."""
        if self._is_accepted(shapes[0]):
            return shapes
        first = bisect_left(shapes, True, hi=len(shapes) - 1, key=self._is_accepted)
        return shapes[first:]

    def _is_accepted(self, shape: Shape) -> bool:
        try:
            self._measure(shape)
        except BadRow:
            return False
        return True

    def _lowest_useful(self, shapes: list[Shape], least_features: int) -> int:
        """Returns the index of the smallest shape that has enough features and that the host does not enlarge."""

        def features(index: int) -> int:
            return self._measure(shapes[index]).features

        lowest = bisect_left(range(len(shapes) - 1), least_features, key=features)
        if lowest > 0:
            return lowest
        # The host enlarges images below some minimum size, so shrinking further loses pixels and saves no tokens. The
        # host's rounding makes the cost uneven below that minimum, so the search approaches it from above.
        top = bisect_right(range(len(shapes)), _ROUNDING * features(0), lo=1, key=features) - 1
        bottom = max(top - _SIZES_PER_DOUBLING // 2, 0)
        return bisect_right(range(top + 1), features(0), lo=bottom + 1, key=features) - 1


class TiledCandidates:
    """Sizes that are a whole grid of tiles, for a model that tiles its images.

    The model picks the same grid for an image of such a size, and would have stretched the image to a grid anyway.
    """

    def __init__(self, original: Shape, measure: Measure, least_features: int) -> None:
        grids = _grids_like(original)
        tokens = measure(original).tokens
        hosts_grid = next((grid for grid in grids if measure(grid).tokens == tokens), original)
        self._unfitted = Shape(min(hosts_grid.width, original.width), min(hosts_grid.height, original.height))
        cheaper = [grid for grid in grids if measure(grid).tokens < tokens and measure(grid).features >= least_features]
        cheaper.reverse()  # among grids of equal cost the last is chosen, so put the least stretched grid last
        self.shapes = sorted(cheaper, key=lambda grid: measure(grid).tokens)

    def scale(self, shape: Shape) -> float:
        return min(shape.share_of(self._unfitted), 1)

    def with_scale_from(self, least: float) -> list[Shape]:
        return [shape for shape in self.shapes if self.scale(shape) >= least]


def _smaller_shapes(original: Shape) -> list[Shape]:
    """Returns the scaled shapes, smallest first. Both sides are rounded up, and each side has at least two pixels."""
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
    """Returns the grids of tiles that suit the original's aspect ratio, with the least stretched grid first.

    A grid is included if it stretches the image only a little, or if it is the closest grid within some tile count.
    """

    def stretch(grid: Shape) -> float:
        """Returns the factor by which the aspect ratio changes, in either direction."""
        return math.exp(abs(math.log(grid.width * original.height / (grid.height * original.width))))

    counts = range(1, _MOST_TILES + 1)
    grids = [Shape(x * _TILE, y * _TILE) for x in counts for y in counts if x * y <= _MOST_TILES]
    closest = set()
    for tiles in counts:
        within = [grid for grid in grids if grid.width * grid.height <= tiles * _TILE**2]
        closest.add(min(within, key=stretch))
    return sorted((grid for grid in grids if grid in closest or stretch(grid) <= _MOST_STRETCH), key=stretch)
