"""Figures for the trainer's loggers, and one notice when loading is what holds training up."""

import logging
import time

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.log import announce
from vlm_data_plugin.workers.cpus import default_workers

_WINDOW_SECONDS = 30
_WINDOW_STEPS = 5
_BOTTLENECK_SHARE = 0.25


class StallMonitor:
    def __init__(self, feed: Prefetcher) -> None:
        self._feed = feed
        self._logged_wait = 0.0
        self._window: tuple[float, float, int] | None = None  # time, wait and step at its start
        self._is_warm = self._has_spoken = False

    def figures(self) -> dict[str, float]:
        feed = self._feed
        waited, self._logged_wait = feed.waited - self._logged_wait, feed.waited
        return {
            "data_wait_s": round(waited, 3),
            "data_workers": len(feed.pool.worker_ids) if feed.pool else 0,
            "data_memory_gib": round(feed.guard.reading.used / 2**30, 2),
        }

    def after_step(self, step: int) -> None:
        now, waited = time.monotonic(), self._feed.waited
        started, waited_before, first_step = self._window = self._window or (now, waited, step)
        if self._has_spoken or now - started < _WINDOW_SECONDS or step - first_step < _WINDOW_STEPS:
            return
        share = (waited - waited_before) / (now - started)
        if self._is_warm and share > _BOTTLENECK_SHARE:  # in the first window the workers are still being added
            self._has_spoken = True
            announce(f"Training waits for data {share:.0%} of the time. {self._remedy()}", logging.WARNING)
        self._window, self._is_warm = (now, waited, step), True

    def _remedy(self) -> str:
        guard = self._feed.guard
        workers, ceiling = guard.throttle.workers, guard.throttle.ceiling
        if not self._feed.pool:
            return "This template runs the model while encoding, so it cannot use workers. Use smaller media."
        if workers < ceiling:
            return (
                f"Memory holds the workers at {workers} of {ceiling}: {guard.reading}. "
                "Give the job more memory, or lower the pixel limits."
            )
        if ceiling < default_workers():
            return f"Raise dataloader_num_workers from {ceiling} to {default_workers()}."
        return (
            f"All {ceiling} workers are busy. If the storage is slow, raise dataloader_num_workers. "
            "Otherwise give the job more CPUs, or store the media at a smaller size."
        )
