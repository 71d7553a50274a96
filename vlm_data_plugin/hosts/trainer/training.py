"""Gives a Trainer our training loader, and follows its run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from vlm_data_plugin.hosts.patches import TransformersPatches
from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.hosts.trainer.train_loader import TrainerLoader
from vlm_data_plugin.loader.stall_monitor import StallMonitor


class Training(TrainerCallback):  # type: ignore[misc]
    """Patches the trainer when it is made, and must then be added to the trainer's callbacks."""

    def __init__(self, context: TrainerContext) -> None:
        self._context = context
        self._loader: TrainerLoader | None = None
        self._stall_monitor: StallMonitor | None = None
        self._checkpoint: Path | None = None
        TransformersPatches.TRAIN.wrap(self._train, on=context.trainer)
        TransformersPatches.TRAIN_LOADER.wrap(self._train_loader, on=context.trainer)
        TransformersPatches.LOG.wrap(self._log, on=context.trainer)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._loader and self._stall_monitor:
            self._loader.review()
            self._stall_monitor.after_step(state.global_step)
            if control.should_save:
                self._context.pause_training()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_save:
            self._context.pause_training()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if self._loader and args.should_save and checkpoint.is_dir():
            self._loader.save_state(checkpoint)

    def _train(self, stock: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        trainer, stats = self._context.trainer, self._context.stats
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(trainer.args.output_dir)
        self._checkpoint = Path(checkpoint) if checkpoint else None
        try:
            with TransformersPatches.SKIP_BATCHES.wrapped(_skip_first_batches):
                result = stock(resume_from_checkpoint, *args, **kwargs)
        except BaseException:
            stats.summarise_alone()
            raise
        finally:
            if self._loader:
                self._loader.close()
        if self._loader:
            self._loader.review()  # a callback may have ended the run inside a step
            self._loader.dataset.tokens_trained = stats.totals["train"].tokens - self._loader.tokens_resumed
            stats.summarise()
        return result

    def _train_loader(self, stock: Callable[..., Any], skip_batches: int = 0) -> TrainerLoader:
        trainer = self._context.trainer
        if self._loader:
            self._loader.close()
        if not trainer.args.auto_find_batch_size:  # transformers 4 would go back to the checkpoint's
            trainer._train_batch_size = trainer.args.train_batch_size
        self._loader = TrainerLoader(self._context, self._checkpoint)
        self._stall_monitor = StallMonitor(self._loader.prefetcher)
        self._context.training_prefetcher = self._loader.prefetcher
        self._context.evaluated.clear()
        return self._loader.skip(skip_batches)

    def _log(self, stock: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._stall_monitor and "loss" in logs:
            total = self._context.stats.totals["train"]
            logs.update(self._stall_monitor.figures())
            logs.update(data_fitted=total.fitted.total(), data_skipped=total.skipped.total())
        stock(logs, *args, **kwargs)


def _skip_first_batches(stock: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    return dataloader.skip(num_batches) if isinstance(dataloader, TrainerLoader) else stock(dataloader, num_batches)
