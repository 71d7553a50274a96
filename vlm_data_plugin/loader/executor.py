"""Runs the plans of any planner on the worker pool, some steps ahead of training.

One pool both measures rows and loads micro-batches, so the worker limit and the memory guard cover both.
"""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.work import ROWS_PER_TASK, LoadTask, MeasureTask
from vlm_data_plugin.log import logger
from vlm_data_plugin.plan.balanced import BalancedPlanner, as_array
from vlm_data_plugin.plan.cost import Integers, Length, LengthTable
from vlm_data_plugin.plan.planner import Lengths, Measuring, Planner, PlannerState
from vlm_data_plugin.types import Draw, LoadedBatch
from vlm_data_plugin.workers.task import Result, Task

_MOST_ROWS_AHEAD = 1024  # for each rank. Measuring downloads remote media, which must stay cached until it is loaded.


class RunningStep(NamedTuple):
    """A step whose micro-batches are being loaded.

    Attributes:
        batches: Yields each micro-batch together with the planner's state after that micro-batch.
        digest: The digest of the plan, which the ranks compare. It is None if no plan could be made, because a rank has
            failed or is at another step.
    """

    batches: Iterator[tuple[LoadedBatch, PlannerState]]
    digest: str | None = ""


class Executor:
    """Loads any requested step and prefetches the steps after it, also across the end of an epoch.

    This class serves planners that need no lengths, or only the lengths of this rank's rows. It plans in the pool's own
    thread, as soon as the lengths arrive.
    """

    def __init__(self, prefetcher: Prefetcher, planner: Planner, known: Lengths) -> None:
        self._prefetcher = prefetcher
        self._planner = planner
        self._lengths = dict(known)  # the lengths of the rows that are measured but not yet planned
        self._requested: set[Draw] = set()  # the rows that are being measured
        self._states: deque[PlannerState] = deque()  # the state after each micro-batch that is being loaded
        self._steps = range(0)  # the steps that the workers have yet to deliver
        self._began = 0.0  # when the current step was requested, after which the other ranks may be waiting

    @staticmethod
    def of(prefetcher: Prefetcher, planner: Planner, known: Lengths) -> "Executor":
        """Returns the kind of executor that `planner` needs. `known` holds the lengths that are already measured."""
        if isinstance(planner, BalancedPlanner):
            return _SharingExecutor(prefetcher, planner)
        return Executor(prefetcher, planner, known)

    def run(self, step: int, state: PlannerState, end: int, ranks: Ranks) -> RunningStep:
        """Starts to deliver the micro-batches of a step. Every rank must call it, since it may run an all-gather.

        The workers are restarted unless `step` follows the last step that was delivered completely.

        Args:
            step: The step to load.
            state: The planner's state after the previous step.
            end: The first step that will never be requested. Prefetching stops there.
            ranks: The ranks that share the work of measuring rows.
        """
        self._began = time.monotonic()
        steps, self._steps = self._steps, range(0)  # stays empty after a failure, which forces a restart
        if not steps or step != steps.start:
            steps = range(step, max(end, step + 1))
            epoch, batch = divmod(self._planner.batches_of(step).start, self._planner.batches_per_epoch)
            logger.debug("Loading starts at batch %d of epoch %d.", batch, epoch)
            self._prefetcher.close()  # otherwise the pool's thread could still be planning
            self._states.clear()
            self._start(steps, state, ranks)
        digest = self._begin_step(step, ranks)
        return RunningStep(iter(()) if digest is None else self._take(steps), digest)

    def close(self) -> None:
        """Ends the workers. The next `run` starts new workers."""
        self._prefetcher.close()
        self._steps = range(0)

    def _begin_step(self, step: int, ranks: Ranks) -> str | None:
        """Prepares a step, and returns the digest of its plan, or None if no plan could be made."""
        return ""

    def _take(self, steps: range) -> Iterator[tuple[LoadedBatch, PlannerState]]:
        for _ in self._planner.batches_of(steps.start):
            result = self._prefetcher.take(self._began)
            while not isinstance(result, LoadedBatch):  # skip lengths, which were stored when they arrived
                assert result is not None
                result = self._prefetcher.take(self._began)
            yield result, self._states.popleft()
        self._steps = steps[1:]

    def _start(self, steps: range, state: PlannerState, ranks: Ranks) -> None:
        planner = self._planner
        batches = range(planner.batches_of(steps[0]).start, planner.batches_of(steps[-1]).stop)
        tasks: Iterator[Task] = self._tasks(batches, state)
        if planner.measuring is Measuring.NOTHING:  # with other planners, measuring starts the downloads
            now, later = itertools.tee(tasks)
            pairs = itertools.zip_longest(now, itertools.islice(later, 2 * self._prefetcher.workers + 4, None))
            tasks = (task._replace(ahead=ahead.batch.draws) if ahead else task for task, ahead in pairs)
        self._prefetcher.start(tasks, on_arrival=self._note_lengths)

    def _tasks(self, batches: range, state: PlannerState) -> Iterator[LoadTask | MeasureTask]:
        """Yields a load task as soon as a micro-batch can be planned, and measuring tasks until then."""
        planner, upcoming, unplanned = self._planner, None, 0
        for number in batches:
            start = planner.state_for(number, state)
            if upcoming is None or start != state:
                upcoming, unplanned, self._requested = planner.rows_to_measure(number, start), 0, set()
            plan = None
            while plan is None:
                try:
                    plan = (
                        planner.plan(number, start, self._lengths)
                        if unplanned >= planner.rows_in_reach(start)
                        else None
                    )
                except KeyError:  # a length has not arrived yet
                    plan = None
                if plan is None:
                    draws = [draw for draw in itertools.islice(upcoming, ROWS_PER_TASK) if draw not in self._lengths]
                    unplanned += ROWS_PER_TASK
                    self._requested.update(draws)
                    yield from [MeasureTask(draws, is_exact=True)] if draws else []
            (batch,), state = plan.batches, plan.state
            for draw in batch.draws if batch.lengths else ():
                unplanned -= 1
                del self._lengths[draw]
            self._states.append(state)
            yield LoadTask(batch)

    def _note_lengths(self, result: Result) -> None:
        """Stores newly measured lengths, and ignores those of a task that ran again under memory pressure."""
        if not isinstance(result, LoadedBatch):
            self._lengths.update((draw, length) for draw, length in result.items() if draw in self._requested)
            self._requested.difference_update(result)


class _TaskQueue(Iterator[Task]):
    """An iterator of tasks that can be refilled after it runs empty, since the pool keeps asking for more.

    One thread adds tasks, and any thread may take them.
    """

    def __init__(self) -> None:
        self._tasks: deque[Task] = deque()

    def append(self, task: Task) -> None:
        self._tasks.append(task)

    def __next__(self) -> Task:
        if not self._tasks:
            raise StopIteration
        return self._tasks.popleft()


class _SharingExecutor(Executor):
    """Serves a planner that needs the lengths of whole steps. Each rank measures a share of each step.

    Tasks are queued in this order: the micro-batches of a step, the rows to measure before the next step, and then the
    micro-batches of that next step. So waiting for lengths never means waiting for a micro-batch that is not needed
    yet. The ranks exchange lengths exactly once per step, from the training thread. Their all-gathers therefore always
    match, however the memory guard throttles each rank.
    """

    _planner: BalancedPlanner

    def __init__(self, prefetcher: Prefetcher, planner: BalancedPlanner) -> None:
        super().__init__(prefetcher, planner, {})
        self._least_lead = -(-2 * prefetcher.workers // planner.accumulation) + 1  # the steps that keep workers busy
        # The lengths of each window by its first step, in the form of `LengthTable.values`. An unknown length is -1.
        self._tables: dict[int, Integers] = {}
        self._samples: dict[Draw, bytes] = {}  # the finished rows among those that this rank has measured
        self._queue = _TaskQueue()
        self._span = range(0)  # the steps from where the workers started to where they will stop
        self._state = PlannerState()  # the state after the latest planned step
        self._next_to_measure = self._next_to_plan = 0
        # Each entry holds a step, and the number of measuring tasks whose results are due before that step.
        self._measuring: deque[tuple[int, int]] = deque()
        self._digests: dict[int, str] = {}  # the plan digest of each step that is being loaded

    def _start(self, steps: range, state: PlannerState, ranks: Ranks) -> None:
        self._span, self._state, self._queue = steps, state, _TaskQueue()
        self._measuring, self._digests, self._samples = deque(), {}, {}
        window = self._planner.window_of(steps.start)
        self._next_to_measure, self._next_to_plan = window.start, steps.start
        # Keep the lengths of later rows. If this rank restarts alone, the other ranks will not send them again.
        self._forget_lengths_before(steps.start)
        self._measure_before(steps.start, ranks)

    def _begin_step(self, step: int, ranks: Ranks) -> str | None:
        measured: dict[Draw, Length] = {}
        try:
            if step == self._span.start:
                self._prefetcher.start(self._queue)
            while self._measuring and self._measuring[0][0] <= step:
                for _ in range(self._measuring.popleft()[1]):
                    measured.update(self._prefetcher.take(self._began))
        finally:  # join the all-gather even after an error, because the other ranks are waiting in it
            self._store_lengths(b"".join(ranks.gather(self._packed(measured))))
        self._samples.update((draw, length.sample) for draw, length in measured.items() if length.sample)
        self._plan_ahead(ranks)
        self._forget_lengths_before(step)
        return self._digests.pop(step, None)

    @staticmethod
    def _packed(lengths: dict[Draw, Length]) -> bytes:
        """Returns a line of integers for each row: the epoch, the position, and the columns of a `LengthTable`."""
        draws = np.array(list(lengths), np.int64).reshape(-1, 2)
        return np.hstack([draws, LengthTable.of(lengths.values()).values]).tobytes()

    def _store_lengths(self, packed: bytes) -> None:
        planner, lines = self._planner, np.frombuffer(packed, np.int64).reshape(-1, 2 + LengthTable.COLUMNS)
        steps = lines[:, 0] * planner.steps_per_epoch + lines[:, 1] // planner.global_batch
        for step in np.unique(steps).tolist():
            window, own = planner.window_of(step), lines[steps == step]
            positions = planner.positions_in(window)
            if window.start not in self._tables:
                self._tables[window.start] = np.full((len(positions), LengthTable.COLUMNS), -1)
            self._tables[window.start][own[:, 1] - positions.start] = own[:, 2:]

    def _look_up(self, window: range, positions: Sequence[int]) -> LengthTable:
        lengths = LengthTable(self._tables[window.start])[
            as_array(positions) - self._planner.positions_in(window).start
        ]
        if lengths.tokens.min() < 0:
            raise KeyError(window)
        return lengths

    def _forget_lengths_before(self, step: int) -> None:
        first = self._planner.window_of(step).start
        self._tables = {start: table for start, table in self._tables.items() if start >= first}

    def _plan_ahead(self, ranks: Ranks) -> None:
        """Plans each further step whose lengths are all known, and queues the micro-batches of those steps."""
        planner = self._planner
        while self._next_to_plan in self._span:
            step = self._next_to_plan
            try:
                plan = planner.plan_step(step, self._state, partial(self._look_up, planner.window_of(step)))
            except KeyError:
                return
            self._state, self._digests[step] = plan.state, plan.digest
            for batch in plan.batches:
                self._states.append(plan.state)
                # Another node may have measured these rows, so this node may still have to download their media.
                samples = {draw: self._samples[draw] for draw in batch.draws if draw in self._samples}
                self._queue.append(LoadTask(batch, ahead=batch.draws, samples=samples))
            if step == planner.window_of(step)[-1]:
                for each in planner.window_of(step):
                    for draw in self._own_share(each, ranks):
                        self._samples.pop(draw, None)
            self._next_to_plan += 1
            self._measure_before(step + 1, ranks)

    def _measure_before(self, step: int, ranks: Ranks) -> None:
        """Queues the measuring tasks whose results the ranks exchange when `step` begins.

        Measuring gets ahead of training only gradually, so that the first step starts soon. It then stays as far ahead
        as the pool can prefetch.
        """
        planner, first, last = self._planner, self._span[0], self._span[-1]
        needed = planner.window_of(min(step + 1, last)).stop
        growing = planner.window_of(min(first + 1, last)).stop + 2 * (step - first)
        rows = planner.rank_slice.batch_size * planner.accumulation
        tasks_per_step = planner.accumulation + -(-rows // ROWS_PER_TASK)
        lead = max(min(self._prefetcher.depth // tasks_per_step, _MOST_ROWS_AHEAD // rows), self._least_lead)
        enough = step + len(planner.window_of(step)) + lead
        stop = min(max(needed, min(growing, enough)), planner.window_of(last).stop)

        tasks = 0
        for each in range(self._next_to_measure, stop):
            share, ahead = self._own_share(each, ranks), self._own_share(each + self._least_lead, ranks)
            for start in range(0, len(share), ROWS_PER_TASK):
                part = slice(start, start + ROWS_PER_TASK)
                self._queue.append(MeasureTask(share[part], is_exact=False, ahead=ahead[part]))
                tasks += 1
        self._next_to_measure = max(self._next_to_measure, stop)
        self._measuring.append((step, tasks))

    def _own_share(self, step: int, ranks: Ranks) -> list[Draw]:
        """Returns the rows of a step that this rank measures."""
        epoch = self._planner.epoch_of(step)
        return [Draw(epoch, position) for position in ranks.share_of(self._planner.positions_of(step))]
