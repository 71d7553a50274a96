"""Which rows a run trains on at each step, worked out without training."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cached_property, lru_cache
from typing import NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.dry_run import DryRun
from vlm_data_plugin.loader.scanner import estimate_packs, scan_rows
from vlm_data_plugin.packing.packer import Packer, Window
from vlm_data_plugin.packing.planner import PackPlanner, packs_in_batch, packs_per_epoch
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
        rank_slice = self.rank_slices[0]
        if self.dataset.encoder.pack_length:
            return math.ceil(self._packs_per_epoch / rank_slice.batch_size)
        return rank_slice.batch_count(len(self.dataset))

    @cached_property
    def _packs_per_epoch(self) -> int:
        planners = [PackPlanner(self.dataset, rank_slice) for rank_slice in self.rank_slices]
        return packs_per_epoch([estimate_packs(planner, self._measuring, self._workers) for planner in planners])

    def _plain(self, rank_slice: RankSlice) -> Batches:
        for epoch in itertools.count():
            for batch in range(self._batches_per_epoch):
                yield self._draws(rank_slice, epoch, batch)

    def _draws(self, rank_slice: RankSlice, epoch: int, batch: int) -> list[Draw]:
        return [Draw(epoch, position) for position in rank_slice.training_positions(batch, len(self.dataset))]

    def _packed(self, rank_slice: RankSlice, length_of: Callable[[Draw], int]) -> Batches:
        assert self.dataset.encoder.pack_length
        positions = PackPlanner(self.dataset, rank_slice).positions

        def draw_of(row: int) -> Draw:
            epoch, index = divmod(row, len(positions))
            return Draw(epoch, positions[index])

        # The packer asks for each length many times, and only for those in its window.
        remembered = lru_cache(maxsize=2**13)(lambda row: length_of(draw_of(row)))
        packer, window = Packer(self.dataset.encoder.pack_length, len(positions), remembered), Window()
        for batch in itertools.cycle(range(self._batches_per_epoch)):
            draws: list[Draw] = []
            for _ in range(packs_in_batch(batch, rank_slice.batch_size, self._packs_per_epoch)):
                rows, window = packer.pack(window)
                draws += map(draw_of, rows)
            yield draws

    def _measured(self, rank_slice: RankSlice) -> Generator[tuple[Draw, int], None, None]:
        positions = PackPlanner(self.dataset, rank_slice).positions
        for epoch in itertools.count():
            with closing(scan_rows(self._measuring, positions, self._workers, epoch)) as visits:
                for outcome, _ in visits:
                    yield Draw(epoch, outcome.position), outcome.tokens
