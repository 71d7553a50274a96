"""Gives a Trainer our loader for each evaluation or prediction, and accounts for every row once.

The evaluation loader of one rank, and the gathering that makes every usable row count exactly once.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply

from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.patching import assigned, wrap
from vlm_data_plugin.rows.batch_builder import BatchResult, BatchTask, looking_ahead
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import IGNORED_LABEL, Outcome


class Evaluation:
    latest: "EvalLoader"

    def __init__(self, loading: TrainerContext) -> None:
        self._loading = loading
        self._is_counting = False
        wrap(loading.trainer, "get_eval_dataloader", self._loader)
        wrap(loading.trainer, "get_test_dataloader", self._loader)
        wrap(loading.trainer, "evaluation_loop", self._loop)

    def usable_rows(self) -> dict[int, Any]:
        """Of the latest pass on all ranks, by position, each with its prompt if that is kept. A collective."""
        parts = self._loading.ranks.gather(self.latest.usable)
        return dict(sorted((row for part in parts for row in part.items()), key=lambda row: row[0]))

    def _loader(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loading, chosen = self._loading, next(iter([*args, *kwargs.values()]), None)
        datasets = loading.trainer.eval_dataset
        dataset = datasets if chosen is None else datasets[chosen] if isinstance(chosen, str) else chosen
        if isinstance(dataset, dict) and len(dataset) == 1:  # prediction takes no dictionary
            (dataset,) = dataset.values()
        if not isinstance(dataset, LazyDataset):
            return stock(*args, **kwargs)
        if not loading.accounts.started:
            loading.accounts.start_without_training()
            loading.announce(dataset, " to evaluate")
        maker, receive = loading.maker(dataset, training=False), partial(self._receive, dataset)
        self.latest = EvalLoader(dataset, loading.trainer, loading.ranks, loading.feed(maker, maker), receive)
        return self.latest

    def _receive(self, dataset: LazyDataset, delivery: BatchResult) -> Any:
        if self._is_counting:
            self._loading.accounts.record("eval", dataset, delivery.outcomes)
        return self._loading.transfer.send(delivery.batch)

    def _loop(self, loop: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, accounts = self._loading.trainer, self._loading.accounts
        self._loading.make_room()
        if not isinstance(dataloader, EvalLoader):
            return loop(dataloader, *args, **kwargs)
        is_first = dataloader.dataset not in accounts.evaluated  # later passes meet the same rows
        # Averaging tokens across ranks would make the loss of a batch depend on the batches next to it.
        alone = assigned(trainer.args, "average_tokens_across_devices", False)
        with alone, assigned(self, "_is_counting", is_first), closing(dataloader.feed):
            output = loop(dataloader, *args, **kwargs)
        if is_first:
            accounts.evaluated.append(dataloader.dataset)
            accounts.review("eval", dataloader.dataset)
            if not trainer.is_in_train:
                accounts.summarise()
        return output


class EvalLoader:
    def __init__(
        self, dataset: LazyDataset, trainer: Any, ranks: Ranks, feed: Prefetcher, receive: Callable[[BatchResult], Any]
    ) -> None:
        self.dataset = dataset
        self.batch_size = trainer.args.eval_batch_size
        self.feed = feed
        self.current: list[Outcome] = []  # of the latest batch
        self.usable: dict[int, Any] = {}  # positions, each with its prompt if the encoder keeps those
        self._trainer = trainer
        self._ranks = ranks
        self._shard = RankSlice(self.batch_size, ranks.data_rank, ranks.data_size)
        self._receive = receive
        # What accelerate reads from the loader that is running.
        self.end_of_dataloader, self.remainder = False, -1

    def __len__(self) -> int:
        return self._shard.batch_count(len(self.dataset))

    def __iter__(self) -> Iterator[Any]:
        rows, state = len(self.dataset), self._trainer.accelerator.gradient_state
        self._trainer.gather_function = self._gather  # the Trainer puts its own back after each loop
        orders = (BatchTask(0, self._shard.evaluation_positions(batch, rows)) for batch in range(len(self)))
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
