"""Evaluates and predicts on lazy datasets in a Trainer, so that every usable row counts exactly once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import torch
from accelerate.utils import recursively_apply

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.patches import TransformersPatches
from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.hosts.trainer.dataset_losses import LossByDataset
from vlm_data_plugin.hosts.trainer.row_loss import RowLoss
from vlm_data_plugin.loader.agreement import compare_records, review
from vlm_data_plugin.loader.executor import Executor
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.steps import announce_loading
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.plan.planner import EvaluationPlanner, PlannerState
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.policy import why_scores_would_mislead
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import IGNORED_LABEL, Batch, BatchRow, LoadedBatch, Outcome


class EvalLoader:
    """Yields this rank's share of the batches that a single-rank run would make. Workers run only during a pass.

    Unlike in training, no row is repeated or replaced. A batch with no usable row gets a filler row, whose results are
    discarded.

    Attributes:
        is_in_loop: Whether the Trainer's evaluation loop is iterating over this loader. Only then is it certain that
            all ranks take part, and so can communicate.
        records_rows: Whether this pass writes to the ledger.
        current: The outcome of each row of the latest batch.
        rows: The usable rows of the latest batch.
        outcomes: The outcome of each of this rank's rows in the latest pass.
    """

    def __init__(self, dataset: LazyDataset, context: TrainerContext) -> None:
        ranks = context.evaluation_ranks
        self.dataset = dataset
        self._groups = context.evaluation_groups
        self.batch_size = self._groups.prompts if self._groups else context.trainer.args.eval_batch_size
        self.is_in_loop = False
        self.records_rows = False
        self.current: list[Outcome] = []
        self.rows: Sequence[BatchRow] = ()
        self.outcomes: list[Outcome] = []
        # accelerate reads these two attributes from the active loader.
        self.end_of_dataloader, self.remainder = False, -1

        self._is_loss_next = False  # the Trainer gathers the loss of a batch before its other outputs
        self._context = context
        self._planner = EvaluationPlanner(dataset, RankSlice(self.batch_size, ranks.data_rank, ranks.data_size))
        self.prefetcher = Prefetcher(
            dataset,
            context.evaluation_work(dataset),
            workers=context.workers,
            name="Evaluation" if ranks.size == 1 else f"Evaluation on rank {ranks.rank}",
            stage=context.transfer.stage,
        )

    def __len__(self) -> int:
        return self._planner.batches_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        trainer = self._context.trainer
        trainer.gather_function = self._gather  # the Trainer restores its own function after each loop
        self.outcomes = []
        training = self._context.training_prefetcher
        self.prefetcher.fork_server = training.fork_server if training else None
        executor = Executor(self.prefetcher, self._planner, {})
        trainer.accelerator.gradient_state._add_dataloader(self)
        try:
            for number in range(len(self)):
                result = self._take(executor, number)
                self.end_of_dataloader = number == len(self) - 1
                yield self._deliver(result)
        finally:
            trainer.accelerator.gradient_state._remove_dataloader(self)
            self.prefetcher.close()

    def _take(self, executor: Executor, number: int) -> LoadedBatch:
        """Loads batch `number`. All ranks report their result, so that no rank keeps waiting for a failed rank."""
        stats = self._context.stats
        try:
            ((result, _),) = executor.run(number, PlannerState(), len(self), stats.ranks).batches
        except Exception as error:
            if self.is_in_loop:
                review(stats, "eval", self.dataset, failure=error)
            raise
        if self.records_rows:
            stats.record("eval", result.outcomes)
        if self.is_in_loop:
            review(stats, "eval", self.dataset, result.outcomes, judges=False)
        return result

    def _deliver(self, result: LoadedBatch) -> Batch:
        self.current, self.rows, self._is_loss_next = result.outcomes, result.rows, True
        self.outcomes += result.outcomes
        if self._groups and self._context.generation:
            fillers = (self.batch_size - len(result.batch)) * self._context.generation.compares_ranks
            return self._groups.share_of(result.batch + result.batch[:1] * fillers, self._context.ranks.rank)
        if not self.usable_in_batch() and "labels" in result.batch and not self.dataset.encoder.scores_sequences:
            result.batch["labels"].fill_(IGNORED_LABEL)  # keeps the filler row out of the host's own metrics
        return self._context.transfer.send(result.batch)

    def usable_in_batch(self) -> int:
        """Returns the number of usable rows in the latest batch, which is 0 if the batch holds only a filler."""
        return sum(outcome.tokens > 0 for outcome in self.current)

    def real_completions(self) -> list[bool]:
        """Returns whether each completion of the latest batch, on all ranks, is of a usable prompt and not of a filler.

        Every rank must call this method.
        """
        assert self._groups
        counts = self._context.evaluation_ranks.gather_from_leaders(self.usable_in_batch())
        return [
            number < count for count in counts for number in range(self.batch_size) for _ in range(self._groups.copies)
        ]

    def _gather(self, data: Any) -> Any:
        """Gathers losses, predictions or labels from all ranks, keeping only the entries of usable rows."""
        return recursively_apply(self._gather_tensor, data)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        ranks = self._context.evaluation_ranks
        tensor = torch.atleast_1d(tensor)
        is_loss, self._is_loss_next = self._is_loss_next, False
        if self.dataset.encoder.scores_sequences and not is_loss:
            # An unusable row has no entry here, so only a filler is dropped.
            own = tensor[: len(tensor) * bool(self.usable_in_batch())].cpu()
            return torch.cat(list(ranks.gather_from_leaders(own))).to(tensor.device)
        count = min(self.usable_in_batch(), len(tensor)) if ranks.leads else 0
        if ranks.size == 1:
            return tensor[:count]
        padded = torch.cat([tensor[:count], tensor.new_zeros(self.batch_size - count, *tensor.shape[1:])])
        is_real = torch.arange(self.batch_size, device=tensor.device) < count
        everyones, is_real = self._context.trainer.accelerator.gather((padded, is_real.int()))
        return everyones[is_real.bool()]


class Evaluation:
    """Patches a trainer's evaluation and prediction when it is constructed.

    The adapters ask this object which rows were skipped, to align predictions with the rows of the dataset.

    Attributes:
        latest: The most recently created evaluation loader.
        is_running: Whether the Trainer is in a pass over a lazy dataset.
        is_whole_run: Whether the run only evaluates or predicts. Such a run fails if it skips too many rows.
        keep_predictions: Called just before that failure with the output of the pass and the prefix of its metrics, so
            that the host can still save its predictions.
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
        """Returns the outcome of each row of the latest pass, in dataset order. All ranks must call this method."""
        shares = self._context.evaluation_ranks.gather_from_leaders(self.latest.outcomes)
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
        """Returns the dataset for the Trainer's argument, which is a dataset, a name, or None for `eval_dataset`."""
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
        self._context.pause_training()
        if not isinstance(dataloader, EvalLoader):
            return stock(dataloader, *args, **kwargs)
        with assigned(self._context.stats, "ranks", self._context.evaluation_ranks):
            return self._pass(stock, dataloader, *args, **kwargs)

    def _pass(self, stock: Callable[..., Any], dataloader: EvalLoader, *args: Any, **kwargs: Any) -> Any:
        context, trainer = self._context, self._context.trainer
        is_first_pass = dataloader.dataset not in context.evaluated
        if is_first_pass and not trainer.is_in_train:
            compare_records(context.evaluation_ranks, [dataloader.dataset])
        losses = LossByDataset(dataloader.dataset)
        is_mixture = len(set(losses.names)) > 1 and not trainer.args.torch_compile

        def prediction_step(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not is_mixture or not dataloader.rows:
                return stock(*args, **kwargs)
            batch = RowLoss(dataloader.rows)
            with batch.watching():
                result = stock(*args, **kwargs)
            losses.add(batch.rows, batch.sums())
            return result

        with (
            TransformersPatches.PREDICTION_STEP.wrapped(prediction_step, on=trainer),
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

        stats, prefix = (
            count_pass(dataloader.outcomes, context.evaluation_ranks),
            kwargs.get("metric_key_prefix", "eval"),
        )
        problem = why_scores_would_mislead(dataloader.dataset.policies, stats) if is_whole_run else None
        if problem:
            self.keep_predictions(output, prefix)
            raise StreamError(problem)
        output.metrics.update({f"{prefix}_{name}": count for name, count in metrics_of(stats).items()})
        if is_mixture:
            output.metrics.update(
                {f"{prefix}_{name}_loss": mean for name, mean in losses.take_means(context.evaluation_ranks).items()}
            )
        return output


def count_pass(outcomes: Sequence[Outcome], ranks: Ranks) -> RowStats:
    """Returns the row counts of one pass, summed over all ranks. Every rank must call this with its own outcomes."""
    own = RowStats()
    for outcome in outcomes:
        own.count(outcome)
    return RowStats.merge(ranks.gather_from_leaders(own))


def metrics_of(stats: RowStats) -> dict[str, int]:
    """Returns the counts that are logged with the metrics of a pass."""
    return {"rows": stats.rows, "skipped": stats.skipped.total(), "fitted": stats.fitted.total()}
