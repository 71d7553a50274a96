"""Provides the training loader that a Trainer iterates over, and saves its data state as a file in each checkpoint."""

import json
import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.trainer.context import TrainerContext
from vlm_data_plugin.hosts.trainer.earlier_runs import is_checkpoint, read_state, warn_of_unknown_order, write_state
from vlm_data_plugin.hosts.trainer.row_loss import require_label_counts
from vlm_data_plugin.hosts.trainer.settings import schedule_of
from vlm_data_plugin.loader.agreement import compare_records
from vlm_data_plugin.loader.checkpoint import DataState, Resumed, cannot_resume, keep_validation_split
from vlm_data_plugin.loader.ranks import Layout, Ranks
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.steps import ENDLESS, Loading, StepLoader
from vlm_data_plugin.log import announce, counted, logger
from vlm_data_plugin.plan.moves import Balancing
from vlm_data_plugin.rows.dataset import LazyDataset, lazy_datasets
from vlm_data_plugin.types import Batch, LoadedBatch

_RESAMPLED_EPOCH = 2**20


class TrainerLoader:
    """Yields the micro-batches of a `StepLoader` one at a time, on the trainer's device.

    The Trainer owns the position: it counts the steps, and calls `skip` when it resumes. Before `join_run` is called,
    the loader is only for inspecting batches, so it writes no ledger and waits for no other rank.

    A trainer that generates gets each batch of prompts several times, and one step of the `StepLoader` may then serve
    several of the trainer's steps. hosts/generation.py explains how.

    Args:
        context: The shared state of the attached Trainer.
        balancing: How far rows may move within a step without changing the gradient.
        checkpoint: The checkpoint to resume from. None, or a folder with only weights, starts a new run.

    Raises:
        StreamError: If a setting cannot be obeyed, or the run cannot resume from the checkpoint.
    """

    def __init__(self, context: TrainerContext, balancing: Balancing, checkpoint: Path | None) -> None:
        trainer, args = context.trainer, context.trainer.args
        schedule = schedule_of(args, trainer.train_dataset, balancing)
        # The Trainer's own batch size, which `auto_find_batch_size` may have lowered.
        layout = Layout(context.ranks, trainer._train_batch_size, schedule.accumulation, schedule.drop_last)
        self._repeats = self._span = 1
        if context.cadence:
            groups, self._repeats, batches, self._span = context.cadence
            layout = Layout(context.ranks, groups.prompts, batches, has_full_steps=True)
        self._context = context
        self._epochs = schedule.planned_epochs
        self._checkpoint = checkpoint if checkpoint and is_checkpoint(checkpoint) else None
        self._loading = loading = Loading(
            trainer.data_collator,
            layout,
            context.workers,
            schedule.balancing,
            self._epochs,
            context.transfer.stage,
            self._span,
        )
        if self._checkpoint:
            dataset, resumed = _resume(context, self._checkpoint, loading)
        elif trainer.is_in_train or trainer.train_dataset is context.given_dataset:
            dataset, resumed = loading.grid.scheduled(context.given_dataset), DataState()
        else:  # a script inspects a batch after a resumed run
            dataset, resumed = trainer.train_dataset, DataState()
        context.use(dataset)
        self._steps = StepLoader(dataset, loading, resumed, self._evaluated(), partial(_is_on_all_ranks, context))
        self._steps.require_same_steps(str(self._checkpoint))

        self.dataset, self.batch_size, self.prefetcher = dataset, layout.batch_size, self._steps.prefetcher
        self.resumed_step, self.tokens_resumed = resumed.step, resumed.stats.tokens
        self.epoch = 0  # the epoch of the next pass
        self._skipped = 0
        self._stats = RunStats(None, Ranks())
        self._has_joined = False
        self._before_step: DataState | None = None  # the state from which the latest step was loaded
        self._delivered: deque[LoadedBatch] = deque()  # the yielded micro-batches of this step that have yet to train
        self._awaits_sharding = trainer.is_fsdp_enabled
        if not self._awaits_sharding:
            self._fork()

    def __len__(self) -> int:
        return self._steps.planner.batches_per_epoch * self._repeats

    def __iter__(self) -> Iterator[Batch]:
        skipped, self._skipped = self._skipped, 0
        return self._pass(self.epoch, skipped)

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next pass."""
        self.epoch = epoch

    def skip(self, batches: int) -> "TrainerLoader":
        """Makes the next pass skip this many micro-batches, and returns `self`. Skipped steps are never loaded."""
        self._skipped = batches
        return self

    def join_run(self) -> None:
        """Makes this loader the one that the Trainer trains on. All ranks must call this method."""
        self._stats, self._has_joined, self._before_step = self._context.stats, True, None
        self.fork_after_sharding()
        compare_records(self._context.ranks, [self.dataset, *self._evaluated()])
        earlier_output_dir = self._checkpoint and self._checkpoint.resolve().parent
        self._steps.begin(
            self._stats, earlier_output_dir, math.ceil(self._context.trainer.state.max_steps / self._span)
        )

    def fork_after_sharding(self) -> None:
        """Starts the fork server of an FSDP run. A fork before sharding would keep a copy of all the weights."""
        if self._awaits_sharding:
            self._awaits_sharding = False
            self._fork()

    def allow_extra_steps(self, epochs: int) -> int | None:
        """Makes the steps that follow the first `epochs` epochs train only on the rows that those epochs left over.

        Returns:
            The number of steps in those epochs, or None if no extra step can follow them.
        """
        return epochs * self._steps.planner.steps_per_epoch if self._steps.end_after(epochs) else None

    def rows_left(self, epochs: int) -> int:
        """Returns the number of rows of the first `epochs` epochs that no rank has loaded yet."""
        return self._steps.rows_left(epochs)

    def take_next_rows(self) -> LoadedBatch | None:
        """Returns the rows of the micro-batch that trains next. The Trainer keeps the order in which it got them."""
        return self._delivered.popleft() if self._delivered else None

    def untrained_rows(self) -> list[LoadedBatch]:
        """Returns the micro-batches of this step that were delivered but have not trained, and forgets them."""
        delivered, self._delivered = list(self._delivered), deque()
        return delivered

    def resample(self) -> Batch:
        """Returns a further batch of prompts, for GRPO's dynamic sampling. All ranks must call this method.

        These batches come from far later epochs, so they have their own order and take no position of the run.
        """
        stats, state = self._stats, self._steps.state
        number = _RESAMPLED_EPOCH * self._aside.planner.steps_per_epoch + state.resampled
        (loaded,) = self._aside.load(number, stats, logged_as=self._step_in_ledger())
        counts = {"stats": stats.totals["train"], "since_repair": stats.since_repair}
        self._steps.state = replace(state, resampled=state.resampled + 1, **counts)  # type: ignore[arg-type]
        return self._send(loaded.batch)

    def prompts_before_start(self) -> Batch:
        """Returns the prompts that a trainer which generates one batch ahead trains on first. All ranks must call this.

        In a new run, those are the first prompts. In a resumed run, they are the last prompts that were generated for.
        """
        state, accumulation = self._context.trainer.state, self._context.trainer.args.gradient_accumulation_steps
        number = max(state.global_step * accumulation // self._repeats - 1, 0)
        (loaded,) = self._aside.load(number, RunStats(None, self._context.ranks), end=number + 1)
        self._aside.prefetcher.close()
        return self._send(loaded.batch)

    @cached_property
    def _aside(self) -> StepLoader:
        """Loads single batches of prompts outside the run's order, with workers of its own."""
        steps = StepLoader(self.dataset, replace(self._loading, layout=replace(self._loading.layout, accumulation=1)))
        steps.prefetcher.fork_server = self.prefetcher.fork_server
        return steps

    def finished_state(self) -> DataState:
        """Returns the data state after the Trainer's `global_step`, even if the next step is already loaded."""
        step, before = self._context.trainer.state.global_step // self._span, self._before_step
        return before if before and before.step == step else replace(self._steps.state, step=step)

    def state_dict(self) -> dict[str, Any]:
        """Returns `finished_state()` as a dictionary that can be saved as JSON."""
        return self._steps.to_json(self.finished_state())

    def save_state(self, checkpoint: Path) -> None:
        """Writes the data state atomically into the folder `checkpoint`, and creates the folder if needed."""
        write_state(checkpoint, self.state_dict())

    def close(self) -> None:
        """Stops the workers."""
        if "_aside" in vars(self):
            self._aside.close()
        self._steps.close()

    def _pass(self, epoch: int, skipped: int) -> Iterator[Batch]:
        planner, (first, repeated) = self._steps.planner, divmod(epoch * len(self) + skipped, self._repeats)
        steps = range(planner.step_of(first), (epoch + 1) * planner.steps_per_epoch)
        self._steps.seek(steps.start, begins_pass=True)
        self.epoch = epoch if steps else epoch + 1
        for step in steps:
            batches = self._load(step)[max(first - planner.batches_of(step).start, 0) :]
            while batches:  # popping drops this reference to each micro-batch once it is yielded
                batches[:1] = [batches[0], *[batches[0]._replace(rows=())] * (self._repeats - repeated - 1)]
                for _ in range(repeated, self._repeats):
                    if step == steps[-1] and len(batches) == 1:
                        self.epoch = epoch + 1
                    yield self._deliver(batches.pop(0))
                repeated = 0

    def _deliver(self, loaded: LoadedBatch) -> Batch:
        if any(row.weight for row in loaded.rows):
            require_label_counts(loaded)
        self._delivered.append(loaded._replace(batch=None))
        return self._send(loaded.batch)

    def _send(self, batch: Batch) -> Batch:
        context = self._context
        return (
            context.cadence.groups.share_of(batch, context.ranks.rank)
            if context.cadence
            else context.transfer.send(batch)
        )

    def _step_in_ledger(self) -> int:
        """Returns the first of the trainer's steps that train on the rows that are loaded now."""
        return int(self._context.trainer.state.global_step // self._span * self._span + 1)

    def _load(self, step: int) -> list[LoadedBatch]:
        planner, trainer_state, before = self._steps.planner, self._context.trainer.state, self.finished_state()
        epochs = planner.epoch_of(step) + 1
        is_extra_step = self._epochs is not None and epochs - 1 >= self._epochs  # the run's end is then unknown
        end = step + math.ceil(trainer_state.max_steps / self._span) - trainer_state.global_step // self._span
        end = end if self._has_joined and not is_extra_step else ENDLESS
        batches = self._steps.load(step, self._stats, end, logged_as=self._step_in_ledger())
        self._before_step, self._delivered = before, deque()
        if (
            epochs == self._epochs
            and planner.ends_epoch(step)
            and self.rows_left(epochs)
            and not planner.ending_after(epochs)
        ):
            announce(
                f"The run ends with {counted(self.rows_left(epochs), 'row')} not reached, because this run fills every "
                "pack regardless of epoch boundaries and cannot add steps. Resume with more epochs to train on the "
                "remaining rows.",
                logging.WARNING,
            )
        return batches

    def _fork(self) -> None:
        datasets = lazy_datasets(self._context.trainer.eval_dataset)
        self._steps.fork([self._context.evaluation_work(dataset) for dataset in datasets if not dataset.in_process])

    def _evaluated(self) -> Sequence[LazyDataset]:
        trainer = self._context.trainer
        return lazy_datasets(trainer.eval_dataset) if trainer.args.do_eval else []


def _is_on_all_ranks(context: TrainerContext) -> bool:
    """Returns whether all ranks are certain to be creating a loader now, so that they can communicate.

    Outside `train`, or once training has begun, a script may request a loader on one rank only.
    """
    return context.trainer.is_in_train and not context.training_prefetcher and context.ranks.sees_all


def _resume(context: TrainerContext, checkpoint: Path, loading: Loading) -> Resumed:
    trainer, content = context.trainer, read_state(checkpoint)
    given = loading.grid.scheduled(context.given_dataset)
    trainer_state = json.loads((checkpoint / "trainer_state.json").read_text())
    step = trainer_state["global_step"] // loading.span
    logger.debug("Resuming after step %d.", trainer_state["global_step"])
    if content is not None and not trainer.args.ignore_data_skip:
        evaluated = [component for dataset in lazy_datasets(trainer.eval_dataset) for component in dataset.components]
        if context.cadence and content.get("step") != step:
            raise cannot_resume(str(checkpoint), "a generation batch now serves another number of steps")
        content |= {"step": step}
        return loading.resume(content, given, str(checkpoint), evaluated, _is_on_all_ranks(context))

    has_evaluated = any(key.startswith("eval_") for entry in trainer_state["log_history"] for key in entry)
    if content is None and has_evaluated and not trainer.eval_dataset:
        raise StreamError(
            f"{checkpoint} was made without vlm-stream, by a run that evaluated, but this run has no evaluation "
            "dataset. If the earlier run held out validation rows, this run would train on them, so finish the run "
            "without vlm-stream. If the earlier run had a separate evaluation dataset, set that dataset again."
        )
    dataset, state = keep_validation_split(content, given, str(checkpoint))
    if not trainer.args.ignore_data_skip:
        warn_of_unknown_order(checkpoint)
    return Resumed(loading.grid.scheduled(dataset), replace(state, step=step))
