"""Decides from memory readings how many workers may run, and whether they may prefetch. Runs in the rank."""

import logging
import math
import time
from collections import deque
from dataclasses import dataclass, replace

from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.workers.memory_monitor import Margin, MemoryMonitor, MemoryReading, usual_margin

_IDLE_WORKER_BYTES = 96 * 2**20  # the pages that a forked worker eventually copies from its parent
_MOST_PREFETCH_BYTES = 4 * 2**30
_REMEMBERED_PEAKS = 32

_SHORTEST_CHECK_INTERVAL = 0.1
_LONGEST_CHECK_INTERVAL = 1.0
# The interval between checks is this many times the CPU time of a check, which keeps checks under 1% of a core.
_CHECK_INTERVAL_FACTOR = 150

_SETTLE_SECONDS = 0.3  # the time that a change needs to show in the readings
_FIRST_BACKOFF_SECONDS = 3.0  # the time without memory pressure before the throttle grows again
_LONGEST_BACKOFF_SECONDS = 300.0
_STABLE_SECONDS = 30.0  # if pressure returns sooner than this after growing, the growth came too early


class MemoryGuard:
    """Passes the monitor's readings to a throttle, learns how much memory a task needs, and logs every change.

    The guard only decides. The pool calls `check` once the time `next_check` has come, and then obeys `throttle` and
    `reading`, which any thread may read. One guard can serve several pools one after another, and keeps what it has
    learned.

    Args:
        monitor: Takes the memory readings.
        ceiling: The largest number of workers to allow.
        name: The word that starts each log line, such as "Training".
    """

    def __init__(self, monitor: MemoryMonitor, ceiling: int, name: str) -> None:
        self._monitor = monitor
        self._name = name
        self._peaks: deque[int] = deque(maxlen=_REMEMBERED_PEAKS)
        self._margins: dict[str, Margin] = {}  # the margin of each limit, by `MemoryReading.origin`
        self._warned = False
        self.throttle = Throttle(ceiling)
        self.reading = monitor.read()
        self.next_check = 0.0  # on the clock of time.monotonic
        self.cpu_seconds = 0.0  # the CPU time spent on checks
        logger.debug("%s: up to %d workers; %s, with %d ranks.", name, ceiling, self.reading, self.reading.ranks)

    @property
    def task_bytes(self) -> int:
        """The most memory that any recent task needed, or 0 if no task has been measured."""
        return max(self._peaks, default=0)

    def record_peak(self, size: int) -> None:
        """Records that a finished task needed `size` bytes at its peak."""
        self._peaks.append(size)

    def prefetch_bytes(self, buffered: int) -> int:
        """Returns how many bytes the finished results may occupy in total, given that they occupy `buffered` now."""
        if not self.throttle.prefetch:
            return 0
        return min((self.reading.spare + buffered) // 2, _MOST_PREFETCH_BYTES)

    def check(self, buffered: int, workers_are_busy: bool) -> None:
        """Takes a reading, updates the throttle, and sets the time of the next check.

        Args:
            buffered: The bytes in finished results and free buffers.
            workers_are_busy: Whether all the allowed workers are running tasks, so that more workers could help.
        """
        started = time.thread_time()
        now = time.monotonic()
        worker_cost = _IDLE_WORKER_BYTES + self.task_bytes
        self.reading = self._read(now, loader_bytes=self.throttle.workers * worker_cost + buffered)
        situation = Situation(now, self.reading.spare, worker_cost if self._peaks else None, buffered, workers_are_busy)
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
        """Warns if `needed` more bytes would exceed the memory limit. Each guard warns only once.

        This method is for a task that must run however much memory it needs.
        """
        if self._warned or self.reading.used + needed <= self.reading.limit:
            return
        self._warned = True
        batch_bytes = needed if needed else self.task_bytes
        logger.warning(
            f"{self._name}: even one batch at a time may not fit in memory: {self.reading}, and a batch needs about "
            f"{format_bytes(batch_bytes)}. Give the job more memory, run fewer ranks on this node, "
            "or lower the batch size or the pixel limits."
        )

    def _read(self, now: float, loader_bytes: int) -> MemoryReading:
        """Updates the margin of every limit. Returns the reading of the limit with the least spare memory."""
        closest, readings = self._monitor.read(), []
        for reading in (closest, *closest.others):
            if reading.origin not in self._margins:
                self._margins[reading.origin] = Margin(now)
            trainer_bytes = reading.used - reading.ranks * loader_bytes  # assumes that all ranks' loaders are alike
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
            "%s: %s, with a safety margin of %s (usually %s), %s spare for each of %d ranks, %s buffered, "
            "workers_are_busy=%s and a backoff of %g seconds.",
            self._name,
            summary,
            format_bytes(self.reading.margin),
            format_bytes(usual_margin(self.reading.limit, self.reading.kills_all)),
            format_bytes(situation.spare),
            self.reading.ranks,
            format_bytes(situation.buffered),
            situation.workers_are_busy,
            throttle.backoff_seconds,
        )


@dataclass(frozen=True)
class Situation:
    """The inputs of one decision of the throttle. Sizes are in bytes."""

    now: float
    spare: int  # this rank's spare memory, which is negative under memory pressure
    worker_cost: int | None  # the peak memory of one more worker; None until a task has been measured
    buffered: int  # the size of the finished results, which could be dropped
    workers_are_busy: bool


class Throttle:
    """The policy that sets `workers`, from 1 to `ceiling`, and `prefetch`. It does not read the clock or the memory.

    Under memory pressure, the throttle first turns off prefetching, and then removes enough workers to cover the
    shortfall. After a time without pressure, it first restores prefetching. It then adds workers for as long as all
    of them are busy, and at most doubles their number at a time.
    """

    def __init__(self, ceiling: int) -> None:
        self.ceiling = ceiling
        self.workers = 1
        self.prefetch = True
        self.backoff_seconds = _FIRST_BACKOFF_SECONDS
        self._last_change = self._last_pressure = self._last_growth = -math.inf

    def update(self, situation: Situation) -> bool:
        """Adjusts `workers` and `prefetch` to the situation. Returns whether either has changed."""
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
            # While the cost is unknown, assume that ending a worker frees almost nothing.
            worker_cost = situation.worker_cost or 1
            self.workers = max(self.workers - math.ceil(shortfall / worker_cost), 1)

    def _grow(self, situation: Situation) -> None:
        if not situation.worker_cost:
            return
        # Growth takes at most half of the spare memory. That leaves a range in which the throttle neither grows nor
        # shrinks.
        affordable = situation.spare // (2 * situation.worker_cost)
        if affordable == 0:
            return
        if not self.prefetch:
            self.prefetch = True
        elif situation.workers_are_busy and self.workers < self.ceiling:
            self.workers = min(self.workers + affordable, 2 * self.workers, self.ceiling)
        else:
            return
        self._last_growth = situation.now
