"""The batches of one rank in a run whose steps are arranged by the lengths of their rows."""

from collections import deque
from collections.abc import Iterator

import xxhash

from vlm_data_plugin.balancing.cost import Length
from vlm_data_plugin.balancing.measuring import MeasureTask
from vlm_data_plugin.balancing.planner import SortedWindow, StepPlanner
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.loader.streams import BatchStream
from vlm_data_plugin.log import logger
from vlm_data_plugin.rows.batch_builder import BatchResult, BatchTask
from vlm_data_plugin.rows.row_visitor import ROWS_PER_TASK
from vlm_data_plugin.workers.task import Task

_LengthsByStep = dict[int, dict[int, Length]]


class _TaskQueue(Iterator[Task]):
    """Tasks for a pool, which asks again after it has found none. One thread adds, and any takes."""

    def __init__(self) -> None:
        self._tasks: deque[Task] = deque()

    def append(self, task: Task) -> None:
        self._tasks.append(task)

    def __next__(self) -> Task:
        if not self._tasks:
            raise StopIteration
        return self._tasks.popleft()


class BalancedStream(BatchStream):
    """Measures this rank's share of each step some steps ahead, and loads what the plans of those steps give it.

    One pool does both, in this order: the batches of a step, the rows to measure before the next, that one's batches.
    So taking lengths never waits for a batch that is not needed yet. The ranks exchange lengths in `begin_step`, once
    for each step and from the training thread, so they cannot miss each other, however each is throttled.
    """

    def __init__(self, prefetcher: Prefetcher, planner: StepPlanner, lead: int, resumed: SortedWindow | None) -> None:
        """`lead` is the steps that prefetching can hold. `resumed` is the window that the run stopped in."""
        super().__init__(prefetcher, planner.rank_slice, len(planner.dataset))
        self.sorted_window = resumed
        self._planner = planner
        self._lead = lead
        self._lengths: _LengthsByStep = {}  # from all ranks, so the same on all of them
        self._windows = {resumed.first_step: resumed} if resumed else {}
        self._digests: dict[int, str] = {}  # of the plans that are being loaded
        self._tasks = _TaskQueue()
        self._measuring: deque[tuple[int, list[int]]] = deque()  # before which step, and the step of each task
        self._batches = range(0)  # from where the workers started, to where they are to stop
        self._next_to_measure = self._next_to_plan = 0  # steps

    def begin_step(self, number: int, end: int, ranks: Ranks) -> str | None:
        step, measured = self._planner.step_of(number), _LengthsByStep()
        is_prefetched, self._expected = number == self._expected and number in self._batches, None
        try:
            if not is_prefetched:
                self._restart(range(number, max(end, self._planner.batches_of(step).stop)), ranks)
            while self._measuring and self._measuring[0][0] <= step:
                for of_step in self._measuring.popleft()[1]:
                    measured.setdefault(of_step, {}).update(self._prefetcher.take())
        finally:  # the others are waiting, whatever has gone wrong here
            for share in ranks.gather(measured):
                for of_step, lengths in share.items():
                    self._lengths.setdefault(of_step, {}).update(lengths)
        self._plan_ahead(ranks)
        window = self._planner.window_of(step)
        if step not in self._digests:
            return None
        self.sorted_window = self._windows[window.start] if len(window) > 1 else None
        self._forget_before(window.start)
        self._expected = number
        return self._digests.pop(step)

    def take(self, number: int, end: int) -> BatchResult:
        assert number == self._expected
        self._expected = None
        result: BatchResult = self._prefetcher.take()
        self._expected = number + 1
        return result

    def _restart(self, batches: range, ranks: Ranks) -> None:
        logger.debug("Loading starts at batch %d of epoch %d.", batches[0] % len(self), batches[0] // len(self))
        self._prefetcher.close()
        step = self._planner.step_of(batches[0])
        self._batches, self._tasks, self._measuring, self._digests = batches, _TaskQueue(), deque(), {}
        self._next_to_measure, self._next_to_plan = self._planner.window_of(step).start, step
        self._measure_before(step, ranks)
        self._prefetcher.start(self._tasks)

    def _plan_ahead(self, ranks: Ranks) -> None:
        planner = self._planner
        while self._next_to_plan <= planner.step_of(self._batches[-1]):
            step = self._next_to_plan
            window = planner.window_of(step)
            if any(len(self._lengths.get(each, ())) < len(planner.positions_of(each)) for each in window):
                return
            lengths = {position: length for each in window for position, length in self._lengths[each].items()}
            if window.start not in self._windows:
                self._windows[window.start] = planner.sort(window, lengths)
            plan = planner.plan(step, self._windows[window.start], lengths)
            self._digests[step] = xxhash.xxh3_64_hexdigest(repr(plan).encode())
            for number, abreast in zip(planner.batches_of(step), plan, strict=True):
                task = BatchTask(planner.epoch_of(step), abreast[self._rank_slice.rank])
                if number >= self._batches.start:
                    self._tasks.append(task._replace(ahead=task))  # another node may have measured these rows
            self._next_to_plan += 1
            self._measure_before(step + 1, ranks)

    def _measure_before(self, step: int, ranks: Ranks) -> None:
        """Queues what is to be exchanged as `step` begins. The lead grows bit by bit, so that the first comes soon."""
        planner = self._planner
        first, last = planner.step_of(self._batches[0]), planner.step_of(self._batches[-1])
        needed = planner.window_of(min(step + 1, last)).stop
        growing = planner.window_of(min(first + 1, last)).stop + 2 * (step - first)
        enough = step + len(planner.window_of(step)) + self._lead
        stop = min(max(needed, min(growing, enough)), planner.window_of(last).stop)
        steps = []
        for each in range(self._next_to_measure, stop):
            share, later = ranks.share_of(planner.positions_of(each)), each + self._lead
            ahead = ranks.share_of(planner.positions_of(later))
            for start in range(0, len(share), ROWS_PER_TASK):
                part = slice(start, start + ROWS_PER_TASK)
                downloads = BatchTask(planner.epoch_of(later), ahead[part])
                self._tasks.append(MeasureTask(planner.epoch_of(each), share[part], downloads))
                steps.append(each)
        self._next_to_measure = max(self._next_to_measure, stop)
        self._measuring.append((step, steps))

    def _forget_before(self, step: int) -> None:
        self._lengths = {each: lengths for each, lengths in self._lengths.items() if each >= step}
        self._windows = {each: window for each, window in self._windows.items() if each >= step}
