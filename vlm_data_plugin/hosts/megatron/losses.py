"""Hands the micro-batches of a step to Megatron's schedule, and watches the loss of each micro-batch.

Only the last pipeline stage computes a loss, and under context parallelism each of its ranks has a part of every row.
So each of those ranks keeps its own sums on the device, and the ranks add the sums up when the trainer logs or saves.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import mpu
from swift.megatron.utils import get_batch_on_this_cp_rank

from vlm_data_plugin.hosts.megatron.patches import MegatronPatches
from vlm_data_plugin.hosts.trainer.row_loss import RowLoss
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.types import IGNORED_LABEL, Batch, BatchRow, LoadedBatch

ReadSums = Callable[[], list[float] | None]  # waits for the device, and returns this rank's summed loss of each row


class Watched:
    """One micro-batch whose loss is being watched. It does not hold the tensors of the batch."""

    def __init__(self, rows: Sequence[BatchRow], step: int) -> None:
        self.rows, self.step = rows, step
        self.read_sums: ReadSums = lambda: None


class RowSums(NamedTuple):
    """The rows of one micro-batch, with the summed loss of each row if that is known."""

    step: int
    rows: Sequence[BatchRow]
    sums: Sequence[float] | None


class _MicroBatches(Iterator[Batch]):
    """The micro-batches of one step, for one model chunk. The attributes describe the latest micro-batch."""

    loaded: LoadedBatch
    watched: Watched

    def __init__(self, loaded: Sequence[LoadedBatch], watched: Sequence[Watched]) -> None:
        self._pairs = zip(loaded, watched, strict=True)

    def __next__(self) -> Batch:
        self.loaded, self.watched = next(self._pairs)
        return dict(self.loaded.batch)  # the host replaces and pops keys, and other chunks need the same batch


class Losses:
    """Patches a trainer's forward step, to find the loss of each row and to weigh the rows.

    Attributes:
        sums_tokens: Whether the loss is a cross-entropy over labels. Otherwise it is a mean over pairs or classes.
    """

    def __init__(self, trainer: Any, ranks: Ranks, sequence_multiple: int) -> None:
        self.sums_tokens = trainer.args.task_type == "causal_lm" and not trainer.args.rlhf_type
        self._trainer, self._ranks, self._sequence_multiple = trainer, ranks, sequence_multiple
        self._unread: list[Watched] = []
        MegatronPatches.FORWARD_STEP.wrap(self._forward_step, on=trainer)

    def iterators_for(self, loaded: Sequence[LoadedBatch], step: int) -> Any:
        """Returns a step as the schedule takes it. `step` counts from 1, and is 0 in evaluation."""
        watched = [Watched(each.rows, step) for each in loaded]
        self._unread += watched
        chunks = self._trainer.args.virtual_pipeline_model_parallel_size
        iterators = [_MicroBatches(loaded, watched) for _ in range(chunks or 1)]
        return iterators if chunks else iterators[0]

    def take(self) -> list[RowSums]:
        """Returns this rank's micro-batches since the last call. Every rank must call this method."""
        ranks, unread, self._unread = self._ranks, self._unread, []
        gathered = ranks.gather([each.read_sums() for each in unread])
        of_peers = [sums for sums, peer in zip(gathered, ranks.data_ranks, strict=True) if peer == ranks.data_rank]
        found = []
        for each, parts in zip(unread, zip(*of_peers, strict=True), strict=True):
            sums = list(map(sum, zip(*filter(None, parts), strict=True)))
            found.append(RowSums(each.step, each.rows if self.sums_tokens else RowLoss(each.rows).rows, sums or None))
        return found

    def take_without_losses(self) -> list[RowSums]:
        """Acts like `take`, but neither communicates nor reads the device, which may be unusable after a crash."""
        unread, self._unread = self._unread, []
        return [RowSums(each.step, each.rows, None) for each in unread]

    def _forward_step(self, stock: Callable[..., Any], batches: _MicroBatches, *args: Any, **kwargs: Any) -> Any:
        output, loss_function = stock(batches, *args, **kwargs)
        if self.sums_tokens:
            return output, partial(self._token_loss, loss_function, batches.loaded, batches.watched)
        return output, partial(self._mean_loss, loss_function, batches.watched, batches.loaded.scale)

    def _token_loss(self, stock: "partial[Any]", loaded: LoadedBatch, watched: Watched, losses: torch.Tensor) -> Any:
        if loaded.rows and mpu.get_tensor_model_parallel_rank() == 0:
            # The host's own function cuts the row numbers for context parallelism, as it has cut the labels.
            whole = {**stock.keywords, "labels": self._row_of_each_token(loaded).to(losses.device, non_blocking=True)}
            whole.pop("loss_scale")
            row_numbers = get_batch_on_this_cp_rank(self._trainer.args, whole)["labels"]
            in_loss = losses.detach().float().masked_fill(stock.keywords["labels"] == IGNORED_LABEL, 0)
            sums = in_loss.new_zeros(len(loaded.rows)).index_add_(0, row_numbers.flatten(), in_loss.flatten())
            watched.read_sums = sums.tolist
        return stock(losses)

    def _row_of_each_token(self, loaded: LoadedBatch) -> torch.Tensor:
        lines, width = loaded.batch["labels"].shape
        if lines == len(loaded.rows):
            return torch.arange(lines).repeat_interleave(width).view(lines, width)
        lengths = [length + -length % self._sequence_multiple for length in loaded.batch["seq_lens"]]
        ends = torch.tensor(list(itertools.accumulate(lengths))[:-1])
        return torch.bucketize(torch.arange(width), ends, right=True)[None]

    def _mean_loss(self, stock: Callable[..., Any], watched: Watched, scale: float, output: torch.Tensor) -> Any:
        trainer, rows = self._trainer, len(watched.rows)

        def average(stock: Callable[..., Any], metrics: dict[str, torch.Tensor]) -> Any:
            if trainer.wrapped_models[0].training:
                return stock({name: mean * scale for name, mean in metrics.items()})
            # The trainer takes two numbers as a sum and a count. A filler has no rows, and so no weight.
            sums = {name: torch.stack([mean * rows, mean.new_tensor(rows)]).float() for name, mean in metrics.items()}
            return stock(sums, torch.distributed.ReduceOp.SUM)

        row_loss = RowLoss(watched.rows)
        with MegatronPatches.AVERAGE_METRICS.wrapped(average, on=trainer):
            if rows and mpu.get_tensor_model_parallel_rank() == mpu.get_context_parallel_rank() == 0:
                with row_loss.watching():
                    loss, metrics = stock(output)
                watched.read_sums = row_loss.sums
            else:
                loss, metrics = stock(output)
        return loss * scale, metrics
