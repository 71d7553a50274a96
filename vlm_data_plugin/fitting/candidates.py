"""The smaller versions of one image or video, from its floor up to the original.

Fewer pixels is not always fewer tokens, so every rung is measured. Rungs lie on one absolute scale, which
lets media of the same proportions share measurements.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.fitting.search import first_where, last_where
from vlm_data_plugin.fitting.token_counter import Cost
from vlm_data_plugin.types import Media, Shape

Measure = Callable[[Shape], Cost]

_RUNGS_PER_DOUBLING = 24
_LONG_SIDES = sorted({round(28 * 2 ** (step / _RUNGS_PER_DOUBLING)) for step in range(240)})
_ROUNDING = 1.25  # how far a host's rounding to whole patches can move a count
_TILE = 448
_MOST_TILES = 12
_MOST_STRETCH = 1.5


class Floor(NamedTuple):
    features: int  # for an image, or for a pair of frames
    scale: float


class ResizeCandidates(Protocol):
    @property
    def floor(self) -> Shape: ...

    def best(self, tokens: int) -> Shape:
        """The most faithful rung within `tokens`, or the floor."""

    def scale(self, rung: Shape) -> float:
        """The share of each side that is left, of the size that the host would have used."""


def resize_candidates(media: Media, original: Shape, measure: Measure, floor: Floor) -> ResizeCandidates:
    if media.kind == "video":
        return VideoCandidates(original, measure, floor, is_list=not media.is_video_file)
    # Only a model that tiles by proportions charges more for a tiny oblong than for a whole square tile.
    if measure(Shape(_TILE, _TILE)).tokens < measure(Shape(64, 48)).tokens:
        return TiledCandidates(original, measure, floor)
    return ScaledCandidates(original, measure, floor)


class ScaledCandidates:
    """The same proportions at lower resolution."""

    def __init__(self, original: Shape, measure: Measure, floor: Floor) -> None:
        self._original = original
        self._measure = measure
        sides = [side for side in _LONG_SIDES if side < max(original[:2]) and floor.scale < 1]
        smaller = [_scaled(original, side) for side in sides]
        rungs = [*(rung for rung in smaller if min(rung.width, rung.height) > 1), original]
        if not self._is_accepted(rungs[0]):  # some processors refuse a side that is shorter than a patch
            rungs = rungs[first_where(0, len(rungs) - 1, lambda i: self._is_accepted(rungs[i])) :]
        lowest = self._lowest_useful(rungs, floor.features)
        if floor.scale:
            lowest = first_where(lowest, len(rungs) - 1, lambda i: self.scale(rungs[i]) >= floor.scale)
        self._rungs = rungs[lowest:]
        self.floor = self._rungs[0]

    def best(self, tokens: int, frames: int | None = None) -> Shape:
        rungs = [rung._replace(frames=frames or rung.frames) for rung in self._rungs]
        return rungs[last_where(0, len(rungs) - 1, lambda i: self._measure(rungs[i]).tokens <= tokens)]

    def scale(self, rung: Shape) -> float:
        """Going by the tokens, since those show whatever limits the host has on pixels."""
        now = self._measure(rung._replace(frames=self._original.frames))
        return min(math.sqrt(now.features / max(self._measure(self._original).features, 1)), 1)

    def _is_accepted(self, rung: Shape) -> bool:
        try:
            self._measure(rung)
        except BadRow:
            return False
        return True

    def _lowest_useful(self, rungs: list[Shape], least_features: int) -> int:
        def features(number: int) -> int:
            return self._measure(rungs[number]).features

        if lowest := first_where(0, len(rungs) - 1, lambda i: features(i) >= least_features):
            return lowest
        # The host enlarges what is smaller than some size, so going below that loses pixels and saves nothing.
        # Its rounding makes the cost uneven down there, so that size is approached from above.
        top = last_where(0, len(rungs) - 1, lambda i: features(i) <= _ROUNDING * features(0))
        return last_where(max(top - _RUNGS_PER_DOUBLING // 2, 0), top, lambda i: features(i) <= features(0))


class TiledCandidates:
    """Sizes that are a whole grid of tiles. The model picks that grid, and would have stretched to it anyway."""

    def __init__(self, original: Shape, measure: Measure, floor: Floor) -> None:
        def stretch(shape: Shape) -> float:
            return math.exp(abs(math.log(shape.width * original.height / (shape.height * original.width))))

        sides = range(1, _MOST_TILES + 1)
        grids = [Shape(x * _TILE, y * _TILE) for x in sides for y in sides if x * y <= _MOST_TILES]
        closest = {min((g for g in grids if g.width * g.height <= n * _TILE**2), key=stretch) for n in sides}
        grids = sorted((grid for grid in grids if grid in closest or stretch(grid) <= _MOST_STRETCH), key=stretch)
        whole = measure(original).tokens
        self._hosts_grid = next((grid for grid in grids if measure(grid).tokens == whole), original)
        smaller = [grid for grid in grids if floor.features <= measure(grid).features and measure(grid).tokens < whole]
        smaller = [grid for grid in smaller if self.scale(grid) >= floor.scale]
        self._rungs = [(measure(rung).tokens, rung) for rung in [original, *smaller]]
        self.floor = min(self._rungs, key=lambda rung: rung[0])[1]

    def best(self, tokens: int) -> Shape:
        within = [rung for rung in self._rungs if rung[0] <= tokens]
        return max(within, key=lambda rung: rung[0])[1] if within else self.floor

    def scale(self, rung: Shape) -> float:
        return min(rung.width / self._hosts_grid.width, rung.height / self._hosts_grid.height, 1)


class VideoCandidates:
    """Smaller frames first, then fewer of them. A host samples the frames of a file, and takes all those of a list."""

    def __init__(self, original: Shape, measure: Measure, floor: Floor, is_list: bool) -> None:
        self._original = original
        self._measure = measure
        self._is_list = is_list
        # Models merge frames in pairs, so a pair is what the floor of an image applies to.
        self._sizes = ScaledCandidates(original._replace(frames=min(2, original.frames)), measure, floor)
        self.floor = self._sizes.floor

    def best(self, tokens: int) -> Shape:
        def cost(frames: int) -> Cost:
            return self._measure(self.floor._replace(frames=frames))

        frames, total = self.floor.frames, self._original.frames
        if self._is_list and cost(total).tokens <= tokens:
            return self._sizes.best(tokens, total)
        # Doubling stops at the budget or at the host's own sampling rate, and so never measures a whole long video.
        while frames < total:
            more = min(2 * frames, total)
            if cost(more).tokens > tokens:
                fitting = last_where(frames, more - 1, lambda n: cost(n).tokens <= tokens)
                return self._sizes.best(tokens, self._fewest_like(fitting, cost))
            if frames >= 8 and cost(more).features == cost(frames).features:
                break
            frames = more
        shape = self._sizes.best(tokens, self._fewest_like(frames, cost))
        return self._original if shape[:2] == self._original[:2] and not self._is_list else shape

    def scale(self, rung: Shape) -> float:
        return self._sizes.scale(rung)

    def _fewest_like(self, frames: int, cost: Callable[[int], Cost]) -> int:
        """The frames that the host would really take of so many, in whole pairs."""
        sampled = first_where(self.floor.frames, frames, lambda n: cost(n).features >= cost(frames).features)
        return min(sampled + sampled % 2, frames)


def _scaled(shape: Shape, long_side: int) -> Shape:
    longest = max(shape.width, shape.height)
    return shape._replace(width=-(-shape.width * long_side // longest), height=-(-shape.height * long_side // longest))
