"""The time that one rank's training thread spends on planning a step of a large run, by simulation.

The other ranks are not run. Their shares of the lengths arrive already pickled, as an all-gather would deliver them.
"""

import pickle
import random
import statistics
import time
from types import SimpleNamespace

from benchmarks.harness import main, report
from vlm_data_plugin.loader.executor import Executor
from vlm_data_plugin.loader.ranks import Ranks
from vlm_data_plugin.plan.balanced import BalancedPlanner
from vlm_data_plugin.plan.cost import Length
from vlm_data_plugin.plan.moves import Moves
from vlm_data_plugin.plan.planner import PlannerState
from vlm_data_plugin.sampling.rank_slice import RankSlice

_TARGET_MS = {(8, 4, 4): 20, (1, 4, 16): 20, (8, 2, 128): 20, (64, 8, 16): 20, (1024, 4, 4): 100}
_STEPS = 12


class _Rows:
    def __init__(self, pads: bool) -> None:
        self.encoder = SimpleNamespace(pads=pads, sequences_per_row=1)

    def __len__(self) -> int:
        return 10**9


def _milliseconds(ranks: int, batch: int, accumulation: int, pads: bool) -> float:
    planner = BalancedPlanner(_Rows(pads), RankSlice(batch, 0, ranks), accumulation, Moves.ROWS)
    executor, chance, seconds = Executor.of(SimpleNamespace(workers=1, depth=0), planner, {}), random.Random(0), []
    executor._span, executor._state = range(_STEPS), PlannerState()
    for step in range(_STEPS):
        draws = list(planner.draws_of(range(step, step + 1)))
        widths = [int(chance.lognormvariate(6.5, 0.8)) + 8 for _ in draws]
        lengths = [(draw, Length(width, width, width)) for draw, width in zip(draws, widths, strict=True)]
        shares = [pickle.dumps(executor._packed(dict(lengths[rank::ranks]))) for rank in range(ranks)]
        started = time.thread_time()
        executor._packed(dict(lengths[::ranks]))
        executor._store_lengths(b"".join(map(pickle.loads, shares)))
        executor._plan_ahead(_OneOf(0, range(ranks)))
        executor._forget_lengths_before(step)
        seconds.append(time.thread_time() - started)
        assert step in executor._digests
    return 1000 * statistics.median(seconds)


class _OneOf(Ranks):
    def share_of(self, items: range) -> range:
        return items[:: self.size]


def step() -> None:
    for layout, target in _TARGET_MS.items():
        padded, unpadded = (_milliseconds(*layout, pads) for pads in (True, False))
        figure = f"{padded:.1f} ms with padding, {unpadded:.1f} ms without, target {target}"
        report(f"planning a step, {' x '.join(map(str, layout))}", figure, max(padded, unpadded) < target)


if __name__ == "__main__":
    main(step)
