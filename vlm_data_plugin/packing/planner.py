"""One rank's rows as a stream of packs: what has been measured, and what is to be measured next.

Here a row is numbered as the packer has it: among this rank's rows, through the whole run.
"""

from collections.abc import Iterable

from vlm_data_plugin.packing.builder import MeasuredRow, PackTask
from vlm_data_plugin.packing.packer import Packer, Window
from vlm_data_plugin.packing.schedule import PackSchedule
from vlm_data_plugin.rows.batch_builder import BatchTask
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_visitor import ROWS_PER_TASK
from vlm_data_plugin.sampling.rank_slice import RankSlice

_ROWS_AHEAD = 2 * ROWS_PER_TASK


def packed_positions(rows: int, rank: int, ranks: int) -> range:
    """Those of one rank in every epoch of `rows`. With fewer rows than ranks, some ranks have the same one."""
    return range(rank % rows, rows, ranks)


class PackPlanner:
    """Hands out the tasks of a packed run, and never waits for one.

    Each PackTask depends only on the schedule, `window` and the lengths of the rows, so it does not matter when, or
    how often, those were measured. Results of measuring come back through `learn`.
    """

    def __init__(self, dataset: LazyDataset, rank_slice: RankSlice) -> None:
        assert dataset.encoder.pack_length
        self.positions = packed_positions(len(dataset), rank_slice.rank, rank_slice.ranks)
        self.window = Window()  # after the latest PackTask
        self._measured: dict[int, MeasuredRow] = {}
        self._packer = Packer(dataset.encoder.pack_length, len(self.positions), self._length_of)
        self._requested = 0  # every row before this one is measured, or being measured, or packed
        self._to_measure_again: list[int] = []

    def start_of(self, epoch: int) -> Window:
        return Window(epoch * len(self.positions))

    def go_to(self, window: Window) -> None:
        """Tasks that were handed out before are forgotten."""
        self.window, self._requested = window, window.next
        self._to_measure_again = [row for row in window.waiting if row not in self._measured]

    def next_task(self, schedule: PackSchedule, number: int) -> BatchTask | PackTask:
        """That batch of the run, which must be the one after `window`, unless more rows have to be measured first."""
        window = schedule.window_for(number, self.window, len(self.positions))
        if window != self.window:
            self._measured.clear()
            self.go_to(window)
        if self._is_running_short():
            return self._rows_to_measure()
        try:
            planned, window = schedule.batch(number, self._packer, window)
        except KeyError:  # a length has not arrived yet
            return self._rows_to_measure()
        self.window = window
        return PackTask([[self._measured.pop(row) for row in rows] for rows in planned])

    def learn(self, rows: Iterable[MeasuredRow]) -> None:
        for measured in rows:
            row = measured.epoch * len(self.positions) + self.positions.index(measured.outcome.position)
            if row >= self.window.next or row in self.window.waiting:  # under memory pressure, work is done twice
                self._measured.setdefault(row, measured)

    def _is_running_short(self) -> bool:
        while self._requested in self._measured or self._requested < self.window.next:
            self._requested += 1
        return bool(self._to_measure_again) or self._requested < self.window.next + _ROWS_AHEAD

    def _rows_to_measure(self) -> BatchTask:
        per_epoch = len(self.positions)
        if self._to_measure_again:
            rows = self._to_measure_again[:ROWS_PER_TASK]
            del self._to_measure_again[:ROWS_PER_TASK]
        else:
            end_of_epoch = (self._requested // per_epoch + 1) * per_epoch
            rows = list(range(self._requested, min(self._requested + ROWS_PER_TASK, end_of_epoch)))
            self._requested += len(rows)
        return BatchTask(rows[0] // per_epoch, [self.positions[row % per_epoch] for row in rows])

    def _length_of(self, row: int) -> int:
        return self._measured[row].outcome.tokens
