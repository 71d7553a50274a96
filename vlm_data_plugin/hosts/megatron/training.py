"""Installs the plugin's loader in a Megatron trainer, and hooks into the run to resume, log and save.

Loading a step ends in an all-gather over all ranks. Inside a pipeline schedule that would deadlock, because later
stages wait for the first stage's activations. So each step is loaded whole, before the schedule starts.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.core import mpu
from swift.utils import get_current_device

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.megatron.evaluation import Evaluation
from vlm_data_plugin.hosts.megatron.losses import Losses, RowSums
from vlm_data_plugin.hosts.megatron.patches import MegatronPatches
from vlm_data_plugin.hosts.spec import Schedule
from vlm_data_plugin.hosts.trainer.context import Transfer
from vlm_data_plugin.hosts.trainer.dataset_losses import LossByDataset
from vlm_data_plugin.hosts.trainer.earlier_runs import megatron_step, read_state, warn_of_unknown_order, write_state
from vlm_data_plugin.hosts.trainer.extra_steps import announce_extra_steps
from vlm_data_plugin.loader.agreement import compare_records
from vlm_data_plugin.loader.checkpoint import DataState, Resumed, keep_validation_split
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Layout, Ranks
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.selfcheck import choose_decoding
from vlm_data_plugin.loader.stall_monitor import StallMonitor
from vlm_data_plugin.loader.steps import ENDLESS, Loading, StepLoader
from vlm_data_plugin.loader.work import RowWork
from vlm_data_plugin.log import announce, keep_clear_of_progress_bar
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.rows.dataset import LazyDataset, lazy_datasets
from vlm_data_plugin.workers.cpus import default_workers


class Training:
    """Serves one run of a Megatron trainer. All ranks must create this object just before the optimizer is built.

    The constructor patches the trainer, starts the fork server, and sets the step counts in the trainer's arguments,
    from which the learning-rate schedule is then built.

    Args:
        trainer: The trainer, whose model exists already.
        dataset: The training rows.
        validation: The validation rows, if any.
        schedule: How the trainer takes its rows.
        checkpoint: The checkpoint that the run resumes from, if any.
        after_saving: Is called on rank 0 after each checkpoint, with the held-out rows of a run that has such rows.

    Raises:
        StreamError: If the run cannot resume from the checkpoint.
    """

    def __init__(
        self,
        trainer: Any,
        dataset: LazyDataset,
        validation: LazyDataset | None,
        schedule: Schedule,
        checkpoint: Path | None,
        after_saving: Callable[[LazyDataset], None],
    ) -> None:
        keep_clear_of_progress_bar()
        args, ranks = trainer.args, _ranks()
        self._trainer, self._checkpoint, self._after_saving = trainer, checkpoint, after_saving
        loading = Loading(
            trainer._get_data_collator(),
            Layout(ranks, args.micro_batch_size, args.num_microbatches, has_full_steps=True),
            args.dataloader_num_workers or default_workers(),
            schedule.balancing,
            schedule.planned_epochs,
            Transfer(torch.device(get_current_device()), args.dataloader_pin_memory).stage,
            ends_with_rows=True,
        )
        dataset, resumed = _resume(checkpoint, dataset, validation, loading)
        validation = dataset.holdout.dataset if dataset.holdout else validation
        self._datasets = [dataset, *lazy_datasets(validation if args.eval_iters else None)]
        self._steps = StepLoader(dataset, loading, resumed, self._datasets[1:], is_on_all_ranks=lambda: True)
        self._steps.require_same_steps(str(checkpoint))
        self._stats = RunStats(args.output_dir, ranks)
        self._losses = Losses(trainer, ranks, dataset.encoder.sequence_multiple)
        self._totals = LossByDataset(dataset)
        self._stall_monitor = StallMonitor(self._steps.prefetcher)
        self._saved_step = resumed.step
        self._count_steps(schedule, loading)
        self._evaluation = self._evaluation_of(self._datasets[1], loading) if self._datasets[1:] else None
        if not self._evaluation:
            args.eval_iters = 0
        self._steps.fork([self._evaluation.prefetcher.work] if self._evaluation else [])

        MegatronPatches.TRAIN.wrap(self._train, on=trainer)
        MegatronPatches.MAKE_LOADERS.wrap(lambda stock, *datasets: (None, None), on=trainer)
        MegatronPatches.TRAIN_STEP.wrap(self._train_step, on=trainer)
        MegatronPatches.EVALUATE.wrap(self._evaluate, on=trainer)
        MegatronPatches.FINISH_LOG.wrap(self._finish_log, on=trainer)
        MegatronPatches.SAVE_CHECKPOINT.wrap(self._save_checkpoint, on=trainer)

    @property
    def has_new_length(self) -> bool:
        """Whether the mix has changed at a checkpoint, and with it the length of the run."""
        return self._steps.dataset.sampler.stage.epochs is not None

    def _count_steps(self, schedule: Schedule, loading: Loading) -> None:
        args, per_epoch = self._trainer.args, self._steps.planner.steps_per_epoch
        args.train_iters = self._last_step = schedule.steps_in_all(loading.grid, self._steps.dataset, per_epoch)
        if args.save_strategy == "epoch":
            args.save_steps = args.eval_steps = per_epoch
        epochs = int(loading.grid.known_epochs)
        self._epochs_to_finish = epochs if epochs and self._steps.end_after(epochs) else 0

    def _evaluation_of(self, dataset: LazyDataset, loading: Loading) -> Evaluation:
        choose_decoding(dataset, loading.collate)
        name = f"Evaluation on rank {self._stats.ranks.rank}"
        work = RowWork(dataset, loading.collate)
        prefetcher = Prefetcher(dataset, work, workers=loading.workers, name=name, stage=loading.stage)
        return Evaluation(self._trainer, dataset, prefetcher, self._stats, self._losses)

    def _rows_left(self) -> int:
        """Returns the rows that a packed run has not reached, if the steps that are loaded would end that run."""
        return self._steps.rows_left(self._epochs_to_finish) if self._epochs_to_finish else 0

    def _train(self, stock: Callable[..., None], *datasets: object) -> None:
        trainer, steps, stats = self._trainer, self._steps, self._stats
        if trainer.state.iteration != steps.resumed.step:
            raise StreamError(
                f"Megatron resumes after step {trainer.state.iteration:,}, but the data would resume after step "
                f"{steps.resumed.step:,}. Give only one checkpoint, such as in --model or --mcore_model."
            )
        if steps.resumed.step >= self._last_step and self._rows_left():
            trainer.args.train_iters = steps.resumed.step + 1
        compare_records(stats.ranks, self._datasets)
        steps.begin(stats, self._checkpoint and self._checkpoint.resolve().parent, self._last_step)
        try:
            stock(*datasets)
        except BaseException:
            self._record(self._losses.take() if stats.has_stopped_together else self._losses.take_without_losses())
            stats.summarise_after_crash()
            if stats.has_stopped_together:
                self._save_before_stopping()
            raise
        finally:
            steps.close()
            stats.finish()
        stats.summarise()

    def _train_step(self, stock: Callable[..., Any], _: object) -> Any:
        """Loads and trains one step, and adds another step if a packed run would otherwise leave rows untrained."""
        trainer, step = self._trainer, self._trainer.state.iteration
        loaded = self._steps.load(step, self._stats, self._last_step if step < self._last_step else ENDLESS)
        iterators = self._losses.iterators_for(loaded, step + 1)
        schedule: AbstractContextManager[None] = nullcontext()
        if step + 1 >= self._last_step and self._rows_left():
            if step + 1 == self._last_step:
                announce_extra_steps(self._rows_left(), step + 1, trainer.optimizer.param_groups[0]["lr"])
            trainer.args.train_iters = step + 2
            schedule = MegatronPatches.ADVANCE_SCHEDULE.replaced(lambda increment: None, on=trainer.opt_param_scheduler)
        with schedule:
            result = stock(iterators)
        self._stall_monitor.after_step(step + 1)
        return result

    def _evaluate(self, stock: Callable[..., Any], _: object) -> Any:
        assert self._evaluation
        self._record(self._losses.take())
        self._steps.prefetcher.pause()
        self._evaluation.prefetcher.fork_server = self._steps.prefetcher.fork_server
        return self._evaluation.run(lambda: stock(None))

    def _finish_log(self, stock: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        stock(logs, *args, **kwargs)
        stats = self._stats
        stats.wait_for_folder(self._steps.dataset.config.outage_timeout)  # the host appends each entry to a file there
        if self._evaluation and self._evaluation.is_running:
            logs.update(self._evaluation.take_figures())
            return
        self._record(self._losses.take())
        logs.update(self._stall_monitor.figures() | stats.take_figures())
        for name, mean in self._totals.take_means(stats.ranks).items():
            logs.setdefault(f"loss_{name}", mean)  # `--enable_channel_loss` may have used the name
        loss = stats.ranks.gather(logs.get("loss"))[-1]  # only the last pipeline stage knows the loss
        stats.record_figures(self._trainer.state.iteration, logs | {"loss": loss})

    def _record(self, batches: Sequence[RowSums]) -> None:
        """Adds the micro-batches of training to the loss of each dataset, and to the record of what trained."""
        for step, group in itertools.groupby(batches, key=lambda batch: batch.step):
            of_step = list(group)
            if step:  # an evaluation that has failed leaves its micro-batches behind, with step 0
                losses = [loss for batch in of_step for loss in self._totals.add(batch.rows, batch.sums)]
                rows = [row for batch in of_step for row in batch.rows]
                self._stats.record_step(step, self._steps.dataset, rows, losses)

    def _save_checkpoint(self, stock: Callable[[], None]) -> None:
        """Saves the data state first, so that no checkpoint looks complete and lacks that state."""
        dataset = self._steps.dataset
        self._stats.wait_for_folder(dataset.config.outage_timeout)
        self._record(self._losses.take())
        self._steps.prefetcher.pause()
        self._write_state()
        self._stats.write_summary()
        stock()
        self._saved_step = self._trainer.state.iteration
        if dataset.holdout and self._stats.ranks.rank == 0:
            self._after_saving(dataset.holdout.dataset)

    def _write_state(self) -> None:
        args, step = self._trainer.args, self._trainer.state.iteration
        merges = args.save_safetensors and args.merge_lora and args.tuner_type != "full"
        if self._stats.ranks.rank == 0:
            state = self._steps.to_json(replace(self._steps.state, step=step))
            for suffix in ("", "-merged") if merges else ("",):
                write_state(Path(args.output_dir, f"checkpoint-{step}{suffix}"), state)

    def _save_before_stopping(self) -> None:
        """Saves the last finished step after an error. That is possible because all ranks have stopped together."""
        trainer, step = self._trainer, self._trainer.state.iteration
        checkpoint = Path(trainer.args.output_dir, f"checkpoint-{step}")
        self._steps.close()
        trainer.finalize_training()  # gathers sharded weights, and waits for any asynchronous save
        if step != self._saved_step:
            with assigned(trainer.args, "async_save", False):
                trainer.save_checkpoint()
        elif checkpoint.is_dir():
            self._write_state()  # the new state resets the count of bad rows for the resumed run
        if checkpoint.is_dir():
            announce(f"The run has to stop. Its last finished step is saved in {checkpoint}.", logging.WARNING)


def _ranks() -> Ranks:
    """Returns the ranks of the run. Under pipeline parallelism, the ranks that share a batch are not consecutive."""
    separate = Ranks.consecutive(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return Ranks(separate.rank, separate.gather(mpu.get_data_parallel_rank()))


def _resume(checkpoint: Path | None, dataset: LazyDataset, validation: LazyDataset | None, loading: Loading) -> Resumed:
    dataset = loading.grid.scheduled(dataset)
    if not checkpoint:
        return Resumed(dataset, DataState())
    content, step = read_state(checkpoint), megatron_step(checkpoint)
    if content is None:
        keep_validation_split(None, dataset, str(checkpoint))  # called only to refuse a run that holds rows out
        warn_of_unknown_order(checkpoint)
        return Resumed(dataset, DataState(step))
    evaluated = validation.components if validation else ()
    return loading.resume(content | {"step": step}, dataset, str(checkpoint), evaluated, is_on_all_ranks=True)
