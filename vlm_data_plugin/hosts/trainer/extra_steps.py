"""Adds steps to a packed run whose last epoch ends before all of its rows have been trained on.

The number of packs in an epoch is estimated from a sample, and the Trainer derives its step count and its learning rate
schedule from that estimate. To allow more steps, this module gives the Trainer an unlimited number of epochs, so that
only `max_steps` ends the run. While rows are left, `max_steps` is raised by one step at a time. Every rank knows the
packing windows of all ranks, so all ranks add the same steps.
"""

import copy
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

from transformers import Trainer

from vlm_data_plugin.hosts.trainer.train_loader import TrainerLoader
from vlm_data_plugin.log import announce, counted


class ExtraSteps:
    """Adds the extra steps for one call of `train`. Does nothing unless the run is packed and has whole epochs."""

    def __init__(self, trainer: Trainer, loader: TrainerLoader) -> None:
        args = trainer.args
        # ms-swift has `max_epochs` in addition to `num_train_epochs`.
        epochs = min(args.num_train_epochs, getattr(args, "max_epochs", None) or math.inf)
        self._trainer, self._loader, self._epochs = trainer, loader, int(epochs)
        ends_with_epoch = args.max_steps <= 0 and epochs == self._epochs
        self._last_step = loader.allow_extra_steps(self._epochs) if ends_with_epoch else None
        if self._last_step and loader.resumed_step >= self._last_step and not loader.rows_left(self._epochs):
            self._last_step = None  # the checkpoint comes from a finished run
        self._restore_schedule: Callable[[], None] | None = None
        self._has_announced = False

    def allow_more_epochs(self, epochs: int) -> int:
        """Returns the Trainer's epoch count: unlimited if extra steps may follow, and otherwise `epochs`."""
        if not self._last_step:
            return epochs
        trainer_log = logging.getLogger(Trainer.__module__)

        def show_real_epochs(record: logging.LogRecord) -> bool:
            if f"{sys.maxsize:,}" in str(record.msg):
                record.msg = str(record.msg).replace(f"{sys.maxsize:,}", f"{epochs:,}")
                trainer_log.filters = [each for each in trainer_log.filters if each is not show_real_epochs]
            return True

        trainer_log.filters.insert(0, show_real_epochs)
        return sys.maxsize

    def on_train_begin(self) -> None:
        """Restores the real epoch count in the Trainer's state, and lets a run that resumes at its end continue."""
        state = self._trainer.state
        if self._last_step:
            state.num_train_epochs = math.ceil(self._trainer.args.num_train_epochs)
            if state.global_step >= self._last_step:
                self._run_until(state.global_step + 1)

    def on_step_begin(self) -> None:
        """Raises `max_steps` by one if this step would be the last but leaves rows untrained.

        The step is already loaded at this point, so the number of remaining rows is known.
        """
        step = self._trainer.state.global_step + 1
        if not self._last_step or step < self._last_step:
            return
        rows_left = self._loader.rows_left(self._epochs)
        if rows_left and not self._has_announced:
            announce_extra_steps(rows_left, step, self._trainer.optimizer.param_groups[0]["lr"])
            self._has_announced = True
        if rows_left:
            self._run_until(step + 1)
        if rows_left or step > self._last_step:
            self._restore_schedule = _snapshot_schedule(self._trainer)

    def on_step_end(self) -> None:
        """Keeps this step's learning rate for the next extra step, because the schedule would decay to zero."""
        if self._restore_schedule:
            self._restore_schedule()
            self._restore_schedule = None

    def _run_until(self, step: int) -> None:
        self._trainer.state.max_steps = step
        if hasattr(self._trainer.args, "max_epochs"):
            self._trainer.args.max_epochs = None


def announce_extra_steps(rows_left: int, step: int, rate: float) -> None:
    """Logs that steps will be added after `step`, at the learning rate `rate`."""
    announce(
        f"The number of packs was underestimated, and {counted(rows_left, 'row')} will be left after step "
        f"{step:,}. Extra steps will train on the remaining rows, at that step's learning rate of {rate:.2g}."
    )


def _snapshot_schedule(trainer: Trainer) -> Callable[[], None]:
    """Returns a function that puts the scheduler and the learning rates back to what they are now."""
    scheduler: Any = trainer.lr_scheduler
    state = copy.deepcopy(scheduler.state_dict())
    rates = [copy.copy(group["lr"]) for group in trainer.optimizer.param_groups]

    def restore() -> None:
        scheduler.load_state_dict(state)
        for group, rate in zip(trainer.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    return restore
