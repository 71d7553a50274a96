"""Gives a Trainer our loader for each evaluation or prediction, and accounts for every row once."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from vlm_data_plugin.hosts.hf.eval_loader import EvalLoader
from vlm_data_plugin.hosts.hf.loading import Loading
from vlm_data_plugin.hosts.seams import assigned, wrap
from vlm_data_plugin.pipeline.batches import Delivery
from vlm_data_plugin.pipeline.dataset import LazyDataset


class Evaluation:
    latest: EvalLoader

    def __init__(self, loading: Loading) -> None:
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

    def _receive(self, dataset: LazyDataset, delivery: Delivery) -> Any:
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
