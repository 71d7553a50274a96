"""How many rows each source gives to an epoch."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from vlm_data_plugin.errors import StreamError

Strategy = Literal["concat", "under", "over", "once"]
Counts = tuple[int, ...]


def plan_phases(sizes: Counts, strategy: Strategy, weights: Sequence[float] | None, shuffle: bool) -> list[Counts]:
    """An epoch as consecutive phases, each with its number of rows from every source.

    `concat` takes every row once. The others follow `weights`: `under` until a source runs out, `over` until
    all have, repeating the early ones, and `once` until all have, going on without the early ones.
    """
    if strategy == "concat" or len(sizes) == 1:
        if shuffle:
            return [sizes]
        return [tuple(size * (i == only) for i, size in enumerate(sizes)) for only in range(len(sizes))]
    shares = _parse_weights(weights, len(sizes))
    if strategy != "once":
        lengths = _lengths_at_exhaustion(sizes, shares)
        return [apportion(math.floor(min(lengths)) if strategy == "under" else math.ceil(max(lengths)), shares)]
    phases = []
    while any(shares := [share * (size > 0) for share, size in zip(shares, sizes, strict=True)]):
        phases.append(apportion(math.floor(min(_lengths_at_exhaustion(sizes, shares))), shares))
        sizes = tuple(size - taken for size, taken in zip(sizes, phases[-1], strict=True))
    return phases


def apportion(total: int, weights: Sequence[Fraction | int]) -> Counts:
    """Whole numbers that sum to `total`, each within one of its exact share."""
    whole = sum(weights)
    exact = [Fraction(total * weight, whole) for weight in weights]
    by_remainder = sorted(range(len(exact)), key=lambda i: exact[i] % 1, reverse=True)
    rounded_up = set(by_remainder[: total - sum(map(math.floor, exact))])
    return tuple(math.floor(share) + (i in rounded_up) for i, share in enumerate(exact))


def _lengths_at_exhaustion(sizes: Counts, shares: Sequence[Fraction]) -> list[Fraction]:
    whole = sum(shares)
    return [size * whole / share for size, share in zip(sizes, shares, strict=True) if share]


def _parse_weights(weights: Sequence[float] | None, sources: int) -> list[Fraction]:
    if weights is None:
        return [Fraction(1)] * sources
    if len(weights) != sources:
        raise StreamError(f"There are {len(weights)} mixing shares for {sources} datasets. Give one for each.")
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise StreamError(f"The mixing shares {list(weights)} must be 0 or more, and not all 0.")
    # Through the decimal text, so that 30 rows at 0.3 make 100 and not 99.
    return [Fraction(str(weight)) for weight in weights]
