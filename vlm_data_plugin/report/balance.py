"""How the steps of a run would be balanced, from the lengths and the plans that its loader would have."""

import math
from collections.abc import Iterator
from contextlib import closing

from vlm_data_plugin.balancing.cost import Length, total
from vlm_data_plugin.balancing.measuring import Measurer, MeasureTask
from vlm_data_plugin.balancing.planner import Plan, StepPlanner
from vlm_data_plugin.hosts.dry_run import DryRun
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.report.steps import Steps
from vlm_data_plugin.rows.batch_builder import BatchBuilder
from vlm_data_plugin.rows.row_visitor import ROWS_PER_TASK

MODES = ("none", "auto", "rows")

_SAMPLE_ROWS = 2048


def useful_shares(run: DryRun, steps: Steps, sample: int | None, workers: int) -> dict[str, float] | None:
    """Under each value of `balance`, over steps from all through the first epoch. None if rows are packed."""
    if steps.dataset.encoder.pack_length or not steps.per_epoch:
        return None
    planners = {mode: _planner(run, steps, mode) for mode in MODES}
    planner = planners["none"]
    windows = _sampled_windows(planner, steps.per_epoch, min(sample or _SAMPLE_ROWS, _SAMPLE_ROWS))
    lengths = _measure(run, planner, windows, workers)

    def plans_of(planner: StepPlanner) -> Iterator[Plan]:
        for window in windows:
            in_order = planner.sort(window, lengths)
            yield from (planner.plan(step, in_order, lengths) for step in window)

    return {
        mode: round(total(planner.usage(plan, lengths) for plan in plans_of(planner)).useful_share, 3)
        for mode, planner in planners.items()
    }


def positions_by_rank(run: DryRun, steps: Steps, step: int, workers: int) -> list[list[int]]:
    """Of a step that is not packed, which counts from 0."""
    planner = _planner(run, steps, steps.dataset.config.balance)
    plan = planner.as_sampled(step)
    if planner.needs_lengths:
        window = planner.window_of(step)
        lengths = _measure(run, planner, [window], workers)
        plan = planner.plan(step, planner.sort(window, lengths), lengths)
    return [[position for batch in batches for position in batch] for batches in zip(*plan, strict=True)]


def _planner(run: DryRun, steps: Steps, balance: str) -> StepPlanner:
    return StepPlanner.of(steps.dataset, steps.rank_slices[0], steps.accumulation, run.balancing, balance)


def _sampled_windows(planner: StepPlanner, steps_per_epoch: int, rows: int) -> list[range]:
    """Evenly spread, since data that is not shuffled changes as it goes."""
    rows_in_window = len(planner.window_of(0)) * len(planner.positions_of(0))
    count = math.ceil(rows / rows_in_window)
    return list(dict.fromkeys(planner.window_of(steps_per_epoch * part // count) for part in range(count)))


def _measure(run: DryRun, planner: StepPlanner, windows: list[range], workers: int) -> dict[int, Length]:
    """The windows are of one epoch."""
    dataset, epoch = planner.dataset, planner.epoch_of(windows[0].start)
    positions = [position for window in windows for step in window for position in planner.positions_of(step)]
    starts = range(0, len(positions), ROWS_PER_TASK)
    work = Measurer(BatchBuilder(dataset, run.collate, training=True))
    with closing(Prefetcher(dataset, work, workers=workers, name="Measuring rows")) as prefetcher:
        prefetcher.start(MeasureTask(epoch, positions[start : start + ROWS_PER_TASK]) for start in starts)
        return {position: length for part in iter(prefetcher.take, None) for position, length in part.items()}
