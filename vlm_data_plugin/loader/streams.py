"""The training loader of one rank.

It is a plain class, since accelerate swaps a `DataLoader` subclass for a stock one when a run resumes.

The training loader of one rank, when rows are packed.

The packs run on without regard to the trainer's epochs, whose length is only an estimate. So every rank has the
same number of batches, and an epoch that ends early or late loses no row.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.packing.planner import PackPlanner
from vlm_data_plugin.rows.batch_builder import BatchResult, BatchTask, looking_ahead
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.rank_slice import RankSlice


class TrainLoader:
    def __init__(
        self,
        dataset: LazyDataset,
        shard: RankSlice,
        feed: Prefetcher,
        *,
        receive: Callable[[BatchResult, int], Any] = lambda delivery, epoch: delivery.batch,
        batches_left: Callable[[int], int] = lambda number: 2**60,
    ) -> None:
        """`batches_left`, counted from a batch on, keeps the workers from loading past the end of the run."""
        self.dataset = dataset
        self.batch_size = shard.batch_size
        self.feed = feed
        self._shard = shard
        self._receive = receive
        self._batches_left = batches_left
        self._epoch = self._skipped = 0
        self._next_in_feed: int | None = None
        if not len(self):
            raise StreamError(
                f"{len(dataset):,} rows do not fill one batch of {shard.batch_size} on each of {shard.ranks} rank(s). "
                "Turn off dataloader_drop_last, or lower the batch size."
            )

    def __len__(self) -> int:
        return self._shard.batch_count(len(self.dataset))

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def skip(self, batches: int) -> "TrainLoader":
        """The next pass starts this far in. What is skipped is never loaded."""
        self._skipped = batches
        return self

    def __iter__(self) -> Iterator[Any]:
        epoch, first, self._skipped = self._epoch, self._skipped, 0
        return (self._receive(self._take(epoch * len(self) + batch), epoch) for batch in range(first, len(self)))

    def close(self) -> None:
        self.feed.close()
        self._next_in_feed = None

    def _take(self, number: int) -> BatchResult:
        """Batches are numbered through the whole run, so the feed does not drain between epochs."""
        delivery = self._next() if number == self._next_in_feed else None
        if delivery is None:
            self._start(range(number, number + max(self._batches_left(number), 1)))
            delivery = self._next()
        assert delivery
        self._next_in_feed = number + 1
        return delivery

    def _start(self, numbers: range) -> None:
        self.feed.start(looking_ahead(map(self._order, numbers), self.feed.guard.throttle.ceiling))

    def _next(self) -> BatchResult | None:
        delivery: BatchResult | None = self.feed.take()
        return delivery

    def _order(self, number: int) -> BatchTask:
        epoch, batch = divmod(number, len(self))
        return BatchTask(epoch, self._shard.training_positions(batch, len(self.dataset)))


class PackedLoader(TrainLoader):
    def __init__(self, *args: Any, plan: PackPlanner, packs: int, window: Window | None, **kwargs: Any) -> None:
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

    def _next(self) -> BatchResult | None:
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
