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

    Raises:
        StreamError: If `ranks` is not a multiple of the number of ranks that share a batch.
    """

    def __init__(self, run: RunSpec, dataset: LazyDataset, ranks: int, workers: int) -> None:
        if ranks % run.peers:
            raise StreamError(
                f"Groups of {run.peers} ranks share a batch, so --ranks must be a multiple of that number."
            )
        schedule = run.schedule
        data_size = ranks // run.peers
        full_step, rest = divmod(schedule.global_batch, data_size)
        if rest or full_step % schedule.batch_size:
            raise StreamError(
                f"The global batch of {schedule.global_batch} cannot be divided into batches of {schedule.batch_size} "
                f"on {counted(data_size, 'data-parallel rank')}. Change the batch sizes or --ranks."
            )
        rank_slice = RankSlice(schedule.batch_size, 0, data_size, schedule.drop_last, full_step)
        accumulation = schedule.accumulation or full_step // schedule.batch_size
        accumulation = accumulation or math.ceil(_USUAL_GLOBAL_BATCH / schedule.batch_size / ranks)
        self._grid = Grid(rank_slice, accumulation, schedule.planned_epochs)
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
