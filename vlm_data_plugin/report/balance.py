"""Estimates how well the steps of a run would be balanced, with the same lengths and plans that training uses."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from vlm_data_plugin.hosts.spec import RunSpec
from vlm_data_plugin.plan.balanced import BalancedPlanner
from vlm_data_plugin.plan.cost import LengthTable, Usage, total
from vlm_data_plugin.plan.planner import Measuring
from vlm_data_plugin.report.steps import Steps

MODES = ("none", "auto", "rows")

_SAMPLE_ROWS = 2048


def useful_shares(run: RunSpec, steps: Steps, sample: int | None) -> dict[str, float] | None:
    """Returns, for each value of the `balance` option, the fraction of a step that is not padding or waiting.

    Args:
        run: The run to estimate.
        steps: The steps of that run. The estimate uses steps that are spread over the first epoch.
        sample: About how many rows to measure. The default and the maximum are `_SAMPLE_ROWS`.

    Returns:
        The fractions, or None if the run has no steps. The result is also None if no row can move to another rank,
            as with packing and with prompts for generation.
    """
    given = steps.planner
    if given.measuring is Measuring.OWN_ROWS or not steps.per_epoch or run.schedule.generation:
        return None
    groups = run.schedule.balancing.groups_by_length, given.keeps_media
    planner = BalancedPlanner(
        given.dataset,
        given.rank_slice,
        given.accumulation,
        given.moves,
        given.keeps_media,
        *groups,
        is_lock_step=given.is_lock_step,
    )
    windows = _sampled_windows(planner, min(sample or _SAMPLE_ROWS, _SAMPLE_ROWS))
    draws = [draw for window in windows for draw in planner.draws_of(window)]
    with steps.measuring(draws, {}) as measured:
        lengths = {draw.position: measured[draw] for draw in draws}

    def look_up(positions: Sequence[int]) -> LengthTable:
        return LengthTable.of(lengths[position] for position in positions)

    def usages(mode: str) -> Iterator[Usage]:
        moving = replace(planner, moves=run.schedule.balancing.moves(mode))
        for window in windows:
            in_order = moving.sort(window, look_up)
            for step in window:
                of_step = look_up(moving.rows_of(step, in_order))
                yield moving.usage(moving.arrange(step, of_step), of_step)

    return {mode: round(total(usages(mode)).useful_share, 3) for mode in MODES}


def _sampled_windows(planner: BalancedPlanner, rows: int) -> list[range]:
    """Returns windows of steps that hold about `rows` rows in total.

    The windows are spread evenly over the epoch, because data that is not shuffled can change from start to end.
    """
    count = math.ceil(rows / (len(planner.window_of(0)) * len(planner.positions_of(0))))
    return list(dict.fromkeys(planner.window_of(planner.steps_per_epoch * part // count) for part in range(count)))
