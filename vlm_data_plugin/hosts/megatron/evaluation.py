"""Evaluates in Megatron's loop, so that every usable validation row counts exactly once.

Megatron evaluates a fixed number of full steps. The last step is therefore completed with filler rows, which have no
weight in any metric.
"""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from vlm_data_plugin.hosts.megatron.losses import Losses
from vlm_data_plugin.hosts.megatron.patches import MegatronPatches
from vlm_data_plugin.hosts.trainer.dataset_losses import LossByDataset
from vlm_data_plugin.hosts.trainer.evaluation import count_pass, metrics_of
from vlm_data_plugin.loader.agreement import review
from vlm_data_plugin.loader.executor import Executor
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.plan.planner import EvaluationPlanner, PlannerState
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import IGNORED_LABEL, LoadedBatch, Outcome


class Evaluation:
    """The evaluation passes of one run. The constructor sets the trainer's `eval_iters`.

    Attributes:
        is_running: Whether the trainer is in a pass.
    """

    def __init__(
        self, trainer: Any, dataset: LazyDataset, prefetcher: Prefetcher, stats: RunStats, losses: Losses
    ) -> None:
        args, ranks = trainer.args, stats.ranks
        self.dataset, self.prefetcher, self.is_running = dataset, prefetcher, False
        self._trainer, self._stats, self._losses = trainer, stats, losses
        self._planner = EvaluationPlanner(dataset, RankSlice(args.micro_batch_size, ranks.data_rank, ranks.data_size))
        steps = math.ceil(self._planner.batches_per_epoch / args.num_microbatches)
        args.eval_iters = steps if args.eval_iters < 0 else min(steps, args.eval_iters)
        self._outcomes: list[Outcome] = []
        self._is_first_pass = True

    def run(self, evaluate: Callable[[], Any]) -> Any:
        """Calls the trainer's `evaluate`, and gives it the validation rows. Every rank must call this method."""
        args, executor = self._trainer.args, Executor(self.prefetcher, self._planner, {})
        end = args.eval_iters * args.num_microbatches
        starts = iter(range(0, end, args.num_microbatches))

        def next_step(stock: Callable[..., Any], _: object) -> Any:
            start = next(starts)
            loaded = self._load(executor, range(start, start + args.num_microbatches), end)
            return self._losses.iterators_for(list(map(self._without_filler_labels, loaded)), step=0)

        self._outcomes, self.is_running = [], True
        with MegatronPatches.NEXT_EVALUATION_STEP.wrapped(next_step, on=self._trainer), closing(self.prefetcher):
            metrics = evaluate()
        if self._is_first_pass:
            review(self._stats, "eval", self.dataset)
        self._is_first_pass = self.is_running = False
        return metrics

    def take_figures(self) -> dict[str, float]:
        """Returns the counts of the pass, and the loss of each dataset of a mixture. Every rank must call this."""
        ranks, totals = self._stats.ranks, LossByDataset(self.dataset)
        for batch in self._losses.take():
            totals.add(batch.rows, batch.sums)
        means = totals.take_means(ranks) if len(set(totals.names)) > 1 else {}
        return metrics_of(count_pass(self._outcomes, ranks)) | {f"{name}_loss": mean for name, mean in means.items()}

    def _load(self, executor: Executor, numbers: range, end: int) -> list[LoadedBatch]:
        """Loads the micro-batches of one step. All ranks report their result, so that none waits for a failed rank."""
        stats, loaded, failure = self._stats, [], None
        try:
            for number in numbers:
                loaded += [batch for batch, _ in executor.run(number, PlannerState(), end, stats.ranks).batches]
        except Exception as error:
            failure = error
        outcomes = [outcome for batch in loaded for outcome in batch.outcomes]
        self._outcomes += outcomes
        if self._is_first_pass:
            stats.record("eval", outcomes)
        review(stats, "eval", self.dataset, outcomes, failure=failure, judges=False)
        return loaded

    def _without_filler_labels(self, loaded: LoadedBatch) -> LoadedBatch:
        if loaded.rows or not self._losses.sums_tokens:
            return loaded
        return loaded._replace(batch=loaded.batch | {"labels": torch.full_like(loaded.batch["labels"], IGNORED_LABEL)})
