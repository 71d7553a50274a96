"""Gives a Trainer our loader for each evaluation or prediction, and counts each dataset's rows once."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.patches import TransformersPatches
from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.hosts.trainer.eval_loader import EvalLoader
from vlm_data_plugin.loader.agreement import compare_records, review
from vlm_data_plugin.loader.steps import announce_loading
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.policy import why_scores_would_mislead
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.types import Outcome


class Evaluation:
    """Patches the trainer when it is made. Adapters ask it which rows were skipped, to line predictions up.

    Attributes:
        is_running: Whether the Trainer is in a pass over a lazy dataset.
        is_whole_run: Whether the run only evaluates or predicts. Such a run fails if it leaves too many rows out.
        keep_predictions: Is given the output of a pass just before that failure, and the prefix of its metrics.
    """

    latest: EvalLoader

    def __init__(self, context: TrainerContext) -> None:
        self._context = context
        self.is_running = False
        self.is_whole_run = context.trainer.train_dataset is None
        self.keep_predictions: Callable[[Any, str], None] = lambda output, prefix: None
        TransformersPatches.EVAL_LOADER.wrap(self._loader, on=context.trainer)
        TransformersPatches.TEST_LOADER.wrap(self._loader, on=context.trainer)
        TransformersPatches.EVALUATION_LOOP.wrap(self._loop, on=context.trainer)

    def outcomes(self) -> list[Outcome]:
        """Returns what became of each row of the latest pass, in the order of the dataset. All ranks must call it."""
        shares = self._context.ranks.gather_from_leaders(self.latest.outcomes)
        return sorted((outcome for share in shares for outcome in share), key=lambda outcome: outcome.position)

    def reference(self, outcome: Outcome) -> str | None:
        """Returns the answer that the dataset has for a row of the latest pass, even for a row that was skipped."""
        dataset = self.latest.dataset
        row = dataset.sampler.row_at(0, outcome.position)
        return dataset.components[row.component].reference(row.row)

    def _loader(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context = self._context
        dataset = self._dataset_meant_by(next(iter([*args, *kwargs.values()]), None))
        if not isinstance(dataset, LazyDataset):
            return stock(*args, **kwargs)
        dataset = context.successors.get(dataset, dataset)
        if not context.stats.is_started:
            context.stats.start_without_training()
            announce_loading(dataset, f"{len(dataset):,} rows to evaluate", context.workers)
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
        if is_first_pass and not trainer.is_in_train:
            compare_records(context.ranks, [dataloader.dataset])
        with (
            # Averaging tokens across ranks would make the loss of a batch depend on the batches next to it.
            assigned(trainer.args, "average_tokens_across_devices", False),
            assigned(self, "is_running", True),
            assigned(dataloader, "is_in_loop", True),
            assigned(dataloader, "records_rows", is_first_pass),
            closing(dataloader.prefetcher),
        ):
            output = stock(dataloader, *args, **kwargs)
        is_whole_run = self.is_whole_run and not trainer.is_in_train
        if is_first_pass:
            context.evaluated.append(dataloader.dataset)
            review(context.stats, "eval", dataloader.dataset, judges=not is_whole_run)
            if not trainer.is_in_train:
                context.stats.summarise()

        stats, prefix = self._count_pass(dataloader), kwargs.get("metric_key_prefix", "eval")
        problem = why_scores_would_mislead(dataloader.dataset.policies, stats) if is_whole_run else None
        if problem:
            self.keep_predictions(output, prefix)
            raise StreamError(problem)
        counts = {"rows": stats.rows, "skipped": stats.skipped.total(), "fitted": stats.fitted.total()}
        output.metrics.update({f"{prefix}_{name}": count for name, count in counts.items()})
        return output

    def _count_pass(self, loader: EvalLoader) -> RowStats:
        """Returns the counts of all ranks."""
        ranks, own = self._context.ranks, RowStats()
        for outcome in loader.outcomes:
            own.count(outcome)
        return RowStats.merge(ranks.gather_from_leaders(own))
