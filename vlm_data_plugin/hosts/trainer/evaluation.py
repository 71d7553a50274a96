"""Gives a Trainer our loader for each evaluation or prediction, and counts each dataset's rows once."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from vlm_data_plugin.hosts.patches import TransformersPatches
from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.hosts.trainer.eval_loader import EvalLoader
from vlm_data_plugin.loader.dataloader import announce_loading
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.rows.dataset import LazyDataset


class Evaluation:
    """Patches the trainer when it is made. Adapters ask it which rows were usable, to line predictions up."""

    latest: EvalLoader

    def __init__(self, context: TrainerContext) -> None:
        self._context = context
        TransformersPatches.EVAL_LOADER.wrap(self._loader, on=context.trainer)
        TransformersPatches.TEST_LOADER.wrap(self._loader, on=context.trainer)
        TransformersPatches.EVALUATION_LOOP.wrap(self._loop, on=context.trainer)

    def usable_rows(self) -> dict[int, Sequence[int] | None]:
        """Of the latest pass on all ranks, by position, each with its prompt if that is kept. A collective."""
        prompts = {}
        for share in self._context.ranks.gather(self.latest.usable):
            prompts.update(share)
        return {position: prompts[position] for position in sorted(prompts)}

    def _loader(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context = self._context
        dataset = self._dataset_meant_by(next(iter([*args, *kwargs.values()]), None))
        if not isinstance(dataset, LazyDataset):
            return stock(*args, **kwargs)
        if not context.stats.is_started:
            context.stats.start_without_training()
            announce_loading(dataset, " to evaluate", context.workers)
        self.latest = EvalLoader(dataset, context)
        return self.latest

    def _dataset_meant_by(self, argument: object) -> object:
        """The Trainer passes a dataset, the name of one, or None for its own."""
        own = self._context.trainer.eval_dataset
        dataset = argument
        if argument is None:
            dataset = own
        elif isinstance(argument, str):
            dataset = own[argument]
        if isinstance(dataset, dict) and len(dataset) == 1:  # prediction takes no dictionary
            (dataset,) = dataset.values()
        return dataset

    def _loop(self, stock: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        context, trainer = self._context, self._context.trainer
        context.pause_training()
        if not isinstance(dataloader, EvalLoader):
            return stock(dataloader, *args, **kwargs)
        is_first_pass = dataloader.dataset not in context.evaluated
        with (
            # Averaging tokens across ranks would make the loss of a batch depend on the batches next to it.
            assigned(trainer.args, "average_tokens_across_devices", False),
            assigned(dataloader, "is_in_loop", True),
            assigned(dataloader, "records_rows", is_first_pass),
            closing(dataloader.prefetcher),
        ):
            output = stock(dataloader, *args, **kwargs)
        if is_first_pass:
            context.evaluated.append(dataloader.dataset)
            context.stats.review("eval", dataloader.dataset)
            if not trainer.is_in_train:
                context.stats.summarise()
        return output
