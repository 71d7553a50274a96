"""Adds steps to a packed run whose last epoch ends before all its rows have trained.

The packs of an epoch are estimated from a sample, and the Trainer fixes its steps and its learning rates from that
estimate. So the Trainer is allowed any number of epochs, and `max_steps` ends the run. That limit moves on by one step
while rows are left. All ranks know the windows of all, so they add the same steps.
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
    """Follows one call of `train`. It does nothing unless the run is packed and ends with an epoch."""

    def __init__(self, trainer: Trainer, loader: TrainerLoader) -> None:
        args = trainer.args
        epochs = min(args.num_train_epochs, getattr(args, "max_epochs", None) or math.inf)  # ms-swift has both
        self._trainer, self._loader, self._epochs = trainer, loader, int(epochs)
        ends_with_epoch = args.max_steps <= 0 and epochs == self._epochs
        self._last_step = loader.allow_extra_steps(self._epochs) if ends_with_epoch else None
        if self._last_step and loader.resumed_step >= self._last_step and not loader.rows_left(self._epochs):
            self._last_step = None  # the checkpoint is of a finished run
        self._restore_schedule: Callable[[], None] | None = None
        self._has_announced = False

    def allow_more_epochs(self, epochs: int) -> int:
        """Returns the number of epochs for the Trainer's loop, in place of `epochs`."""
        if not self._last_step:
            return epochs
        trainer_log = logging.getLogger(Trainer.__module__)

        def show_real_epochs(record: logging.LogRecord) -> bool:
            record.msg = str(record.msg).replace(f"{sys.maxsize:,}", f"{epochs:,}")
            return True

        trainer_log.filters.insert(0, show_real_epochs)
        return sys.maxsize

    def on_train_begin(self) -> None:
        state = self._trainer.state
        if self._last_step:
            state.num_train_epochs = math.ceil(self._trainer.args.num_train_epochs)
            if state.global_step >= self._last_step:
                self._run_until(state.global_step + 1)

    def on_step_begin(self) -> None:
        """The step has been loaded by now, so it is known whether another step has to follow."""
        step = self._trainer.state.global_step + 1
        if not self._last_step or step < self._last_step:
            return
        rows_left = self._loader.rows_left(self._epochs)
        if rows_left and not self._has_announced:
            rate = self._trainer.optimizer.param_groups[0]["lr"]
            announce(
                f"The packs were estimated too few, and {counted(rows_left, 'row')} will be left after step {step:,}. "
                f"Extra steps train on them, at that step's learning rate of {rate:.2g}."
            )
            self._has_announced = True
        if rows_left:
            self._run_until(step + 1)
        if rows_left or step > self._last_step:
            self._restore_schedule = _snapshot_schedule(self._trainer)

    def on_step_end(self) -> None:
        """Gives the next step the learning rate of this one, since the schedule would go on to zero."""
        if self._restore_schedule:
            self._restore_schedule()
            self._restore_schedule = None

    def _run_until(self, step: int) -> None:
        self._trainer.state.max_steps = step
        if hasattr(self._trainer.args, "max_epochs"):
            self._trainer.args.max_epochs = None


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
