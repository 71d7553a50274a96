"""The training loader of one rank, when rows are packed.

The packs run on without regard to the trainer's epochs, whose length is only an estimate. So every rank has the
same number of batches, and an epoch that ends early or late loses no row.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from vlm_data_plugin.order.packing import Window
from vlm_data_plugin.pipeline.batches import Delivery
from vlm_data_plugin.pipeline.loader import TrainLoader
from vlm_data_plugin.pipeline.pack_plan import PackPlan


class PackedLoader(TrainLoader):
    def __init__(self, *args: Any, plan: PackPlan, packs: int, window: Window | None, **kwargs: Any) -> None:
        """`packs` is this rank's number for one epoch. With no `window`, it starts with the trainer's epoch."""
        self.packs = packs
        self.window = window  # after the latest batch that the trainer took
        self._plan = plan
        self._windows: deque[Window] = deque()  # after each batch that is under way
        super().__init__(*args, **kwargs)

    def __len__(self) -> int:
        return -(-self.packs // self.batch_size)

    def _start(self, numbers: range) -> None:
        self.feed.close()
        self._windows.clear()
        self._plan.go_to(self.window or self._plan.start_of(numbers.start // len(self)))
        self.feed.start(self._tasks(numbers), on_arrival=self._learn)

    def _next(self) -> Delivery | None:
        while isinstance(result := self.feed.take(), list):
            pass
        if result:
            self.window = self._windows.popleft()
        return result  # type: ignore[no-any-return]

    def _tasks(self, numbers: range) -> Iterator[Any]:
        """It must never wait, so it has more rows measured whenever the next batch cannot be planned yet."""
        plan = self._plan
        for number in numbers:
            count = min(self.batch_size, self.packs - number % len(self) * self.batch_size)
            while plan.is_running_short() or not (packs := plan.next_packs(count)):
                yield plan.next_to_measure()
            self._windows.append(plan.window)
            yield packs

    def _learn(self, result: Any) -> None:
        if isinstance(result, list):
            self._plan.learn(result)
