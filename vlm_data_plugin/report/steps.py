"""Which rows a run trains on at each step, worked out without training."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cached_property, lru_cache
from typing import NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.dry_run import DryRun
from vlm_data_plugin.loader.pack_stream import estimate_schedule
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.packing.packer import Packer, Window
from vlm_data_plugin.packing.planner import packed_positions
from vlm_data_plugin.packing.schedule import PackSchedule
from vlm_data_plugin.report.source_stats import never_stopping
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_visitor import RowVisitor
from vlm_data_plugin.sampling.rank_slice import RankSlice

_USUAL_GLOBAL_BATCH = 16  # what ms-swift aims for when no accumulation is given


class Draw(NamedTuple):
    """One place in the order of a run."""

    epoch: int
    position: int  # one past the end of the epoch is padding, and wraps round


Batches = Iterator[list[Draw]]


class Steps:
    """The steps of a run on so many ranks, by the arithmetic that its loader uses."""

    def __init__(self, run: DryRun, dataset: LazyDataset, ranks: int, workers: int) -> None:
        if ranks % run.peers:
            raise StreamError(f"Groups of {run.peers} ranks share a batch, so --ranks must be a multiple of that.")
        data_ranks = ranks // run.peers
        self.dataset = dataset
        self.rank_slices = [RankSlice(run.batch_size, rank, data_ranks, run.drop_last) for rank in range(data_ranks)]
        self._run = run
        self._workers = workers
        self.accumulation = run.accumulation or math.ceil(_USUAL_GLOBAL_BATCH / run.batch_size / ranks)
        self._measuring = RowVisitor.measuring(never_stopping(dataset))

    @property
    def per_epoch(self) -> int:
        return math.ceil(self._batches_per_epoch / self.accumulation)

    @property
    def in_all(self) -> int:
        run = self._run
        steps = run.max_steps if run.max_steps > 0 else math.ceil(run.epochs * self.per_epoch)
        if run.max_epochs:
            steps = min(steps, run.max_epochs * self.per_epoch)
        return steps if self.per_epoch else 0

    def of_rank(self, rank_slice: RankSlice, length_of: Callable[[Draw], int]) -> Iterator[list[list[Draw]]]:
        """The batches of each step, without end. Only packing asks for a row's length."""
        batches = self._packed(rank_slice, length_of) if self.dataset.encoder.pack_length else self._plain(rank_slice)
        while True:
            for first in range(0, self._batches_per_epoch, self.accumulation):
                yield list(itertools.islice(batches, min(self.accumulation, self._batches_per_epoch - first)))

    def packed_at(self, step: int, rank_slice: RankSlice) -> list[Draw]:
        """Steps count from 1. A pack depends on those before it, so all their rows are measured."""
        lengths: dict[Draw, int] = {}
        with closing(self._measured(rank_slice)) as measured:

            def length_of(draw: Draw) -> int:
                while draw not in lengths:
                    lengths.update([next(measured)])
                return lengths[draw]

            batches = next(itertools.islice(self.of_rank(rank_slice, length_of), step - 1, None))
        return [draw for batch in batches for draw in batch]

    @cached_property
    def _batches_per_epoch(self) -> int:
        if self.dataset.encoder.pack_length:
            return len(self._schedule)
        return self.rank_slices[0].batch_count(len(self.dataset))

    @cached_property
    def _schedule(self) -> PackSchedule:
        run, dataset = self._run, self.dataset
        epochs = None if run.max_steps > 0 else run.epochs
        schedule, _ = estimate_schedule(dataset, self.rank_slices[0], epochs, self._workers, ranks=None)
        return schedule

    def _packed_positions(self, rank_slice: RankSlice) -> range:
        return packed_positions(len(self.dataset), rank_slice.rank, rank_slice.ranks)

    def _plain(self, rank_slice: RankSlice) -> Batches:
        for epoch in itertools.count():
            for batch in range(self._batches_per_epoch):
                yield self._draws(rank_slice, epoch, batch)

    def _draws(self, rank_slice: RankSlice, epoch: int, batch: int) -> list[Draw]:
        return [Draw(epoch, position) for position in rank_slice.training_positions(batch, len(self.dataset))]

    def _packed(self, rank_slice: RankSlice, length_of: Callable[[Draw], int]) -> Batches:
        assert self.dataset.encoder.pack_length
        positions = self._packed_positions(rank_slice)

        def draw_of(row: int) -> Draw:
            epoch, index = divmod(row, len(positions))
            return Draw(epoch, positions[index])

        # The packer asks for each length many times, and only for those in its window.
        remembered = lru_cache(maxsize=2**13)(lambda row: length_of(draw_of(row)))
        packer, window = Packer(self.dataset.encoder.pack_length, len(positions), remembered), Window()
        for number in itertools.count():
            packs, window = self._schedule.batch(number, packer, window)
            yield [draw_of(row) for rows in packs for row in rows]

    def _measured(self, rank_slice: RankSlice) -> Generator[tuple[Draw, int], None, None]:
        positions = self._packed_positions(rank_slice)
        for epoch in itertools.count():
            with closing(scan_rows(self._measuring, positions, self._workers, epoch)) as visits:
                for outcome, _ in visits:
                    yield Draw(epoch, outcome.position), outcome.tokens
