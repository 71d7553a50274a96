"""The smaller versions of one image or clip, from its floor up to the original.

Fewer pixels is not always fewer tokens, so every rung is measured. Rungs lie on one absolute scale, which
lets media of the same proportions share measurements.
"""

import math
from collections.abc import Callable
from typing import Protocol

from vlm_data_plugin.fit.ruler import Cost
from vlm_data_plugin.fit.search import first_where, last_where
from vlm_data_plugin.media.item import Shape

Measure = Callable[[Shape], Cost]

_LONG_SIDES = sorted({round(28 * 2 ** (step / 24)) for step in range(240)})
_TILE = 448
_MOST_TILES = 12
_MOST_STRETCH = 1.5


class Ladder(Protocol):
    @property
    def floor(self) -> Shape: ...

    def best(self, tokens: int) -> Shape:
        """The most faithful rung within `tokens`, or the floor."""


def choose_ladder(original: Shape, is_clip: bool, measure: Measure, min_features: int) -> Ladder:
    if is_clip:
        return ClipLadder(original, measure, min_features)
    # Only a model that tiles by proportions charges more for a tiny oblong than for a whole square tile.
    if original.frames == 1 and measure(Shape(_TILE, _TILE)).tokens < measure(Shape(64, 48)).tokens:
        return TileLadder(original, measure, min_features)
    return ScaleLadder(original, measure, min_features * math.ceil(original.frames / 2))


class ScaleLadder:
    """The same proportions at lower resolution."""

    def __init__(self, original: Shape, measure: Measure, min_features: int) -> None:
        self._measure = measure
        rungs = [*(_scaled(original, side) for side in _LONG_SIDES if side < max(original[:2])), original]
        self._rungs = rungs[first_where(0, len(rungs) - 1, lambda i: measure(rungs[i]).features >= min_features) :]
        self.floor = self._rungs[0]

    def best(self, tokens: int, frames: int | None = None) -> Shape:
        rungs = [rung._replace(frames=frames or rung.frames) for rung in self._rungs]
        return rungs[last_where(0, len(rungs) - 1, lambda i: self._measure(rungs[i]).tokens <= tokens)]


class TileLadder:
    """Sizes that are a whole grid of tiles. The model picks that grid, and would have stretched to it anyway."""

    def __init__(self, original: Shape, measure: Measure, min_features: int) -> None:
        def stretch(shape: Shape) -> float:
            return math.exp(abs(math.log(shape.width * original.height / (shape.height * original.width))))

        sides = range(1, _MOST_TILES + 1)
        grids = [Shape(x * _TILE, y * _TILE) for x in sides for y in sides if x * y <= _MOST_TILES]
        closest = {min((g for g in grids if g.width * g.height <= n * _TILE**2), key=stretch) for n in sides}
        grids = sorted((grid for grid in grids if grid in closest or stretch(grid) <= _MOST_STRETCH), key=stretch)
        whole = measure(original).tokens
        smaller = [grid for grid in grids if min_features <= measure(grid).features and measure(grid).tokens < whole]
        self._rungs = [(measure(rung).tokens, rung) for rung in [original, *smaller]]
        self.floor = min(self._rungs, key=lambda rung: rung[0])[1]

    def best(self, tokens: int) -> Shape:
        within = [rung for rung in self._rungs if rung[0] <= tokens]
        return max(within, key=lambda rung: rung[0])[1] if within else self.floor


class ClipLadder:
    """Smaller frames first, then fewer of them."""

    def __init__(self, original: Shape, measure: Measure, min_features: int) -> None:
        self._original = original
        self._measure = measure
        # Models merge frames in pairs, so a pair is what the floor of an image applies to.
        self._sizes = ScaleLadder(original._replace(frames=min(2, original.frames)), measure, min_features)
        self.floor = self._sizes.floor

    def best(self, tokens: int) -> Shape:
        def cost(frames: int) -> Cost:
            return self._measure(self.floor._replace(frames=frames))

        # Doubling stops at the budget or at the host's own sampling rate, and so never measures a whole long clip.
        frames, total = self.floor.frames, self._original.frames
        while frames < total:
            more = min(2 * frames, total)
            if cost(more).tokens > tokens:
                return self._sizes.best(tokens, last_where(frames, more - 1, lambda n: cost(n).tokens <= tokens))
            if frames >= 8 and cost(more).features == cost(frames).features:
                break
            frames = more
        sampled = first_where(self.floor.frames, frames, lambda n: cost(n).features >= cost(frames).features)
        shape = self._sizes.best(tokens, min(sampled + sampled % 2, frames))
        return self._original if shape[:2] == self._original[:2] else shape


def _scaled(shape: Shape, long_side: int) -> Shape:
    longest = max(shape.width, shape.height)
    return shape._replace(width=-(-shape.width * long_side // longest), height=-(-shape.height * long_side // longest))
