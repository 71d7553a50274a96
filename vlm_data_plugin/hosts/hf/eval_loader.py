"""The evaluation loader of one rank, and the gathering that makes every usable row count exactly once."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import recursively_apply

from vlm_data_plugin.fit.labels import IGNORED_LABEL
from vlm_data_plugin.hosts.hf.ranks import Ranks
from vlm_data_plugin.order.sharding import Shard
from vlm_data_plugin.pipeline.batches import Delivery, Order, looking_ahead
from vlm_data_plugin.pipeline.dataset import LazyDataset
from vlm_data_plugin.pipeline.feed import Feed
from vlm_data_plugin.pipeline.ledger import Outcome


class EvalLoader:
    def __init__(
        self, dataset: LazyDataset, trainer: Any, ranks: Ranks, feed: Feed, receive: Callable[[Delivery], Any]
    ) -> None:
        self.dataset = dataset
        self.batch_size = trainer.args.eval_batch_size
        self.feed = feed
        self.current: list[Outcome] = []  # of the latest batch
        self.usable: dict[int, Any] = {}  # positions, each with its prompt if the encoder keeps those
        self._trainer = trainer
        self._ranks = ranks
        self._shard = Shard(self.batch_size, ranks.data_rank, ranks.data_size)
        self._receive = receive
        # What accelerate reads from the loader that is running.
        self.end_of_dataloader, self.remainder = False, -1

    def __len__(self) -> int:
        return self._shard.batch_count(len(self.dataset))

    def __iter__(self) -> Iterator[Any]:
        rows, state = len(self.dataset), self._trainer.accelerator.gradient_state
        self._trainer.gather_function = self._gather  # the Trainer puts its own back after each loop
        orders = (Order(0, self._shard.evaluation_positions(batch, rows)) for batch in range(len(self)))
        self.feed.start(looking_ahead(orders, self.feed.guard.throttle.ceiling))
        state._add_dataloader(self)
        try:
            for number, delivery in enumerate(iter(self.feed.take, None), start=1):
                self.current, self.end_of_dataloader = delivery.outcomes, number == len(self)
                self.usable.update((row.position, row.prompt) for row in self.current if row.tokens)
                if not self._usable_rows() and "labels" in delivery.batch:
                    delivery.batch["labels"].fill_(IGNORED_LABEL)  # for metrics that a host keeps by itself
                yield self._receive(delivery)
        finally:
            state._remove_dataloader(self)
            self.feed.close()

    def _usable_rows(self) -> int:
        return sum(outcome.tokens > 0 for outcome in self.current)

    def _gather(self, data: Any) -> Any:
        def gather(tensor: Any) -> Any:
            tensor = torch.atleast_1d(tensor)
            counted = min(self._usable_rows(), len(tensor)) if self._ranks.leads else 0
            if self._ranks.size == 1:
                return tensor[:counted]
            padded = torch.cat([tensor[:counted], tensor.new_zeros(self.batch_size - counted, *tensor.shape[1:])])
            counts = torch.arange(self.batch_size, device=tensor.device) < counted
            everyones, is_counted = self._trainer.accelerator.gather((padded, counts.int()))
            return everyones[is_counted.bool()]

        return recursively_apply(gather, data)
