"""Bisection for things that are dear to measure and only roughly monotonic."""

from collections.abc import Callable


def last_where(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The highest number in (low, high] found to hold, or `low`, which is not tried."""
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(middle) else (low, middle - 1)
    return low


def first_where(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The lowest number in [low, high) found to hold, or `high`, which is not tried."""
    return -last_where(-high, -low, lambda negated: holds(-negated))
