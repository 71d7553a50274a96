"""Works out which rows a run trains on at each step, with the planners that training uses but without training."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.spec import RunSpec
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.scanner import measure_rows
from vlm_data_plugin.loader.work import ROWS_PER_TASK, MeasureTask, RowWork
from vlm_data_plugin.log import counted
from vlm_data_plugin.plan.balanced import BalancedPlanner
from vlm_data_plugin.plan.choice import Survey, start_planning
from vlm_data_plugin.plan.cost import Length
from vlm_data_plugin.plan.planner import Lengths, Measuring, MicroBatch, Planner
from vlm_data_plugin.plan.stages import Grid
from vlm_data_plugin.report.source_stats import never_stopping
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Draw

_USUAL_GLOBAL_BATCH = 16  # the global batch size that ms-swift aims for if gradient accumulation is not set


class LazyLengths(dict[Draw, Length]):
    """A mapping of row lengths for a planner, which calls `length_of` whenever a length is looked up."""

    def __init__(self, length_of: Callable[[Draw], Length]) -> None:
        self._length_of = length_of

    def __missing__(self, draw: Draw) -> Length:
        return self._length_of(draw)


class Steps:
    """The steps of a run on a given number of ranks.

    Attributes:
        dataset: The training rows.
        planner: The planner of the first rank.
        peers: The number of ranks that load the same rows.
        span: The number of the trainer's steps in each of these steps.

    Raises:
        StreamError: If `ranks` is not a multiple of the number of ranks that share a batch.
    """

    def __init__(self, run: RunSpec, dataset: LazyDataset, ranks: int, workers: int) -> None:
        schedule = run.schedule
        self._grid = _grid_of(run, ranks)
        rank_slice, accumulation = self._grid.rank_slice, self._grid.accumulation
        self.peers, self.span = ranks // rank_slice.ranks, self._grid.span
        dataset = self._grid.scheduled(dataset)
        measure = partial(measure_rows, never_stopping(dataset), workers=workers)
        survey = Survey(measure, schedule.planned_epochs)
        self.dataset = dataset
        self.planner, self._state, _ = start_planning(dataset, rank_slice, accumulation, schedule.balancing, survey)
        self._run, self._workers = run, workers

    @property
    def per_epoch(self) -> int:
        """The number of steps in one epoch."""
        return self.planner.steps_per_epoch

    @property
    def in_all(self) -> int:
        """The number of steps in the whole run."""
        return self._run.schedule.steps_in_all(self._grid, self.dataset, self.per_epoch) if self.per_epoch else 0

    def on_each_rank(self, planner: Planner) -> list[Planner]:
        """Returns a copy of the first rank's `planner` for each data-parallel rank."""
        first = planner.rank_slice
        return [replace(planner, rank_slice=replace(first, rank=rank)) for rank in range(first.ranks)]

    def follow(self, planner: Planner, lengths: Lengths, first_step: int = 0) -> Iterator[list[MicroBatch]]:
        """Yields the micro-batches of each step of the rank that `planner` is for, from `first_step` on and forever."""
        state = self._state
        for step in itertools.count(first_step):
            numbers = planner.batches_of(step)
            batches: list[MicroBatch] = []
            while len(batches) < len(numbers):
                planned, state, _ = planner.plan(numbers[len(batches)], state, lengths)
                batches += planned
            yield batches

    def rows_in(self, steps: range) -> list[list[list[Draw]]]:
        """Returns the rows of each data-parallel rank in each of `steps`, which count from 0."""
        # A planner that measures its own rows carries rows over from step to step, so it must start at step 0.
        first = 0 if self.planner.measuring is Measuring.OWN_ROWS else steps.start
        known: dict[Draw, Length] = {}
        ranks = []
        for planner in self.on_each_rank(self.planner):
            draws = planner.rows_to_measure(planner.batches_of(first).start, self._state)
            if isinstance(planner, BalancedPlanner):
                draws = planner.draws_of(range(planner.window_of(first).start, planner.window_of(steps[-1]).stop))
            with self.measuring(draws, known) as lengths:
                planned = itertools.islice(
                    self.follow(planner, lengths, first), steps.start - first, steps.stop - first
                )
                ranks.append([[draw for batch in batches for draw in batch.draws] for batches in planned])
        return ranks

    @contextmanager
    def measuring(self, draws: Iterable[Draw], known: dict[Draw, Length]) -> Iterator[Lengths]:
        """Yields a mapping of row lengths that workers fill on demand.

        Args:
            draws: The rows that may be looked up. The workers measure them in this order, only as far as is needed.
            known: The lengths that are already known. Newly measured lengths are added to this dictionary.
        """
        dataset, upcoming = never_stopping(self.dataset), iter(draws)
        is_exact = self.planner.measuring is Measuring.OWN_ROWS
        parts = iter(lambda: list(itertools.islice(upcoming, ROWS_PER_TASK)), [])
        work = RowWork(dataset, self._run.collate)

        with closing(Prefetcher(dataset, work, workers=self._workers, name="Measuring rows")) as prefetcher:
            has_started = False

            def length_of(draw: Draw) -> Length:
                nonlocal has_started
                while draw not in known:
                    if not has_started:
                        prefetcher.start(MeasureTask(part, is_exact) for part in parts)
                        has_started = True
                    known.update(prefetcher.take())
                return known[draw]

            yield LazyLengths(length_of)


def _grid_of(run: RunSpec, ranks: int) -> Grid:
    """Returns how the run's epochs are divided into steps. Raises StreamError if its batches do not suit `ranks`."""
    schedule, (data_size, rest) = run.schedule, divmod(ranks, run.peers)
    size, epochs = schedule.batch_size, schedule.planned_epochs
    if rest:
        raise StreamError(f"Groups of {run.peers} ranks share a batch, so --ranks must be a multiple of that number.")
    if schedule.global_batch:
        accumulation, rest = divmod(schedule.global_batch, size * data_size)
        if rest:
            raise StreamError(
                f"The global batch of {schedule.global_batch} cannot be divided into batches of {size} on "
                f"{counted(data_size, 'data-parallel rank')}. Change the batch sizes or --ranks."
            )
        return Grid(RankSlice(size, 0, data_size, full_step=size * accumulation), accumulation, epochs, 1, True)
    accumulation = schedule.accumulation or math.ceil(_USUAL_GLOBAL_BATCH / size / ranks)
    if schedule.generation:
        groups, _, batches, span = schedule.generation.cadence(ranks, size, accumulation)
        rank_slice = RankSlice(groups.prompts, 0, ranks // groups.peers, full_step=groups.prompts * batches)
        return Grid(rank_slice, batches, epochs, span)
    return Grid(RankSlice(size, 0, data_size, schedule.drop_last), accumulation, epochs)
