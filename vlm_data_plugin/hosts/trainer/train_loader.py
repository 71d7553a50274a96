"""Our DataLoader as a Trainer drives it, with its data state as a file in each checkpoint."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.loader.checkpoint import DataState, Origin, state_from_json
from vlm_data_plugin.loader.dataloader import DataLoader
from vlm_data_plugin.loader.prefetcher import Stage
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.log import announce
from vlm_data_plugin.rows.dataset import lazy_datasets
from vlm_data_plugin.types import Batch

STATE_FILE = "vlm_stream_state.json"

_WAY_ON = "To go on anyway, from the start of the current epoch, set ignore_data_skip to true."


class TrainerLoader(DataLoader):
    """Its batches are on the trainer's device, and a step is as many of them as the trainer accumulates.

    The Trainer owns the position: it counts the steps, and says what to `skip`. The ranks meet at `review`, once a
    step, and the summary is left to whoever ends the run.
    """

    def __init__(self, context: TrainerContext, checkpoint: Path | None) -> None:
        trainer, args = context.trainer, context.trainer.args
        self._context = context
        self._accumulation = args.gradient_accumulation_steps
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
            origin = Origin(str(checkpoint), _WAY_ON)
            self._resume(self._read_state(checkpoint, origin), origin)
        self.tokens_resumed = self._resumed.stats.tokens
        self._begin()

    def __iter__(self) -> Iterator[Batch]:
        batches = super().__iter__()
        self._skipped = 0
        return batches

    def skip(self, batches: int) -> "TrainerLoader":
        """The next pass starts this far in. What is skipped is never loaded."""
        self._skipped = batches
        return self

    def review(self) -> None:
        """Every rank calls it at the end of each step."""
        self._review()

    def state_dict(self) -> dict[str, Any]:
        """That of the latest finished step."""
        return self._state_at(self._context.trainer.state.global_step)

    def save_state(self, checkpoint: Path) -> None:
        draft = checkpoint / f"{STATE_FILE}.part"
        draft.write_text(json.dumps(self.state_dict()))
        draft.replace(checkpoint / STATE_FILE)

    def _read_state(self, checkpoint: Path, origin: Origin) -> DataState:
        trainer, path = self._context.trainer, checkpoint / STATE_FILE
        step = json.loads((checkpoint / "trainer_state.json").read_text())["global_step"]
        if trainer.args.ignore_data_skip:
            return DataState(step)
        if not path.exists():
            announce(
                f"{checkpoint} was made without this loader, so its order of rows is not known. Training goes on from "
                "the same step, and in this epoch some rows may come twice and others not at all.",
                logging.WARNING,
            )
            return DataState(step)
        try:
            content = {**json.loads(path.read_text()), "step": step}  # which version 0.1.0 did not store
        except (ValueError, TypeError) as error:
            raise origin.is_damaged(error) from None
        evaluated = [each for dataset in lazy_datasets(trainer.eval_dataset) for each in dataset.components]
        return state_from_json(content, self._order, self.dataset, origin, evaluated)

    def _deliver(self, number: int) -> Batch:
        step = self._context.trainer.state.global_step + 1
        return self._context.transfer.send(self._take(number, step, end=self._end_of_run(number)))

    def _end_of_run(self, number: int) -> int:
        """The first batch that will not be trained on, given that `number` belongs to the step that is under way."""
        state = self._context.trainer.state
        epoch, batch = divmod(number, len(self))
        steps = batch // self._accumulation + state.max_steps - state.global_step  # from the start of this epoch
        more_epochs, steps = divmod(steps, self._steps_per_epoch)
        return int((epoch + more_epochs) * len(self) + steps * self._accumulation)

    def _first_to_give(self) -> int:
        return self.epoch * len(self) + self._skipped

    def _open_stats(self, output_dir: str | os.PathLike[str] | None) -> RunStats:
        return self._context.stats

    def _stage(self) -> Stage:
        return self._context.transfer.stage
