"""One rank's rows as a stream of packs: what has been measured, and what is to be measured next.

Here a row is numbered as the packer has it: among this rank's rows, through the whole run.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vlm_data_plugin.packing.builder import MeasuredRow, PackTask
from vlm_data_plugin.packing.packer import Packer, Window, count_packs
from vlm_data_plugin.rows.batch_builder import BatchTask
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_visitor import ROWS_PER_TASK
from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Outcome

_SAMPLE_ROWS = 1024
_COST_OF_DECODING = 16  # in rows of the sample, for one that has video or sound
_ROWS_AHEAD = 2 * ROWS_PER_TASK


class PackEstimate(NamedTuple):
    """The packs that one rank's rows of an epoch make."""

    packs: float
    is_exact: bool


def packs_per_epoch(estimates: Sequence[PackEstimate]) -> int:
    """For each rank. When all rows were measured, it is enough for the rank that has the most."""
    packs = [estimate.packs for estimate in estimates]
    is_exact = all(estimate.is_exact for estimate in estimates)
    return max(math.ceil(max(packs) if is_exact else sum(packs) / len(packs)), 1)


def packs_in_batch(batch: int, batch_size: int, packs: int) -> int:
    """The last batch of an epoch of `packs` may be short."""
    return min(batch_size, packs - batch * batch_size)


class PackPlanner:
    """Hands out the tasks of a packed run, and never waits for one.

    Each PackTask depends only on `window` and on the lengths of the rows, so it does not matter when, or how often,
    those were measured. Results of measuring come back through `learn`.
    """

    def __init__(self, dataset: LazyDataset, rank_slice: RankSlice) -> None:
        assert dataset.encoder.pack_length
        self.positions = range(rank_slice.rank % len(dataset), len(dataset), rank_slice.ranks)  # of every epoch
        self.window = Window()  # after the latest PackTask
        self._sampler = dataset.sampler
        self._measured: dict[int, MeasuredRow] = {}
        self._packer = Packer(dataset.encoder.pack_length, len(self.positions), self._length_of)
        self._requested = 0  # every row before this one is measured, or being measured, or packed
        self._to_measure_again: list[int] = []

    def sample_positions(self) -> list[int]:
        """Those to `estimate` from. In a shuffled run they are the first, which have to be measured anyway."""
        rows = len(self.positions)
        sample = list(range(min(rows, _SAMPLE_ROWS)))
        if not self._sampler.shuffle and rows > len(sample):
            key = derive_key(self._sampler.seed, "packing")
            sample = [permute(row, rows, key) for row in sample]
        return [self.positions[row] for row in sample]

    def estimate(self, outcomes: Iterable[Outcome]) -> PackEstimate:
        """`outcomes` are those of `sample_positions` in the first epoch. It takes only as many as it can afford."""
        lengths, cost = [], 0
        for outcome in outcomes:
            self.learn([MeasuredRow(0, outcome)])
            lengths.append(outcome.tokens)
            cost += _COST_OF_DECODING if outcome.has_video_or_audio else 1
            if cost >= _SAMPLE_ROWS:
                break
        rows = len(self.positions)
        return PackEstimate(count_packs(lengths, self._packer.capacity) * (rows / len(lengths)), len(lengths) == rows)

    def start_of(self, epoch: int) -> Window:
        return Window(epoch * len(self.positions))

    def go_to(self, window: Window) -> None:
        """Tasks that were handed out before are forgotten."""
        self.window, self._requested = window, window.next
        self._to_measure_again = [row for row in window.waiting if row not in self._measured]

    def next_task(self, packs: int) -> BatchTask | PackTask:
        """The next batch of so many packs, unless more rows have to be measured first."""
        if self._is_running_short():
            return self._rows_to_measure()
        window, planned = self.window, []
        try:
            for _ in range(packs):
                rows, window = self._packer.pack(window)
                planned.append(rows)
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
