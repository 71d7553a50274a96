"""Our DataLoader as a Trainer drives it, with its data state as a file in each checkpoint."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlm_data_plugin.balancing.moves import Balancing
from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.loader.checkpoint import DataState, Origin
from vlm_data_plugin.loader.dataloader import DataLoader
from vlm_data_plugin.loader.prefetcher import Stage
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.log import announce
from vlm_data_plugin.rows.dataset import LazyDataset, lazy_datasets
from vlm_data_plugin.types import Batch
from vlm_data_plugin.workers.task import Work

STATE_FILE = "vlm_stream_state.json"

_WAY_ON = "To go on anyway, from the start of the current epoch, set ignore_data_skip to true."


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
        self._skipped = 0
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
        if checkpoint and (checkpoint / "trainer_state.json").exists():
            self._resume(checkpoint)
        self.tokens_resumed = self._resumed.stats.tokens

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
        self._begin()

    def state_dict(self) -> dict[str, Any]:
        """That of the latest finished step."""
        return self._state_at(self._context.trainer.state.global_step)

    def save_state(self, checkpoint: Path) -> None:
        checkpoint.mkdir(parents=True, exist_ok=True)
        draft = checkpoint / f"{STATE_FILE}.part"
        draft.write_text(json.dumps(self.state_dict()))
        draft.replace(checkpoint / STATE_FILE)

    def _resume(self, checkpoint: Path) -> None:
        trainer, path, origin = self._context.trainer, checkpoint / STATE_FILE, Origin(str(checkpoint), _WAY_ON)
        step = json.loads((checkpoint / "trainer_state.json").read_text())["global_step"]
        self._go_to(DataState(step))
        if trainer.args.ignore_data_skip:
            return
        if not path.exists():
            announce(
                f"{checkpoint} was made without this loader, so its order of rows is not known. Training goes on from "
                "the same step, and in this epoch some rows may come twice and others not at all.",
                logging.WARNING,
            )
            return
        try:
            content = {**json.loads(path.read_text()), "step": step}  # which version 0.1.0 did not store
        except (ValueError, TypeError) as error:
            raise origin.is_damaged(error) from None
        self._resume_from(content, origin, lazy_datasets(trainer.eval_dataset))

    def _deliver(self, number: int) -> Batch:
        return self._context.transfer.send(super()._deliver(number))

    def _summarise(self) -> None:
        """That is left to whoever ends the run."""

    def _step_of(self, number: int) -> int:
        return int(self._context.trainer.state.global_step + 1)

    def _end_of_run(self, number: int) -> int:
        if self._stats is not self._context.stats:
            return super()._end_of_run(number)
        state = self._context.trainer.state
        epoch, batch = divmod(number, len(self))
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
