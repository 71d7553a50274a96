"""The evaluation loader of one rank, and the gathering that makes every usable row count exactly once."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import recursively_apply

from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.loader.agreement import review
from vlm_data_plugin.loader.executor import Executor
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.plan.planner import EvaluationPlanner, Position
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import IGNORED_LABEL, Batch, LoadedBatch, Outcome


class EvalLoader:
    """Gives the batches that a single rank would make, shared out between the ranks. It has workers only in a pass.

    Unlike in training, no row is repeated or replaced. A batch that has no usable row gets a filler with no weight.
    """

    def __init__(self, dataset: LazyDataset, context: TrainerContext) -> None:
        ranks = context.ranks
        self.dataset = dataset
        self.batch_size = context.trainer.args.eval_batch_size
        self.is_in_loop = False  # whether the Trainer is going through it, and so every rank is
        self.records_rows = False  # whether this pass goes into the ledger
        self.current: list[Outcome] = []  # of the latest batch
        self.outcomes: list[Outcome] = []  # of the latest pass
        # What accelerate reads from the loader that is running.
        self.end_of_dataloader, self.remainder = False, -1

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
        trainer.gather_function = self._gather  # the Trainer puts its own back after each loop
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
        """The ranks agree on each batch, so that none is left waiting for one that has failed."""
        stats = self._context.stats
        try:
            ((result, _),) = executor.run(number, Position(), len(self), stats.ranks).batches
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
        self.current = result.outcomes
        self.outcomes += result.outcomes
        if not self._usable_in_batch() and "labels" in result.batch and not self.dataset.encoder.scores_sequences:
            result.batch["labels"].fill_(IGNORED_LABEL)  # for metrics that a host keeps by itself
        return self._context.transfer.send(result.batch)

    def _usable_in_batch(self) -> int:
        return sum(outcome.tokens > 0 for outcome in self.current)

    def _gather(self, data: Any) -> Any:
        """Losses, predictions or labels, with one entry for each usable row of every rank's batch."""
        return recursively_apply(self._gather_tensor, data)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        ranks = self._context.ranks
        tensor = torch.atleast_1d(tensor)
        if self.dataset.encoder.scores_sequences:  # so an unusable row has left no entry to cut off
            own = tensor[: len(tensor) * bool(self._usable_in_batch())].cpu()
            return torch.cat(list(ranks.gather_from_leaders(own))).to(tensor.device)
        count = min(self._usable_in_batch(), len(tensor)) if ranks.leads else 0
        if ranks.size == 1:
            return tensor[:count]
        padded = torch.cat([tensor[:count], tensor.new_zeros(self.batch_size - count, *tensor.shape[1:])])
        is_real = torch.arange(self.batch_size, device=tensor.device) < count
        everyones, is_real = self._context.trainer.accelerator.gather((padded, is_real.int()))
        return everyones[is_real.bool()]
