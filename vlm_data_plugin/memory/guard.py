"""Joins the gauge to the throttle, learns what a batch costs, and says what it changes."""

import time
from collections import deque

from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.memory.gauge import Gauge
from vlm_data_plugin.memory.throttle import Situation, Throttle

_IDLE_WORKER_BYTES = 96 * 2**20  # the pages that a fork comes to copy
_MOST_PREFETCH_BYTES = 4 * 2**30
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 1.0
_PAUSE_FACTOR = 150  # keeps readings under 1% of a core


class Guard:
    def __init__(self, gauge: Gauge, ceiling: int, name: str) -> None:
        self._gauge = gauge
        self._name = name
        self._peaks: deque[int] = deque(maxlen=32)
        self._warned = False
        self.throttle = Throttle(ceiling)
        self.reading = gauge.read()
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
        throttle, self.reading = self.throttle, self._gauge.read()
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
