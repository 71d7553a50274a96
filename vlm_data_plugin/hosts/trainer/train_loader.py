"""Our DataLoader as a Trainer drives it, with its data state as a file in each checkpoint."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_data_plugin.balancing.moves import Balancing
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.hosts.trainer.earlier_runs import STATE_FILE, is_checkpoint, read_state
from vlm_data_plugin.loader.checkpoint import DataState, keep_validation_split
from vlm_data_plugin.loader.dataloader import DataLoader
from vlm_data_plugin.loader.pack_stream import PackStream
from vlm_data_plugin.loader.prefetcher import Stage
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.log import announce, counted
from vlm_data_plugin.rows.dataset import LazyDataset, lazy_datasets
from vlm_data_plugin.types import Batch
from vlm_data_plugin.workers.task import Work


class TrainerLoader(DataLoader):
    """Its batches are on the trainer's device, and a step is as many of them as the trainer accumulates.

    The Trainer owns the position: it counts the steps, and says what to `skip`. Until `join_run`, the loader is only
    being looked at: it keeps no ledger, and waits for no other rank.
    """

    def __init__(self, context: TrainerContext, balancing: Balancing, checkpoint: Path | None) -> None:
        trainer, args = context.trainer, context.trainer.args
        self._context = context
        self._accumulation = args.gradient_accumulation_steps
        self._balancing = balancing
        self._epochs = None if args.max_steps > 0 else args.num_train_epochs
        self._checkpoint = checkpoint if checkpoint and is_checkpoint(checkpoint) else None
        self._skipped = 0
        self._before_step: DataState | None = None  # the state from which the latest step was loaded
        self._awaits_sharding = trainer.is_fsdp_enabled
        super().__init__(
            trainer.train_dataset,
            trainer._train_batch_size,
            trainer.data_collator,
            context.ranks.rank,
            context.ranks.size,
            peers=context.ranks.peers,
            workers=context.workers,
            drop_last=args.dataloader_drop_last,
        )
        self.resumed_step, self.tokens_resumed = self._resumed.step, self._resumed.stats.tokens

    def __iter__(self) -> Iterator[Batch]:
        batches = super().__iter__()
        self._skipped = 0
        return batches

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def skip(self, batches: int) -> "TrainerLoader":
        """The next pass starts this far in. What is skipped is never loaded."""
        self._skipped = batches
        return self

    def join_run(self) -> None:
        """Makes it the loader that the Trainer trains on."""
        self._stats, self._last_recorded, self._agreed = self._context.stats, {}, self._resumed
        self._before_step = None
        self.fork_after_sharding()
        self._begin()

    def fork_after_sharding(self) -> None:
        """Forks the fork server of an FSDP run. Before sharding, the fork would keep a copy of all the weights."""
        if self._awaits_sharding:
            self._awaits_sharding = False
            self._fork()

    def allow_extra_steps(self, epochs: int) -> int | None:
        """Has the steps after that many epochs train on the rows that are left.

        Returns:
            The steps of those epochs, or None if this run's packs are not meant to end with its epochs.
        """
        if not isinstance(self._stream, PackStream) or not self._stream.schedule.pace or self._has_lost_position():
            return None
        self._end_after(epochs)
        return epochs * self._steps_per_epoch

    def finished_state(self) -> DataState:
        """Returns the state after the Trainer's `global_step`, even if the next step has been loaded."""
        step, before = self._context.trainer.state.global_step, self._before_step
        return before if before and before.step == step else replace(self._agreed, step=step)

    def state_dict(self) -> dict[str, Any]:
        return self._to_json(self.finished_state())

    def save_state(self, checkpoint: Path) -> None:
        checkpoint.mkdir(parents=True, exist_ok=True)
        draft = checkpoint / f"{STATE_FILE}.part"
        draft.write_text(json.dumps(self.state_dict()))
        draft.replace(checkpoint / STATE_FILE)

    def _set_up(self) -> None:
        if self._checkpoint:
            self._resume(self._checkpoint)
        self._describe_files()
        self._fork()

    def _resume(self, checkpoint: Path) -> None:
        trainer, content = self._context.trainer, read_state(checkpoint)
        trainer_state = json.loads((checkpoint / "trainer_state.json").read_text())
        step = trainer_state["global_step"]
        has_evaluated = any(key.startswith("eval_") for entry in trainer_state["log_history"] for key in entry)
        if content is None and has_evaluated and not trainer.eval_dataset:
            raise StreamError(
                f"{checkpoint} was made without vlm-stream, by a run that evaluated. If that run held rows out, they "
                "would now train, so finish it without vlm-stream. If it had an evaluation dataset, give that again."
            )
        if content is not None and not trainer.args.ignore_data_skip:
            # Version 0.1.0 did not store the step.
            self._resume_from(content | {"step": step}, str(checkpoint), lazy_datasets(trainer.eval_dataset))
            return
        self._go_to(replace(keep_validation_split(content, self.dataset, str(checkpoint)), step=step))
        if not trainer.args.ignore_data_skip:
            announce(
                f"{checkpoint} was made without this loader, so its order of rows is not known. Training goes on from "
                "the same step, and in this epoch some rows may come twice and others not at all.",
                logging.WARNING,
            )

    def _earlier_output_dir(self) -> Path | None:
        return self._checkpoint and self._checkpoint.resolve().parent

    def _fork(self) -> None:
        if not self._awaits_sharding:
            super()._fork()

    def _is_on_all_ranks(self) -> bool:
        """Outside `train`, or once training has begun, a script may be asking for a loader on one rank alone."""
        return self._context.trainer.is_in_train and not self._context.training_prefetcher and self._ranks.sees_all

    def _load_step(self, first: int) -> None:
        before = self.finished_state()
        super()._load_step(first)
        self._before_step = before

    def _report_rows_left(self, epochs: int) -> None:
        """The rows come first in the next epoch or in extra steps, unless the packs run on regardless of epochs."""
        assert isinstance(self._stream, PackStream)
        if not self._stream.schedule.pace and epochs == self._epochs:
            announce(
                f"The run ends with {counted(self.rows_left(epochs), 'row')} not reached, since it keeps the full "
                "packs that it began with. Resume with more epochs to reach those rows.",
                logging.WARNING,
            )

    def _deliver(self, number: int) -> Batch:
        return self._context.transfer.send(super()._deliver(number))

    def _summarise(self) -> None:
        """That is left to whoever ends the run."""

    def _step_of(self, number: int) -> int:
        return int(self._context.trainer.state.global_step + 1)

    def _end_of_run(self, number: int) -> int:
        state = self._context.trainer.state
        epoch, batch = divmod(number, len(self))
        is_extra_step = self._epochs is not None and epoch >= self._epochs  # and it is not known how many follow
        if self._stats is not self._context.stats or is_extra_step:
            return super()._end_of_run(number)
        steps = batch // self._accumulation + state.max_steps - state.global_step  # from the start of this epoch
        more_epochs, steps = divmod(steps, self._steps_per_epoch)
        return int((epoch + more_epochs) * len(self) + steps * self._accumulation)

    def _first_to_give(self) -> int:
        return self.epoch * len(self) + self._skipped

    def _open_stats(self, output_dir: str | os.PathLike[str] | None) -> RunStats:
        return RunStats(None, Ranks(rank=0, size=1))

    def _evaluation_datasets(self) -> Sequence[LazyDataset]:
        trainer = self._context.trainer
        return lazy_datasets(trainer.eval_dataset) if trainer.args.do_eval else []

    def _other_works(self) -> list[Work]:
        datasets = lazy_datasets(self._context.trainer.eval_dataset)
        return [self._context.evaluation_work(dataset) for dataset in datasets if not dataset.in_process]

    def _stage(self) -> Stage:
        return self._context.transfer.stage
