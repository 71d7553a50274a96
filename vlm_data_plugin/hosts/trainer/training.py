"""Installs the plugin's training loader in a Trainer, and hooks into the run to resume, log and save."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from vlm_data_plugin.hosts.patches import TransformersPatches
from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.hosts.trainer.dataset_losses import QuietEntry, TrainingLosses, hidden_from_console
from vlm_data_plugin.hosts.trainer.extra_steps import ExtraSteps
from vlm_data_plugin.hosts.trainer.row_loss import RowLoss
from vlm_data_plugin.hosts.trainer.train_loader import TrainerLoader
from vlm_data_plugin.loader.stall_monitor import StallMonitor
from vlm_data_plugin.log import announce
from vlm_data_plugin.plan.moves import Balancing


class Training(TrainerCallback):  # type: ignore[misc]
    """A callback that manages the training loader during a run.

    The constructor patches the trainer. The caller must then add this object to the trainer's callbacks.
    """

    def __init__(self, context: TrainerContext, balancing: Balancing) -> None:
        self._context = context
        self._balancing = balancing
        self._loader: TrainerLoader | None = None
        self._stall_monitor: StallMonitor | None = None
        self._checkpoint: Path | None = None  # the checkpoint that the run resumes from
        self._newest_loader: TrainerLoader | None = None
        self._saved_step = 0
        self._losses: TrainingLosses | None = None
        self._extra_steps: ExtraSteps | None = None
        # transformers' callback for `enable_jit_checkpoint` is called by `_save_if_preempted`, and not by the Trainer.
        callbacks = context.trainer.callback_handler.callbacks
        self._on_sigterm = next((callback for callback in callbacks if getattr(callback, "jit_manager", None)), None)
        if self._on_sigterm:
            callbacks.remove(self._on_sigterm)
        TransformersPatches.TRAIN.wrap(self._train, on=context.trainer)
        TransformersPatches.TRAIN_LOADER.wrap(self._train_loader, on=context.trainer)
        TransformersPatches.COUNT_STEPS.wrap(self._count_steps, on=context.trainer)
        TransformersPatches.LOAD_OPTIMIZER.wrap(self._load_optimizer, on=context.trainer)
        TransformersPatches.SAVE_CHECKPOINT.wrap(self._save_checkpoint, on=context.trainer)
        TransformersPatches.TRAINING_STEP.wrap(self._training_step, on=context.trainer)
        TransformersPatches.LOG.wrap(self._log, on=context.trainer)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, train_dataloader: Any, **_: Any
    ) -> None:
        """Starts the run on the loader that the Trainer has chosen.

        That loader is known only now, because a script may have requested other loaders to inspect a batch.
        """
        # A script may have wrapped the plugin's loader in its own loader.
        loader = train_dataloader if isinstance(train_dataloader, TrainerLoader) else self._newest_loader
        if loader is None:
            return
        if self._loader and self._loader is not loader:  # auto_find_batch_size is trying again
            self._loader.close()
        self._loader, self._saved_step = loader, state.global_step
        self._stall_monitor = StallMonitor(loader.prefetcher)
        self._context.training_prefetcher = loader.prefetcher
        self._context.evaluated.clear()
        loader.join_run()
        self._losses = TrainingLosses(self._context, loader.dataset)
        if loader.dataset.sampler.stage.epochs is not None:  # the mix has changed, and with it the length of the run
            _follow_schedule(self._context.trainer.lr_scheduler)
        if self._extra_steps:
            self._extra_steps.on_train_begin()

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._extra_steps:
            self._extra_steps.on_step_begin()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._stall_monitor:
            self._stall_monitor.after_step(state.global_step)
        if self._extra_steps:
            self._extra_steps.on_step_end()
        if self._losses:
            self._losses.after_step(logs=control.should_log)
        self._save_if_preempted(args, state, control)
        if control.should_save:
            self._context.pause_training()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._losses:
            self._losses.after_step(logs=control.should_log)
        if control.should_save:
            self._context.pause_training()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._on_sigterm:
            self._on_sigterm.on_train_end(args, state, control)

    def _save_if_preempted(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        """Makes all ranks save a checkpoint after this step if any rank has received SIGTERM.

        Stock saves whenever each rank notices the signal, which can be inside a step, and in a different step on each
        rank.
        """
        if self._on_sigterm and any(self._context.ranks.gather(self._on_sigterm.jit_manager.is_checkpoint_requested)):
            self._context.pause_training()
            self._on_sigterm.jit_manager.is_checkpoint_requested = True
            self._on_sigterm.on_step_end(args, state, control)

    def _train(self, stock: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        trainer, stats = self._context.trainer, self._context.stats
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(trainer.args.output_dir)
        self._checkpoint = Path(checkpoint) if checkpoint else None
        self._context.training_prefetcher = None
        try:
            with TransformersPatches.SKIP_BATCHES.wrapped(_skip_first_batches):
                result = stock(resume_from_checkpoint, *args, **kwargs)
            if self._losses:
                self._losses.write()
        except BaseException:
            self._record_after_crash()
            stats.summarise_after_crash()
            if stats.has_stopped_together:
                self._save_before_stopping()
            raise
        finally:
            self._checkpoint = self._newest_loader = self._extra_steps = None
            if self._loader:
                self._loader.close()
            stats.finish()
        if self._loader:
            stats.totals["train"] = self._loader.finished_state().stats  # a callback may have stopped a step halfway
            trainer.train_dataset.tokens_trained = stats.totals["train"].tokens - self._loader.tokens_resumed
            stats.summarise()
            if trainer.args.should_save:  # save beside the final weights, because another run may start from them
                self._loader.save_state(Path(trainer.args.output_dir))
        return result

    def _record_after_crash(self) -> None:
        """Records the rows up to the step that has failed, since a user looks for the cause among those rows."""
        if self._losses and self._loader:
            for loaded in self._loader.untrained_rows():
                self._losses.add(RowLoss(loaded.rows))
            self._losses.write(reads_device=self._context.stats.has_stopped_together)

    def _train_loader(self, stock: Callable[..., Any], skip_batches: int = 0) -> TrainerLoader:
        trainer = self._context.trainer
        if not trainer.args.auto_find_batch_size:  # transformers 4 would restore the checkpoint's batch size
            trainer._train_batch_size = trainer.args.train_batch_size
        loader = TrainerLoader(self._context, self._balancing, self._checkpoint).skip(skip_batches)
        if trainer.is_in_train:
            self._newest_loader = loader
        return loader

    def _training_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loaded = self._loader.take_next_rows() if self._loader else None
        losses = self._losses
        if not loaded or not losses:
            return stock(*args, **kwargs)
        batch = RowLoss(loaded.rows)
        losses.add(batch)
        if not losses.is_on and not batch.has_weights and loaded.scale == 1:
            return stock(*args, **kwargs)

        def compute_loss(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with batch.watching():
                loss = stock(*args, **kwargs)
            losses.check_weights(batch)
            return loss if loaded.scale == 1 else loss * loaded.scale

        with TransformersPatches.COMPUTE_LOSS.wrapped(compute_loss, on=self._context.trainer):
            return stock(*args, **kwargs)

    def _count_steps(self, stock: Callable[..., tuple[Any, ...]], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        epochs, *others = stock(*args, **kwargs)
        if self._newest_loader is not None:
            self._extra_steps = ExtraSteps(self._context.trainer, self._newest_loader)
            epochs = self._extra_steps.allow_more_epochs(epochs)
        return epochs, *others

    def _load_optimizer(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Starts the fork server of an FSDP run, and then loads the optimizer.

        The weights are sharded by now, and a later fork would keep a copy of the optimizer's state.
        """
        if self._newest_loader is not None:
            self._newest_loader.fork_after_sharding()
        stock(*args, **kwargs)

    def _save_checkpoint(self, stock: Callable[..., Any], model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
        """Saves the data state, and then the rest of the checkpoint.

        In this order, a killed process cannot leave a checkpoint that looks complete but lacks the data state.
        """
        trainer = self._context.trainer
        step = trainer.state.global_step
        self._wait_for_output_dir()
        if self._losses:
            self._losses.write()
        if self._loader and trainer.args.should_save:
            self._loader.save_state(Path(trainer._get_output_dir(trial), f"checkpoint-{step}"))
            self._context.stats.write_summary(train=self._loader.finished_state().stats)
        result = stock(model, trial, *args, **kwargs)
        self._saved_step = step
        return result

    def _save_before_stopping(self) -> None:
        """Saves a checkpoint of the last finished step after an error.

        Saving is still possible because all ranks have stopped together, between two steps.
        """
        trainer = self._context.trainer
        step = trainer.state.global_step
        if self._loader is None or trainer.args.save_strategy == "no" or step == 0:
            return
        self._loader.close()
        checkpoint = Path(trainer.args.output_dir, f"checkpoint-{step}")
        if step != self._saved_step:
            trainer._save_checkpoint(trainer.model_wrapped, None)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        elif trainer.args.should_save and checkpoint.is_dir():
            self._loader.save_state(checkpoint)  # the new state resets the count of bad rows for the resumed run
        if checkpoint.is_dir():
            announce(f"The run has to stop. Its last finished step is saved in {checkpoint}.", logging.WARNING)

    def _log(self, stock: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._stall_monitor and "loss" in logs:
            logs.update(self._stall_monitor.figures() | self._context.stats.take_figures())
            logs.update(self._losses.take_figures() if self._losses else {})
            self._context.stats.record_figures(self._context.trainer.state.global_step, logs)
        self._wait_for_output_dir()  # the hosts append each log entry to a file there
        hidden = self._losses.keys if self._losses else set()
        if hidden & logs.keys():
            logs = QuietEntry(logs)
            logs.hidden = hidden
        with hidden_from_console(hidden, self._context.trainer.callback_handler.callbacks):
            stock(logs, *args, **kwargs)

    def _wait_for_output_dir(self) -> None:
        if self._loader:
            self._context.stats.wait_for_folder(self._loader.dataset.config.outage_timeout)


def _follow_schedule(scheduler: Any) -> None:
    """Sets the learning rate of the first step from the schedule, in place of the checkpoint's rate."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate may have wrapped it
    if isinstance(scheduler, LambdaLR):
        scheduler._last_lr = [
            rate * factor(scheduler.last_epoch)
            for rate, factor in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        ]
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
            group["lr"] = rate
    elif hasattr(scheduler, "last_batch_iteration"):  # a scheduler of DeepSpeed
        scheduler.step(scheduler.last_batch_iteration)


def _skip_first_batches(stock: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    return dataloader.skip(num_batches) if isinstance(dataloader, TrainerLoader) else stock(dataloader, num_batches)
