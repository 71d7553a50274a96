"""Decides how many workers to run and whether they may work ahead. Pure: time and readings are passed in."""

import math
from dataclasses import dataclass

_SETTLE_SECONDS = 0.3  # for a change to show in the readings
_FIRST_CALM_SECONDS = 3.0
_LONGEST_CALM_SECONDS = 300.0
_RELAPSE_SECONDS = 30.0


@dataclass(frozen=True)
class Situation:
    now: float
    spare: int  # negative under pressure
    worker_cost: int | None  # of one more at its peak; None until a batch has been measured
    buffered: int  # in finished batches that could be dropped
    trainer_waited: bool


class Throttle:
    def __init__(self, ceiling: int) -> None:
        self.ceiling = ceiling
        self.workers = 1
        self.prefetch = True
        self._changed_at = self._pressed_at = self._grown_at = -math.inf
        self._calm_needed = _FIRST_CALM_SECONDS

    def update(self, situation: Situation) -> bool:
        """Returns whether anything changed."""
        before = self.workers, self.prefetch
        if situation.now - self._changed_at >= _SETTLE_SECONDS:
            if situation.spare < 0:
                self._cut(situation)
            elif situation.now - self._pressed_at >= self._calm_needed:
                self._grow(situation)
        if changed := before != (self.workers, self.prefetch):
            self._changed_at = situation.now
        return changed

    def _cut(self, situation: Situation) -> None:
        if self._grown_at > self._pressed_at > -math.inf:
            # Pressure soon after growing back means that it was too soon.
            relapsed = situation.now - self._grown_at < _RELAPSE_SECONDS
            self._calm_needed = min(2 * self._calm_needed, _LONGEST_CALM_SECONDS) if relapsed else _FIRST_CALM_SECONDS
        self._pressed_at = situation.now
        shortfall = -situation.spare - (situation.buffered if self.prefetch else 0)
        self.prefetch = False
        if shortfall > 0:
            self.workers = max(self.workers - math.ceil(shortfall / (situation.worker_cost or 1)), 1)

    def _grow(self, situation: Situation) -> None:
        # Growth takes half of what is spare at most, which leaves a band in which nothing changes.
        affordable = situation.spare // (2 * situation.worker_cost) if situation.worker_cost else 0
        if not affordable:
            return
        if not self.prefetch:
            self.prefetch = True
        elif situation.trainer_waited and self.workers < self.ceiling:
            self.workers = min(self.workers + affordable, 2 * self.workers, self.ceiling)
        else:
            return
        self._grown_at = situation.now
