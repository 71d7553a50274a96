"""The training loader of one rank.

It is a plain class, since accelerate swaps a `DataLoader` subclass for a stock one when a run resumes.
"""

from collections.abc import Callable, Iterator
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.order.sharding import Shard
from vlm_data_plugin.pipeline.batches import Delivery, Order, looking_ahead
from vlm_data_plugin.pipeline.dataset import LazyDataset
from vlm_data_plugin.pipeline.feed import Feed


class TrainLoader:
    def __init__(
        self,
        dataset: LazyDataset,
        shard: Shard,
        feed: Feed,
        *,
        receive: Callable[[Delivery, int], Any] = lambda delivery, epoch: delivery.batch,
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

    def _take(self, number: int) -> Delivery:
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

    def _next(self) -> Delivery | None:
        delivery: Delivery | None = self.feed.take()
        return delivery

    def _order(self, number: int) -> Order:
        epoch, batch = divmod(number, len(self))
        return Order(epoch, self._shard.training_positions(batch, len(self.dataset)))
