"""Decides from memory readings how many workers may run, and whether they may prefetch. It runs in the rank."""

import logging
import math
import time
from collections import deque
from dataclasses import dataclass, replace

from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.workers.memory_monitor import Margin, MemoryMonitor, MemoryReading, usual_margin

_IDLE_WORKER_BYTES = 96 * 2**20  # the pages that a fork comes to copy
_MOST_PREFETCH_BYTES = 4 * 2**30
_REMEMBERED_PEAKS = 32

_SHORTEST_CHECK_INTERVAL = 0.1
_LONGEST_CHECK_INTERVAL = 1.0
_CHECK_INTERVAL_FACTOR = 150  # times the CPU time of a check, which keeps checks under 1% of a core

_SETTLE_SECONDS = 0.3  # for a change to show in the readings
_FIRST_BACKOFF_SECONDS = 3.0  # without pressure, before growing again
_LONGEST_BACKOFF_SECONDS = 300.0
_STABLE_SECONDS = 30.0  # pressure sooner than this after growing back means that it was too early


class MemoryGuard:
    """Feeds the monitor's readings to a throttle, learns what a task costs, and logs every change under `name`.

    It only decides. The pool calls `check` once `next_check` has come, and then obeys `throttle` and `reading`, which
    any thread may read. One guard can serve several pools in turn, and keeps what it has learnt.
    """

    def __init__(self, monitor: MemoryMonitor, ceiling: int, name: str) -> None:
        self._monitor = monitor
        self._name = name
        self._peaks: deque[int] = deque(maxlen=_REMEMBERED_PEAKS)
        self._margins: dict[str, Margin] = {}  # by the origin of their limits
        self._warned = False
        self.throttle = Throttle(ceiling)
        self.reading = monitor.read()
        self.next_check = 0.0  # by time.monotonic
        self.cpu_seconds = 0.0  # spent on checks
        logger.debug("%s: up to %d workers; %s, with %d ranks.", name, ceiling, self.reading, self.reading.ranks)

    @property
    def task_bytes(self) -> int:
        """What a worker lately needed for one task, at the worst."""
        return max(self._peaks, default=0)

    def record_peak(self, size: int) -> None:
        self._peaks.append(size)

    def prefetch_bytes(self, buffered: int) -> int:
        """The most that finished results may take up, given that they take up `buffered` now."""
        if not self.throttle.prefetch:
            return 0
        return min((self.reading.spare + buffered) // 2, _MOST_PREFETCH_BYTES)

    def check(self, buffered: int, trainer_waited: bool) -> None:
        """Takes a reading, updates the throttle, and sets the time of the next check."""
        started = time.thread_time()
        now = time.monotonic()
        worker_cost = _IDLE_WORKER_BYTES + self.task_bytes
        self.reading = self._read(now, loader_bytes=self.throttle.workers * worker_cost + buffered)
        situation = Situation(now, self.reading.spare, worker_cost if self._peaks else None, buffered, trainer_waited)
        old_workers, old_prefetch = self.throttle.workers, self.throttle.prefetch
        if self.throttle.update(situation):
            self._log_change(old_workers, old_prefetch, worker_cost, situation)
        elif self.throttle.workers == 1 and self.reading.used > self.reading.limit:
            self.warn_of_minimum(0)
        spent = time.thread_time() - started
        self.cpu_seconds += spent
        interval = max(_CHECK_INTERVAL_FACTOR * spent, _SHORTEST_CHECK_INTERVAL)
        self.next_check = now + min(interval, _LONGEST_CHECK_INTERVAL)

    def warn_of_minimum(self, needed: int) -> None:
        """For a task that has to go ahead whatever it needs. Warns, once, if `needed` more bytes pass the limit."""
        if self._warned or self.reading.used + needed <= self.reading.limit:
            return
        self._warned = True
        batch_bytes = needed if needed else self.task_bytes
        logger.warning(
            f"{self._name}: even one batch at a time may not fit: {self.reading}, and a batch needs about "
            f"{format_bytes(batch_bytes)}. Give the job more memory, run fewer ranks on this node, "
            "or lower the batch size or the pixel limits."
        )

    def _read(self, now: float, loader_bytes: int) -> MemoryReading:
        """Of the limit that leaves the least to spare, once each has its own margin."""
        closest, readings = self._monitor.read(), []
        for reading in (closest, *closest.others):
            if reading.origin not in self._margins:
                self._margins[reading.origin] = Margin(now)
            trainer_bytes = reading.used - reading.ranks * loader_bytes  # taking the other ranks to be like this one
            margin = self._margins[reading.origin].update(now, reading.limit, trainer_bytes, reading.kills_all)
            readings.append(replace(reading, narrowed_margin=margin, others=()))
        return min(readings, key=lambda reading: reading.spare)

    def _log_change(self, old_workers: int, old_prefetch: bool, worker_cost: int, situation: "Situation") -> None:
        throttle, changes = self.throttle, []
        if throttle.prefetch != old_prefetch:
            changes.append("prefetch restored" if throttle.prefetch else "prefetch cut")
        if throttle.workers != old_workers:
            changes.append(f"workers {old_workers} -> {throttle.workers}")
        summary = ", ".join(changes)
        message = f"{self._name}: {summary}; {self.reading}, about {format_bytes(worker_cost)} a worker."
        is_forced_by_memory = situation.spare < 0
        logger.log(logging.INFO if is_forced_by_memory else logging.DEBUG, message)
        logger.debug(
            "%s: %s, with a margin of %s (usually %s), %s spare for each of %d ranks, %s buffered, "
            "trainer_waited=%s and a backoff of %g seconds.",
            self._name,
            summary,
            format_bytes(self.reading.margin),
            format_bytes(usual_margin(self.reading.limit, self.reading.kills_all)),
            format_bytes(situation.spare),
            self.reading.ranks,
            format_bytes(situation.buffered),
            situation.trainer_waited,
            throttle.backoff_seconds,
        )


@dataclass(frozen=True)
class Situation:
    """All that the throttle decides by. Sizes are in bytes."""

    now: float
    spare: int  # negative under pressure
    worker_cost: int | None  # of one more at its peak; None until a task has been measured
    buffered: int  # in finished results that could be dropped
    trainer_waited: bool


class Throttle:
    """The policy: sets `workers`, from 1 to `ceiling`, and `prefetch`. It reads no clock and no memory itself.

    Under pressure it cuts prefetching first, and then as many workers as cover the shortfall. After a time without
    pressure it restores prefetching, and then adds workers, at most doubling them, for as long as the trainer waits.
    """

    def __init__(self, ceiling: int) -> None:
        self.ceiling = ceiling
        self.workers = 1
        self.prefetch = True
        self.backoff_seconds = _FIRST_BACKOFF_SECONDS
        self._last_change = self._last_pressure = self._last_growth = -math.inf

    def update(self, situation: Situation) -> bool:
        """Returns whether anything changed."""
        if situation.now - self._last_change < _SETTLE_SECONDS:
            return False
        before = self.workers, self.prefetch
        if situation.spare < 0:
            self._cut(situation)
        elif situation.now - self._last_pressure >= self.backoff_seconds:
            self._grow(situation)
        changed = before != (self.workers, self.prefetch)
        if changed:
            self._last_change = situation.now
        return changed

    def _cut(self, situation: Situation) -> None:
        had_pressure = self._last_pressure > -math.inf
        if had_pressure and self._last_growth > self._last_pressure:
            if situation.now - self._last_growth < _STABLE_SECONDS:
                self.backoff_seconds = min(2 * self.backoff_seconds, _LONGEST_BACKOFF_SECONDS)
            else:
                self.backoff_seconds = _FIRST_BACKOFF_SECONDS
        self._last_pressure = situation.now

        shortfall = -situation.spare
        if self.prefetch:
            self.prefetch = False
            shortfall -= situation.buffered
        if shortfall > 0:
            worker_cost = situation.worker_cost or 1  # while it is unknown, count on a worker to free next to nothing
            self.workers = max(self.workers - math.ceil(shortfall / worker_cost), 1)

    def _grow(self, situation: Situation) -> None:
        if not situation.worker_cost:
            return
        # Growth takes half of what is spare at most, which leaves a band in which nothing changes.
        affordable = situation.spare // (2 * situation.worker_cost)
        if affordable == 0:
            return
        if not self.prefetch:
            self.prefetch = True
        elif situation.trainer_waited and self.workers < self.ceiling:
            self.workers = min(self.workers + affordable, 2 * self.workers, self.ceiling)
        else:
            return
        self._last_growth = situation.now
