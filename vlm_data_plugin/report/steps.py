"""Which rows a run trains on at each step, worked out without training."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.dry_run import DryRun
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.streams import PackedLoader
from vlm_data_plugin.packing.builder import PackBuilder
from vlm_data_plugin.packing.planner import PackPlanner, packs_per_epoch
from vlm_data_plugin.rows.batch_builder import BatchBuilder, BatchResult, BatchTask
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.workers.worker import Progress

_USUAL_GLOBAL_BATCH = 16  # what ms-swift aims for when no accumulation is given


class Steps:
    def __init__(self, run: DryRun, dataset: LazyDataset, ranks: int, workers: int) -> None:
        if ranks % run.peers:
            raise StreamError(f"Groups of {run.peers} ranks share a batch, so --ranks must be a multiple of that.")
        groups = ranks // run.peers
        self._dataset = dataset
        self._workers = workers
        self._shards = [RankSlice(run.batch_size, rank, groups, run.drop_last) for rank in range(groups)]
        self._accumulation = run.accumulation or math.ceil(_USUAL_GLOBAL_BATCH / run.batch_size / ranks)
        self._maker = PackBuilder(BatchBuilder(dataset, run.collate, training=True))

    @property
    def per_epoch(self) -> int:
        return -(-self._batches // self._accumulation)

    def rows_at(self, step: int) -> list[list[tuple[int, int]]]:
        """For each data-parallel rank, the epoch and the position of each of its rows. Steps count from 1."""
        epoch, step = divmod(step - 1, self.per_epoch)
        batches = range(step * self._accumulation, min((step + 1) * self._accumulation, self._batches))
        if self._dataset.encoder.pack_length:
            return [self._packed_rows(shard, epoch, batches) for shard in self._shards]
        rows = len(self._dataset)
        return [
            [(epoch, position % rows) for batch in batches for position in shard.training_positions(batch, rows)]
            for shard in self._shards
        ]

    @cached_property
    def _batches(self) -> int:
        shard = self._shards[0]
        packed = self._dataset.encoder.pack_length
        return -(-self._packs // shard.batch_size) if packed else shard.batch_count(len(self._dataset))

    @cached_property
    def _packs(self) -> int:
        return packs_per_epoch([PackPlanner(self._maker.surveyor, s).estimate(self._workers) for s in self._shards])

    def _packed_rows(self, shard: RankSlice, epoch: int, batches: range) -> list[tuple[int, int]]:
        """A pack depends on those before it, so they are all planned, and none is built."""

        def plan_only(task: Any, progress: Progress) -> Any:
            return self._maker(task, progress) if isinstance(task, BatchTask) else BatchResult(task, [])

        feed, plan = Prefetcher(self._dataset, plan_only, workers=self._workers, name="Planning"), self._maker.surveyor
        loader = PackedLoader(self._dataset, shard, feed, plan=PackPlanner(plan, shard), packs=self._packs, window=None)
        with contextlib.closing(loader):
            for earlier in range(epoch):
                loader.set_epoch(earlier)
                for _ in loader:
                    pass
            loader.set_epoch(epoch)
            chosen: Sequence[Any] = list(itertools.islice(loader, batches.start, batches.stop))
        return [(row.epoch, row.outcome.position) for batch in chosen for pack in batch for row in pack]
