"""Provides loading metrics for the trainer's loggers, and warns once if loading slows training down."""

import logging
import time
from typing import NamedTuple

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.log import announce
from vlm_data_plugin.workers.cpus import default_workers

_PERIOD_SECONDS = 30
_PERIOD_STEPS = 5
_BOTTLENECK_SHARE = 0.25


class _Moment(NamedTuple):
    time: float
    seconds_waited: float
    step: int


class StallMonitor:
    """Tracks the share of time that training waits for data, period by period. Call `after_step` after every step."""

    def __init__(self, prefetcher: Prefetcher) -> None:
        self._prefetcher = prefetcher
        self._seconds_logged = 0.0
        self._period_start: _Moment | None = None
        self._is_first_period = True  # never warn in the first period, while workers are still being added
        self._has_warned = False

    def figures(self) -> dict[str, float]:
        """Returns the metrics to log: the seconds waited since the last call, the workers, and the memory in use."""
        prefetcher = self._prefetcher
        waited = prefetcher.seconds_waited - self._seconds_logged
        self._seconds_logged = prefetcher.seconds_waited
        return {
            "data_wait_s": round(waited, 3),
            "data_workers": len(prefetcher.pool.worker_ids) if prefetcher.pool else 0,
            "data_memory_gib": round(prefetcher.guard.reading.used / 2**30, 2),
        }

    def after_step(self, step: int) -> None:
        """Ends the current period if it is long enough, and warns if training spent over a quarter of it waiting."""
        now = _Moment(time.monotonic(), self._prefetcher.seconds_waited, step)
        start = self._period_start = self._period_start or now
        if self._has_warned or now.time - start.time < _PERIOD_SECONDS or step - start.step < _PERIOD_STEPS:
            return
        share = (now.seconds_waited - start.seconds_waited) / (now.time - start.time)
        if share > _BOTTLENECK_SHARE and not self._is_first_period:
            self._has_warned = True
            announce(f"Training waits for data {share:.0%} of the time. {self._remedy()}", logging.WARNING)
        self._period_start, self._is_first_period = now, False

    def _remedy(self) -> str:
        guard = self._prefetcher.guard
        workers, ceiling = guard.throttle.workers, guard.throttle.ceiling
        if not self._prefetcher.pool:
            return (
                "Rows load without workers, because in_process is set or the template requires it. "
                "Turn that off, or use smaller media."
            )
        if workers < ceiling:
            return (
                f"Only {workers} of {ceiling} workers are running, because memory is short: {guard.reading}. "
                "Give the job more memory, or lower the pixel limits."
            )
        if ceiling < default_workers():
            return f"Raise dataloader_num_workers from {ceiling} to {default_workers()}."
        return (
            f"All {ceiling} workers are busy. If the storage is slow, raise dataloader_num_workers. "
            "Otherwise give the job more CPUs, or store the media at a smaller size."
        )
