"""The step loader, which returns one rank's part of a step once all ranks agree that they can train on that step.

`DataLoader` and the Trainer's loader both wrap a step loader. A step loader serves one dataset from one starting point,
so resuming creates a new step loader.
"""

import logging
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vlm_data_plugin.loader.agreement import RankReport, RunPoint, review
from vlm_data_plugin.loader.background_sample import BackgroundSample
from vlm_data_plugin.loader.checkpoint import DataState, Resumed, cannot_resume, digest_of, resume, state_to_json
from vlm_data_plugin.loader.executor import Executor
from vlm_data_plugin.loader.outages import restore_witnesses, waiting_out_outages
from vlm_data_plugin.loader.prefetcher import Prefetcher, Stage, unchanged
from vlm_data_plugin.loader.ranks import Layout
from vlm_data_plugin.loader.repairs import describe_files
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.scanner import measure_rows
from vlm_data_plugin.loader.selfcheck import choose_decoding
from vlm_data_plugin.loader.work import RowWork
from vlm_data_plugin.log import announce, counted
from vlm_data_plugin.plan.choice import Order, Start, Survey, describe_order, require_one_batch, start_planning
from vlm_data_plugin.plan.cost import total, usage_of_step
from vlm_data_plugin.plan.moves import Balancing, Moves, useful_moves
from vlm_data_plugin.plan.planner import Planner
from vlm_data_plugin.plan.stages import Grid, rows_to_come
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.types import Collate, LoadedBatch
from vlm_data_plugin.workers.fork_server import SharedForkServer
from vlm_data_plugin.workers.task import Work

ENDLESS = 2**60  # the `end` of a run whose last step is unknown


@dataclass(frozen=True)
class Loading:
    """The settings for loading training rows, which do not depend on the dataset or on the starting point.

    Attributes:
        collate: Makes a micro-batch from encoded rows.
        layout: The ranks, the batch size and the gradient accumulation.
        workers: The maximum number of workers on this rank.
        balancing: Which ways of moving rows within a step the trainer's loss allows.
        epochs: The number of epochs that the run may have, or None if the run is counted in steps.
        stage: A function that is applied to each result shortly before its step. It must not hold a reference to a
            loader, or that loader would never be freed.
        span: As in `Grid`. The ledger and the log count the trainer's steps.
        ends_with_rows: As in `Grid`.
    """

    collate: Collate
    layout: Layout
    workers: int
    balancing: Balancing = Balancing()  # noqa: RUF009
    epochs: float | None = math.inf
    stage: Stage = unchanged
    span: int = 1
    ends_with_rows: bool = False

    def order_of(self, dataset: LazyDataset) -> Order:
        """Returns everything that determines the rows of each step, if `dataset` is loaded with these settings."""
        return describe_order(dataset, self.layout.rank_slice, self.layout.accumulation, self.balancing)

    @property
    def grid(self) -> Grid:
        """How the epochs are divided into steps."""
        return Grid(self.layout.rank_slice, self.layout.accumulation, self.epochs, self.span, self.ends_with_rows)

    def survey_of(self, dataset: LazyDataset, is_on_all_ranks: bool) -> Survey:
        """Returns the means to estimate the packs of `dataset`. The ranks share that work if all of them take part."""
        gather = self.layout.ranks.gather_from_leaders if is_on_all_ranks else None
        return Survey(partial(measure_rows, dataset, workers=self.workers), self.epochs, gather)

    def resume(
        self,
        content: Mapping[str, Any],
        dataset: LazyDataset,
        origin: str,
        evaluated: Sequence[MixtureComponent] = (),
        is_on_all_ranks: bool = False,
    ) -> Resumed:
        """Calls `checkpoint.resume` for a run with these settings."""
        survey_of = partial(self.survey_of, is_on_all_ranks=is_on_all_ranks)
        return resume(content, dataset, self.order_of(dataset), self.grid, survey_of, origin, evaluated)


class StepLoader:
    """Loads the steps of one rank. Steps are numbered through the whole run, from 0.

    Attributes:
        dataset: The training rows.
        resumed: The state that the run starts from.
        state: The state after the latest step that all ranks could load.
        prefetcher: Owns the workers.
    """

    def __init__(
        self,
        dataset: LazyDataset,
        loading: Loading,
        resumed: DataState | None = None,
        evaluated: Sequence[LazyDataset] = (),
        is_on_all_ranks: Callable[[], bool] = lambda: False,
    ) -> None:
        """Runs the decoding self-check and hashes a sample of the records. No worker outlives this call.

        Args:
            dataset: The training rows.
            loading: The layout, the collator and the other settings.
            resumed: The state to start from, or None for a new run.
            evaluated: The evaluation datasets, which are sampled for bad rows during training.
            is_on_all_ranks: Returns whether every rank is creating its planner at this moment, so that the ranks can
                share the work of measuring rows. The default returns False.

        Raises:
            StreamError: If an epoch would have no batch, or if the storage stays unavailable.
        """
        require_one_batch(dataset, loading.layout.rank_slice)
        choose_decoding(dataset, loading.collate)
        self.dataset = dataset
        self.resumed = resumed or DataState()
        self._loading, self._is_on_all_ranks = loading, is_on_all_ranks
        ranks = loading.layout.ranks
        self.prefetcher = Prefetcher(
            dataset,
            RowWork(dataset, loading.collate),
            workers=loading.workers,
            name="Training" if ranks.size == 1 else f"Training on rank {ranks.rank}",
            burst=loading.layout.accumulation,
            stage=loading.stage,
        )
        self._sample = BackgroundSample(dataset, evaluated)
        weakref.finalize(self, _end_workers, self.prefetcher, self._sample)
        # Describe the files now, because they may be unavailable or changed when a checkpoint is saved.
        self._files = waiting_out_outages(partial(describe_files, dataset), dataset.config.outage_timeout)
        self._order = loading.order_of(dataset)
        self._order_digest = digest_of(self._order)
        self._state_before: dict[int, DataState] = {}  # the state before each step at which a pass began
        self._last_recorded: dict[int, int] = {}  # the latest micro-batch of each epoch that has been counted

    # Starting

    @cached_property
    def planner(self) -> Planner:
        return self._start.planner

    @cached_property
    def state(self) -> DataState:
        return replace(self.resumed, planner_state=self._start.state)

    @cached_property
    def _start(self) -> Start:
        """The planner and its starting state. They are made on first use, since a planner may have to measure rows."""
        loading, resumed, layout = self._loading, self.resumed, self._loading.layout
        survey = loading.survey_of(self.dataset, self._is_on_all_ranks())
        rank = layout.rank_slice, layout.accumulation
        return start_planning(self.dataset, *rank, loading.balancing, survey, resumed.planner_state, resumed.step)

    @cached_property
    def _executor(self) -> Executor:
        return Executor.of(self.prefetcher, self.planner, self._start.lengths)

    def require_same_steps(self, origin: str) -> None:
        """Raises StreamError if the steps per epoch differ from the resumed run's. `origin` names the checkpoint."""
        before = self.resumed.steps_per_epoch
        if before and before != self.planner.steps_per_epoch:
            raise cannot_resume(origin, f"steps per epoch was {before} and is now {self.planner.steps_per_epoch}")

    def fork(self, other_works: Sequence[Work] = ()) -> None:
        """Starts the fork server, which is the process that forks all workers, including those for `other_works`.

        The fork server keeps a copy-on-write image of the rank, so any memory that the rank overwrites afterwards is
        held twice. Call this method before the optimizer has any state.
        """
        _end_workers(self.prefetcher, self._sample)
        if not self.dataset.in_process:
            self.prefetcher.fork_server = SharedForkServer([self.prefetcher.work, self._sample.work, *other_works])

    def begin(self, stats: RunStats, earlier_output_dir: Path | None = None, steps: int | None = None) -> None:
        """Resets the loader and the ledger to the resumed state, starts the background sample, and logs the start.

        `earlier_output_dir` is the output folder of the resumed run, from which the ledger is copied. `steps` is the
        length of the whole run, if that is known.
        """
        resumed, planner, span = self.resumed, self.planner, self._loading.span
        self.state, self._last_recorded = replace(resumed, planner_state=self._start.state), {}
        self._executor.close()
        stats.start_training(resumed.step * span, resumed.stats, resumed.since_repair, earlier_output_dir)
        if resumed.step and stats.folder:
            folder = earlier_output_dir / stats.folder.name if earlier_output_dir else stats.folder
            restore_witnesses(folder, self.dataset.components)
        self._sample.start(stats.ranks, self.prefetcher.fork_server, planner.substitutes)
        rows = f"{planner.describe_rows()}, {counted(planner.steps_per_epoch * span, 'step')} per epoch"
        announce_loading(self.dataset, rows, self._loading.workers, list(self._describe_datasets(steps)))
        moves, why_not = planner.describe_moves(), self._loading.balancing.why_not_rows
        would_help = useful_moves(Moves.ROWS, planner.rank_slice, planner.accumulation) is Moves.ROWS
        if why_not and would_help and self.dataset.config.balance == "auto" and not self.dataset.encoder.pack_length:
            moves.append(f"Single rows are not regrouped, which leaves more padding, because {why_not}.")
        if moves:
            announce(" ".join(moves))

    def _describe_datasets(self, steps: int | None) -> Iterator[str]:
        """Yields a line for each dataset of a mixture that says how much of the dataset the run will train on."""
        dataset, planner, grid, step = self.dataset, self.planner, self._loading.grid, self.resumed.step
        if len(dataset.components) == 1:
            return
        end = steps or (planner.epoch_of(step) + 1) * planner.steps_per_epoch
        reach = grid.reach(dataset.sampler.stage, step, planner.steps_per_epoch, self.state.planner_state)
        last = grid.positions_before(end, len(dataset))
        if dataset.encoder.pack_length:
            last = round(end / planner.steps_per_epoch * len(dataset))
        rows = max(last - dataset.sampler.stage.start - reach.place + len(reach.untrained), 0)
        coming, given = Counter[str](), Counter[str]()
        cursors, counts = grid.standing(dataset.sampler, reach).cursors, rows_to_come(dataset.sampler, reach, rows)
        for component, cursor, count in zip(dataset.components, cursors, counts, strict=True):
            coming[component.name] += count
            given[component.name] += (cursor.passes + 1) * cursor.rows - cursor.rows_left
        mix, when = "the mix from here on" if step else "the mix", "in the run" if steps else "when this epoch ends"
        for name, size in {policy.name: policy.size for policy in dataset.policies}.items():
            total = given[name] + coming[name]
            passes = f", {total / size:.2f} passes {when}" if size else ""
            unseen = f", which leaves out {counted(size - total, 'row')}" if total < 0.995 * size else ""
            yield f"  {name}: {counted(size, 'row')}, {coming[name] / max(rows, 1):.1%} of {mix}{passes}{unseen}"

    # Loading

    def seek(self, step: int, begins_pass: bool = False) -> None:
        """Restores the state from before `step`, if an earlier pass began at that step.

        With `begins_pass`, the state is also remembered, so that a later call can return to `step`.
        """
        self.state = self._state_before.get(step, self.state)
        if begins_pass:
            self._state_before[step] = self.state

    def load(self, step: int, stats: RunStats, end: int = ENDLESS, logged_as: int | None = None) -> list[LoadedBatch]:
        """Returns the micro-batches of a step. Every rank must call this method, because it runs an all-gather.

        Args:
            step: The step to load.
            stats: Records the rows, and provides the ranks that take part.
            end: The first step that will never be requested. Prefetching stops there.
            logged_as: The number of the step in the ledger. The default is `step + 1`.

        Raises:
            StreamError: On all ranks, if a rank has failed, if the ranks disagree, or if too many rows are unusable. A
                rank that failed raises its own error instead.
        """
        planner, planner_state = self.planner, self.state.planner_state
        numbers, epoch = planner.batches_of(step), planner.epoch_of(step)
        loaded: list[LoadedBatch] = []
        digest = failure = None
        try:
            batches, digest = self._executor.run(step, planner_state, end, stats.ranks)
            for number, (batch, planner_state) in enumerate(batches, numbers.start):  # noqa: B007
                loaded.append(batch)
                # Count each micro-batch once, even if it is loaded again after a script has peeked at the first batch.
                if number > self._last_recorded.get(epoch, -1):
                    stats.record("train", batch.outcomes, epoch=epoch, step=logged_as or step + 1)
                    self._last_recorded[epoch] = number
        except Exception as error:
            failure = error
        loaded = planner.reorder(loaded, step)
        try:
            reports = review(
                stats,
                "train",
                self.dataset,
                [outcome for batch in loaded for outcome in batch.outcomes],
                failure=failure or self._sample.failure(),
                point=RunPoint(self._loading.layout.ranks.rank, numbers.start, self._order_digest, digest),
                share=planner_state.own_share(),
                usages=list(map(planner.usage_of, loaded)),
                labels=_labels_by_origin(loaded) if self._weighs_rows else None,
                row_count=sum(len(batch.rows) for batch in loaded),
            )
        except Exception:
            self._executor.close()  # every rank closes, so that all ranks measure again after a restart
            # The user will repair the data before resuming, so the bad rows so far must not stop the run again.
            self.state = replace(self.state, since_repair=RowStats())
            raise
        self.state = replace(
            self.state,
            stats=stats.totals["train"],
            since_repair=stats.since_repair,
            planner_state=planner_state.with_shares(report.share for report in reports),
        )
        stats.usage = total([stats.usage, usage_of_step([report.usages for report in reports], planner.is_lock_step)])
        if self._loading.balancing.averages_rows and self.dataset.encoder.pack_length:
            mean_rows = sum(report.row_count for report in reports) / (len(reports) * len(loaded))
            return [batch._replace(scale=len(batch.rows) / mean_rows) for batch in loaded]
        return _with_weights(loaded, reports) if self._weighs_rows else loaded

    @property
    def _weighs_rows(self) -> bool:
        return self._loading.balancing.weighs_rows and self.planner.useful_moves is Moves.ROWS

    def rows_left(self, epochs: int) -> int:
        """Returns the number of rows in the first `epochs` epochs that no rank has reached."""
        return self.planner.rows_left(epochs, self.state.planner_state)

    def end_after(self, epochs: int) -> bool:
        """Makes the steps after `epochs` epochs load only the leftover rows. Returns False if that is not possible."""
        planner = None if self.state.planner_state.has_lost_position else self.planner.ending_after(epochs)
        if planner:
            self._executor.close()
            self.planner, self._executor = planner, Executor.of(self.prefetcher, planner, self._start.lengths)
        return planner is not None

    def to_json(self, state: DataState) -> dict[str, Any]:
        """Returns one of this loader's states as a checkpoint stores it."""
        return state_to_json(replace(state, steps_per_epoch=self.planner.steps_per_epoch), self._order, self._files)

    def close(self) -> None:
        """Ends the workers. Loading another step starts new workers."""
        if "_executor" in vars(self):
            self._executor.close()
        _end_workers(self.prefetcher, self._sample)


def _labels_by_origin(loaded: Sequence[LoadedBatch]) -> dict[int | None, int]:
    labels: Counter[int | None] = Counter()
    for batch in loaded:
        for row in batch.rows:
            labels[row.origin] += row.labels
    return dict(labels)


def _with_weights(loaded: Sequence[LoadedBatch], reports: Sequence[RankReport]) -> list[LoadedBatch]:
    """Gives each row the weight that a mean over the labels of its sampled micro-batch would have given that row.

    The labels are counted after loading, so that the weights are right for fitted rows and for substitutes.
    """
    labels = {row.origin: 0 for batch in loaded for row in batch.rows}
    for report in reports:
        for origin in labels.keys() & report.labels.keys():
            labels[origin] += report.labels[origin]
    return [
        batch._replace(rows=[row._replace(weight=1 / max(labels[row.origin], 1)) for row in batch.rows])
        for batch in loaded
    ]


def announce_loading(dataset: LazyDataset, rows: str, workers: int, details: Sequence[str] = ()) -> None:
    """Logs the start-up line that shows that the plugin is active. `rows` is a phrase that describes the rows."""
    worker_phrase = f"up to {counted(workers, 'worker')} per rank"
    if dataset.config.in_process:
        worker_phrase = "no workers, as in_process asks"
    elif dataset.in_process:
        worker_phrase = "no workers (these rows must be encoded in the model's process)"
    announce("\n".join([f"Loading lazily: {rows}, {worker_phrase}.", *details]), logging.INFO, headline="start")


def _end_workers(prefetcher: Prefetcher, sample: BackgroundSample) -> None:
    sample.close()
    prefetcher.close()
    if prefetcher.fork_server:
        prefetcher.fork_server.close()
        prefetcher.fork_server = None
