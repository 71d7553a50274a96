"""The planner that joins rows into packs. Rows are measured just ahead of their packs, with no pass over the data.

Each rank packs its own rows. As in packer.py, a row's number counts only this rank's rows, and continues through the
whole run.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from vlm_data_plugin.plan.cost import Usage, loaded_usage
from vlm_data_plugin.plan.pack_schedule import PackSchedule
from vlm_data_plugin.plan.packer import Packer, Window
from vlm_data_plugin.plan.planner import Lengths, Measuring, MicroBatch, Plan, Planner, PlannerState
from vlm_data_plugin.types import Draw, LoadedBatch

_ROWS_AHEAD = 64  # how many rows beyond the window are sent to be measured before a micro-batch is planned


def packed_positions(rows: int, rank: int, ranks: int) -> range:
    """Returns one rank's positions in every epoch. With fewer rows than ranks, some ranks have the same position."""
    return range(rank % rows, rows, ranks)


@dataclass(frozen=True, kw_only=True)
class PackedPlanner(Planner):
    """Plans the packs of one rank. Each pack depends on the packs before it.

    Every rank follows the same `schedule`, and so has the same number of micro-batches. The rows continue from one
    epoch into the next, so no row is lost if an epoch ends early or late.
    """

    measuring = Measuring.OWN_ROWS
    substitutes = False

    schedule: PackSchedule
    pack_length: int

    def plan(self, batch: int, state: PlannerState, lengths: Lengths) -> Plan:
        own, draw_of = self._own_positions, cache(self._draw_of)
        packer = Packer(self.pack_length, len(own), cache(lambda row: lengths[draw_of(row)].tokens))
        packs, window = self.schedule.batch(batch, packer, self._window_in(batch, state))
        draws = [draw_of(row) for rows in packs for row in rows]
        sequences = [number for number, rows in enumerate(packs) for _ in rows]
        planned = MicroBatch(draws, sequences=sequences, lengths=[lengths[draw] for draw in draws])
        return Plan([planned], state._replace(windows=[window]))

    def state_for(self, batch: int, state: PlannerState) -> PlannerState:
        return state._replace(windows=[self._window_in(batch, state)])

    def rows_to_measure(self, batch: int, state: PlannerState) -> Iterator[Draw]:
        window = self._window_in(batch, state)
        return map(self._draw_of, itertools.chain(window.waiting, itertools.count(window.next)))

    def rows_in_reach(self, state: PlannerState) -> int:
        return len(state.windows[0].waiting) + _ROWS_AHEAD

    def usage_of(self, loaded: LoadedBatch) -> Usage:
        return loaded_usage(loaded.batch, loaded.outcomes, pads=False)

    def rows_left(self, epochs: int, state: PlannerState) -> int:
        rows, ranks, left = len(self.dataset), self.rank_slice.ranks, 0
        for rank, window in enumerate(state.windows[:rows] if len(state.windows) == ranks else ()):
            end = epochs * len(packed_positions(rows, rank, ranks))
            left += max(end - window.next, 0) + sum(row < end for row in window.waiting)
        return left

    def ending_after(self, epochs: int) -> Planner | None:
        if not self.schedule.pace:  # the packs continue across the ends of epochs
            return None
        return replace(self, schedule=replace(self.schedule, epochs=epochs, accumulation=self.accumulation))

    @property
    def batches_per_epoch(self) -> int:
        return len(self.schedule)

    def describe_rows(self) -> str:
        return f"{super().describe_rows()} in packs of up to {self.pack_length:,} tokens"

    @property
    def _own_positions(self) -> range:
        return packed_positions(len(self.dataset), self.rank_slice.rank, self.rank_slice.ranks)

    def _draw_of(self, row: int) -> Draw:
        own = self._own_positions
        epoch, index = divmod(row, len(own))
        return Draw(epoch, own[index])

    def _window_in(self, batch: int, state: PlannerState) -> Window:
        """Returns this rank's window for `batch`. With no stored window, packing starts at the batch's epoch."""
        rows, windows = len(self._own_positions), state.windows
        if not windows:
            return Window(batch // self.batches_per_epoch * rows)
        return self.schedule.window_for(batch, windows[self.rank_slice.rank if len(windows) > 1 else 0], rows)
