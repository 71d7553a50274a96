"""One rank's rows as a stream of packs: what has been measured, and what is to be measured next."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vlm_data_plugin.loader.scanner import Surveyor
from vlm_data_plugin.packing.builder import Measured
from vlm_data_plugin.packing.packer import Packer, Window, count_packs
from vlm_data_plugin.rows.batch_builder import ROWS_PER_TASK, BatchTask
from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.sampling.rank_slice import RankSlice

_SAMPLE_ROWS = 1024
_COST_OF_CLIPS = 16  # in rows of the sample; measuring such a row means decoding it
_ROWS_AHEAD = 2 * ROWS_PER_TASK


class PackEstimate(NamedTuple):
    packs: float
    is_exact: bool


def packs_per_epoch(estimates: Sequence[PackEstimate]) -> int:
    """For each rank. When all rows were measured, it is enough for the rank that has the most."""
    packs = [estimate.packs for estimate in estimates]
    is_exact = all(estimate.is_exact for estimate in estimates)
    return max(math.ceil(max(packs) if is_exact else sum(packs) / len(packs)), 1)


class PackPlanner:
    def __init__(self, surveyor: Surveyor, shard: RankSlice) -> None:
        dataset = surveyor.dataset
        assert dataset.encoder.pack_length
        self._surveyor = surveyor
        self._positions = range(shard.rank % len(dataset), len(dataset), shard.ranks)
        self._measured: dict[int, Measured] = {}
        self._packer = Packer(dataset.encoder.pack_length, len(self._positions), self._length_of)
        self._requested = 0  # every row before this one is measured, or being measured, or packed
        self._again: list[int] = []
        self.window = Window()

    def estimate(self, workers: int) -> PackEstimate:
        """From a seeded sample. In a shuffled run that is the first rows, which have to be measured anyway."""
        sampler, rows = self._surveyor.dataset.sampler, len(self._positions)
        sample, key = list(range(min(rows, _SAMPLE_ROWS))), derive_key(sampler.seed, "packing")
        if not sampler.shuffle and rows > len(sample):
            sample = [permute(row, rows, key) for row in sample]
        lengths, cost = [], 0
        for outcome, _ in self._surveyor.findings([self._positions[row] for row in sample], workers):
            self.learn([Measured(0, outcome)])
            lengths.append(outcome.tokens)
            if (cost := cost + (_COST_OF_CLIPS if outcome.has_video_or_audio else 1)) >= _SAMPLE_ROWS:
                break
        packs = count_packs(lengths, self._packer.capacity)
        return PackEstimate(packs * (rows / len(lengths)), len(lengths) == rows)

    def start_of(self, epoch: int) -> Window:
        return Window(epoch * len(self._positions))

    def go_to(self, window: Window) -> None:
        self.window, self._requested = window, window.next
        self._again = [row for row in window.waiting if row not in self._measured]

    def next_packs(self, count: int) -> list[list[Measured]] | None:
        """None while more rows have to be measured first."""
        window, packs = self.window, []
        try:
            for _ in range(count):
                rows, window = self._packer.pack(window)
                packs.append(rows)
        except KeyError:
            return None
        self.window = window
        return [[self._measured.pop(row) for row in rows] for rows in packs]

    def is_running_short(self) -> bool:
        while self._requested in self._measured or self._requested < self.window.next:
            self._requested += 1
        return bool(self._again) or self._requested < self.window.next + _ROWS_AHEAD

    def next_to_measure(self) -> BatchTask:
        per_epoch = len(self._positions)
        if self._again:
            rows, self._again = self._again[:ROWS_PER_TASK], self._again[ROWS_PER_TASK:]
        else:
            end = min(self._requested + ROWS_PER_TASK, (self._requested // per_epoch + 1) * per_epoch)
            rows, self._requested = list(range(self._requested, end)), end
        return BatchTask(rows[0] // per_epoch, [self._positions[row % per_epoch] for row in rows])

    def learn(self, rows: Iterable[Measured]) -> None:
        for measured in rows:
            row = measured.epoch * len(self._positions) + self._positions.index(measured.outcome.position)
            if row >= self.window.next or row in self.window.waiting:  # under memory pressure, work is done twice
                self._measured.setdefault(row, measured)

    def _length_of(self, row: int) -> int:
        return self._measured[row].outcome.tokens
