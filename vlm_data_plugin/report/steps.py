"""Which rows a run trains on at each step. The planners that training calls work this out, and nothing trains."""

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
from vlm_data_plugin.plan.choice import Survey, start_planning
from vlm_data_plugin.plan.cost import Length
from vlm_data_plugin.plan.planner import Lengths, Measuring, MicroBatch, Planner
from vlm_data_plugin.report.source_stats import never_stopping
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Draw

_USUAL_GLOBAL_BATCH = 16  # what ms-swift aims for when no accumulation is given


class LazyLengths(dict[Draw, Length]):
    """Lengths for a planner, each of which is found when it is asked for."""

    def __init__(self, length_of: Callable[[Draw], Length]) -> None:
        self._length_of = length_of

    def __missing__(self, draw: Draw) -> Length:
        return self._length_of(draw)


class Steps:
    """The steps of a run on a given number of ranks.

    Attributes:
        dataset: The training rows.
        planner: The planner of the first rank.
    """

    def __init__(self, run: RunSpec, dataset: LazyDataset, ranks: int, workers: int) -> None:
        if ranks % run.peers:
            raise StreamError(f"Groups of {run.peers} ranks share a batch, so --ranks must be a multiple of that.")
        schedule = run.schedule
        rank_slice = RankSlice(schedule.batch_size, 0, ranks // run.peers, schedule.drop_last)
        accumulation = schedule.accumulation or math.ceil(_USUAL_GLOBAL_BATCH / schedule.batch_size / ranks)
        measure = partial(measure_rows, never_stopping(dataset), workers=workers)
        survey = Survey(measure, schedule.planned_epochs)
        self.dataset = dataset
        self.planner, self._position, _ = start_planning(dataset, rank_slice, accumulation, schedule.balancing, survey)
        self._run, self._workers = run, workers

    @property
    def per_epoch(self) -> int:
        return self.planner.steps_per_epoch

    @property
    def in_all(self) -> int:
        run = self._run.schedule
        steps = run.max_steps if run.max_steps > 0 else math.ceil(run.epochs * self.per_epoch)
        if run.max_epochs:
            steps = min(steps, run.max_epochs * self.per_epoch)
        return steps if self.per_epoch else 0

    def on_each_rank(self, planner: Planner) -> list[Planner]:
        """Returns a copy of the first rank's `planner` for each data-parallel rank."""
        first = planner.rank_slice
        return [replace(planner, rank_slice=replace(first, rank=rank)) for rank in range(first.ranks)]

    def follow(self, planner: Planner, lengths: Lengths, first_step: int = 0) -> Iterator[list[MicroBatch]]:
        """Yields the micro-batches of each of one rank's steps, without end."""
        position = self._position
        for step in itertools.count(first_step):
            numbers = planner.batches_of(step)
            batches: list[MicroBatch] = []
            while len(batches) < len(numbers):
                planned, position, _ = planner.plan(numbers[len(batches)], position, lengths)
                batches += planned
            yield batches

    def rows_at(self, step: int) -> list[list[Draw]]:
        """Returns the rows of each data-parallel rank at a step, which counts from 0."""
        # A planner that measures its own rows carries some of them from each step to the next.
        first = 0 if self.planner.measuring is Measuring.OWN_ROWS else step
        known: dict[Draw, Length] = {}
        ranks = []
        for planner in self.on_each_rank(self.planner):
            with self.measuring(
                planner.rows_to_measure(planner.batches_of(first).start, self._position), known
            ) as lengths:
                batches = next(itertools.islice(self.follow(planner, lengths, first), step - first, None))
            ranks.append([draw for batch in batches for draw in batch.draws])
        return ranks

    @contextmanager
    def measuring(self, draws: Iterable[Draw], known: dict[Draw, Length]) -> Iterator[Lengths]:
        """Gives lengths for which workers measure `draws` in order, as far as is needed. They are added to `known`."""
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
