"""Joins the gauge to the throttle, learns what a batch costs, and says what it changes.

Decides how many workers to run and whether they may work ahead. Pure: time and readings are passed in.
"""

import math
import time
from collections import deque
from dataclasses import dataclass

from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.workers.memory_monitor import MemoryMonitor

_IDLE_WORKER_BYTES = 96 * 2**20  # the pages that a fork comes to copy
_MOST_PREFETCH_BYTES = 4 * 2**30
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 1.0
_PAUSE_FACTOR = 150  # keeps readings under 1% of a core

_SETTLE_SECONDS = 0.3  # for a change to show in the readings
_FIRST_CALM_SECONDS = 3.0
_LONGEST_CALM_SECONDS = 300.0
_RELAPSE_SECONDS = 30.0


class MemoryGuard:
    def __init__(self, monitor: MemoryMonitor, ceiling: int, name: str) -> None:
        self._monitor = monitor
        self._name = name
        self._peaks: deque[int] = deque(maxlen=32)
        self._warned = False
        self.throttle = Throttle(ceiling)
        self.reading = monitor.read()
        self.next_check = 0.0
        self.cpu_seconds = 0.0

    @property
    def task_bytes(self) -> int:
        """What a worker lately needed for one batch, at the worst."""
        return max(self._peaks, default=0)

    def record_peak(self, size: int) -> None:
        self._peaks.append(size)

    def prefetch_bytes(self, buffered: int) -> int:
        return min((self.reading.spare + buffered) // 2, _MOST_PREFETCH_BYTES) if self.throttle.prefetch else 0

    def check(self, buffered: int, trainer_waited: bool) -> None:
        started = time.thread_time()
        throttle, self.reading = self.throttle, self._monitor.read()
        cost = _IDLE_WORKER_BYTES + self.task_bytes
        workers, prefetch = throttle.workers, throttle.prefetch
        now = time.monotonic()
        if throttle.update(Situation(now, self.reading.spare, cost if self._peaks else None, buffered, trainer_waited)):
            changes = [f"prefetch {'restored' if throttle.prefetch else 'cut'}"] * (prefetch != throttle.prefetch)
            changes += [f"workers {workers} -> {throttle.workers}"] * (workers != throttle.workers)
            logger.info(f"{self._name}: {', '.join(changes)}; {self.reading}, about {format_bytes(cost)} a worker.")
        elif throttle.workers == 1 and self.reading.used > self.reading.limit:
            self.warn_of_minimum(0)
        spent = time.thread_time() - started
        self.cpu_seconds += spent
        self.next_check = now + min(max(_PAUSE_FACTOR * spent, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def warn_of_minimum(self, needed: int) -> None:
        """Called when one batch has to go ahead whatever it needs."""
        if not self._warned and self.reading.used + needed > self.reading.limit:
            self._warned = True
            logger.warning(
                f"{self._name}: even one batch at a time may not fit: {self.reading}, and a batch needs about "
                f"{format_bytes(needed or self.task_bytes)}. Give the job more memory, run fewer ranks on this node, "
                "or lower the batch size or the pixel limits."
            )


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
