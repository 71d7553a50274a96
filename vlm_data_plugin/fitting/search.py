"""Bisection for things that are costly to measure and only roughly monotonic."""

from collections.abc import Callable


def last_where(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The highest number in (low, high] found to hold, or `low`, which is not tried."""
    while low < high:
        middle = (low + high + 1) // 2
        if holds(middle):
            low = middle
        else:
            high = middle - 1
    return low


def first_where(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The lowest number in [low, high) found to hold, or `high`, which is not tried."""
    while low < high:
        middle = (low + high) // 2
        if holds(middle):
            high = middle
        else:
            low = middle + 1
    return high
