"""How much of a memory limit is kept free, for what the trainer allocates between two readings. It runs in the rank."""

from collections import deque

_USUAL_SHARE = 0.1  # of the limit
_LARGEST = 16 * 2**30
_SMALLEST_NARROWED = 2 * 2**30
_NARROWED_SHARE = 1 / 3  # of what the trainer leaves at its peak
_KILLS_ALL_FACTOR = 1.5  # where a wrong guess costs the run, and not one worker

_WATCH_SECONDS = 10.0  # before the trainer's use counts as known
_REMEMBERED_SECONDS = 600.0


def usual_margin(limit: int, kills_all: bool) -> int:
    return _widened(min(limit * _USUAL_SHARE, _LARGEST), kills_all)


def _widened(margin: float, kills_all: bool) -> int:
    return int(margin * _KILLS_ALL_FACTOR if kills_all else margin)


class Margin:
    """Narrows the usual margin of one limit where the trainer alone comes close to it, and would leave workers nothing.

    It keeps room for the trainer to return to its recent peak, and a part of what that peak leaves. So a steady
    trainer gets a narrow margin, and one that swings gets up to the usual one. It reads no clock and no memory itself.
    """

    def __init__(self, now: float) -> None:
        self._known_from = now + _WATCH_SECONDS
        self._peaks: deque[tuple[float, int]] = deque()  # times and uses, each lower than the one before

    def update(self, now: float, limit: int, trainer_bytes: int, kills_all: bool) -> int:
        """`trainer_bytes` is all that counts against the limit but for the loaders. Returns the margin."""
        while self._peaks and self._peaks[-1][1] <= trainer_bytes:
            self._peaks.pop()
        self._peaks.append((now, trainer_bytes))
        while self._peaks[0][0] < now - _REMEMBERED_SECONDS:
            self._peaks.popleft()

        usual = usual_margin(limit, kills_all)
        if now < self._known_from:
            return usual
        _, peak = self._peaks[0]
        above_peak = _widened(max((limit - peak) * _NARROWED_SHARE, _SMALLEST_NARROWED), kills_all)
        return min(peak - trainer_bytes + above_peak, usual)
