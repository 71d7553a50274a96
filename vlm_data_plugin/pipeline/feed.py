"""Runs a stream of orders through the pool, under the memory guard, and times the trainer's waits."""

import time
from collections.abc import Iterable, Iterator

from vlm_data_plugin.memory.gauge import Gauge
from vlm_data_plugin.memory.guard import Guard
from vlm_data_plugin.pipeline.batches import BatchMaker, Delivery, Order
from vlm_data_plugin.pipeline.sample import keeping_random_state
from vlm_data_plugin.pool.pool import Pool
from vlm_data_plugin.pool.worker import Progress


class Feed:
    def __init__(self, maker: BatchMaker, workers: int, name: str, burst: int = 1) -> None:
        self._maker = maker
        self._burst = burst
        self._deliveries: Iterator[Delivery] = iter(())
        self.pool: Pool | None = None
        self.guard = Guard(Gauge(maker.dataset.config.memory_limit), workers, name)
        self.waited = 0.0

    def start(self, orders: Iterable[Order]) -> None:
        self.close()
        if self._maker.dataset.encoder.in_process:
            self._deliveries = map(self._make_here, orders)
        else:
            timeout = self._maker.dataset.config.row_timeout
            self._deliveries = self.pool = Pool(self._maker, orders, self.guard, timeout=timeout, burst=self._burst)

    def take(self) -> Delivery | None:
        started = time.monotonic()
        delivery = next(self._deliveries, None)
        self.waited += time.monotonic() - started
        return delivery

    def pause(self) -> None:
        if self.pool:
            self.pool.pause()

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self._deliveries, self.pool = iter(()), None

    def _make_here(self, order: Order) -> Delivery:
        with keeping_random_state():
            return self._maker(order, Progress())
