"""The training loader of one rank, for a loop of one's own and for every Trainer.

It is no subclass of torch's DataLoader, since accelerate swaps those for a stock one when a run resumes.
"""

import copy
import logging
import math
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.checkpoint import DataState, Origin, describe_order, state_from_json, state_to_json
from vlm_data_plugin.loader.prefetcher import Prefetcher, Stage, unchanged
from vlm_data_plugin.loader.ranks import Ranks, process_group_size
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.scanner import estimate_packs
from vlm_data_plugin.loader.selfcheck import choose_decoding
from vlm_data_plugin.loader.streams import BatchStream, PackStream
from vlm_data_plugin.log import announce, counted, logger, show_messages
from vlm_data_plugin.packing.builder import PackBuilder
from vlm_data_plugin.packing.packer import Window
from vlm_data_plugin.packing.planner import PackPlanner, packs_per_epoch
from vlm_data_plugin.rows.batch_builder import BatchBuilder
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_visitor import RowVisitor
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Batch, Collate
from vlm_data_plugin.workers.cpus import default_workers

_ENDLESS = 2**60
_GIVEN_STATE = Origin("This run", "To go on anyway, leave out load_state_dict, and call set_epoch.")

_ledger_writers: "weakref.WeakValueDictionary[tuple[Path, int], DataLoader]" = weakref.WeakValueDictionary()


class DataLoader:
    """The training batches of one rank. docs/api.md describes each argument.

    Each pass gives `len` batches, the same number on every rank, or raises. They depend only on the dataset, the
    epoch and the layout of the ranks, and a bad row gives way to its substitute. A finished pass moves `epoch` on.

    With a process group, taking a batch is a collective, in which the ranks add up their bad rows. `state_dict` is
    none, and is the same on all of them. After `load_state_dict`, no pass gives a batch from before that state.

    A subclass whose step is several batches sets `_accumulation`, overrides `_deliver`, and calls `_review` itself.
    """

    _accumulation = 1

    # Where the run stands. `_go_to` sets them all.
    _resumed: DataState
    _next_batch: int  # batches are numbered through the whole run
    _last_recorded: dict[int, int]  # the latest batch of each epoch that has been counted
    _windows: Sequence[Window]  # of all ranks, at the latest review
    _open_stream: BatchStream | None
    _has_begun: bool
    _is_summary_due: bool

    def __init__(
        self,
        dataset: LazyDataset,
        batch_size: int = 1,
        collate: Collate | None = None,
        rank: int = 0,
        world_size: int = 1,
        *,
        peers: int = 1,
        workers: int | None = None,
        drop_last: bool = False,
        output_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        show_messages()
        _check_arguments(dataset, batch_size, rank, world_size, peers, workers)
        collate = collate or getattr(dataset.encoder, "collate", None)
        if not callable(collate):
            raise StreamError("Give DataLoader a `collate`: a function from a list of rows to a batch.")
        self.dataset = dataset
        self.batch_size = batch_size
        self.epoch = 0  # of the next pass

        self._ranks = Ranks(rank, world_size, peers)
        self._rank_slice = RankSlice(batch_size, self._ranks.data_rank, self._ranks.data_size, drop_last)
        self._workers = workers or default_workers()
        global_batch = batch_size * self._accumulation * self._ranks.data_size
        self._order = describe_order(dataset, global_batch, self._ranks.data_size)
        self._stats = self._open_stats(output_dir)
        if not dataset.encoder.pack_length and not self._rank_slice.batch_count(len(dataset)):
            raise StreamError(
                f"{len(dataset):,} rows do not fill one batch of {batch_size} on each of {self._ranks.data_size} "
                "rank(s). Turn off drop_last (a Trainer's dataloader_drop_last), or lower the batch size."
            )

        choose_decoding(dataset, collate)
        builder = BatchBuilder(dataset, collate, training=True, has_peers=peers > 1)
        self.prefetcher = Prefetcher(
            dataset,
            PackBuilder(builder) if dataset.encoder.pack_length else builder,
            workers=self._workers,
            name="Training" if world_size == 1 else f"Training on rank {rank}",
            burst=self._accumulation,
            stage=self._stage(),
        )
        weakref.finalize(self, self.prefetcher.close)
        self._go_to(DataState())

    def __len__(self) -> int:
        return len(self._stream)

    def __iter__(self) -> Iterator[Batch]:
        start = self.epoch * len(self)
        return self._pass(self.epoch, range(max(start, self._first_to_give()), start + len(self)))

    def __enter__(self) -> "DataLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass."""
        _require_count("epoch", epoch, least=0)
        if epoch != self._next_batch // len(self):
            self._next_batch = max(epoch * len(self), self._first_to_give())
        self.epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, from which a run goes on with the batch after the latest that was given out."""
        return self._state_at(self._next_batch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises StreamError unless this loader has the same rows in each step as the one that the state is from."""
        self._resume(state_from_json(state, self._order, self.dataset, _GIVEN_STATE), _GIVEN_STATE)
        self._next_batch = self._first_to_give()
        self.epoch = self._next_batch // len(self)

    def close(self) -> None:
        """Ends the workers and brings the summary up to date. Another pass would start new workers."""
        if self._open_stream is not None:
            self._open_stream.close()
        self._summarise()
        for key, writer in list(_ledger_writers.items()):
            if writer is self:
                del _ledger_writers[key]

    # Giving out batches

    def _pass(self, epoch: int, numbers: range) -> Iterator[Batch]:
        for number in numbers:
            yield self._deliver(number)
        if self.epoch == epoch:
            self.epoch += 1
        self._summarise()

    def _deliver(self, number: int) -> Batch:
        if not self._has_begun:
            self._claim_ledger()
            self._begin()
        try:
            batch = self._take(number, step=number + 1, end=_ENDLESS)
        except Exception as error:
            self._stats.report_failure(error)
            self._stats.summarise_alone()
            self._is_summary_due = False
            raise
        self._is_summary_due = False  # a review that stops the run writes its own
        self._review()
        self._next_batch, self._is_summary_due = number + 1, True
        return batch

    def _begin(self) -> None:
        """Cuts the ledger back to where the run goes on from, so it must wait until that is known."""
        self._stats.start_training(self._resumed.step, self._resumed.stats)
        self._has_begun = True
        pack_length = self.dataset.encoder.pack_length
        packed = f" packed by {pack_length:,} tokens" if pack_length else ""
        announce_loading(self.dataset, f"{packed}, {self._steps_per_epoch:,} steps per epoch", self._workers)

    def _take(self, number: int, step: int, end: int) -> Batch:
        """A batch that is given again, as after a look at the first, is not counted again."""
        result = self._stream.take(number, end)
        epoch = number // len(self)
        if number > self._last_recorded.get(epoch, -1):
            self._stats.record("train", self.dataset, result.outcomes, epoch=epoch, step=step)
            self._last_recorded[epoch] = number
        return result.batch

    def _review(self) -> None:
        """A collective, after which every rank knows all that the state holds."""
        self._windows = self._stats.review("train", self.dataset, self._stream.window)

    def _summarise(self) -> None:
        if self._is_summary_due:
            self._stats.summarise()
            self._is_summary_due = False

    # Resuming

    def _go_to(self, state: DataState) -> None:
        self.prefetcher.close()
        self._resumed = state
        self._next_batch = 0
        self._last_recorded = {}
        self._windows = state.windows
        self._open_stream = None
        self._has_begun = self._is_summary_due = False

    def _resume(self, state: DataState, origin: Origin) -> None:
        logger.debug("Resuming after step %d, with the windows %s.", state.step, state.windows)
        self._go_to(state)
        if state.steps_per_epoch not in (0, self._steps_per_epoch):
            before, now = state.steps_per_epoch, self._steps_per_epoch
            self._go_to(DataState())
            raise origin.cannot_resume(f"steps per epoch was {before} and is now {now}")

    def _first_to_give(self) -> int:
        return self._resumed.step

    def _state_at(self, step: int) -> dict[str, Any]:
        stats = self._stats.totals["train"] if self._has_begun else self._resumed.stats
        packs = self._stream.packs if isinstance(self._stream, PackStream) else 0
        state = DataState(step, stats, self._steps_per_epoch, packs, self._windows)
        return state_to_json(state, copy.deepcopy(self._order))

    # Setting up

    @property
    def _steps_per_epoch(self) -> int:
        return math.ceil(len(self) / self._accumulation)

    @property
    def _stream(self) -> BatchStream:
        """Opened late, since a packed run that resumes need not estimate its length again."""
        if self._open_stream is None:
            is_packed = self.dataset.encoder.pack_length
            self._open_stream = (
                self._open_packs() if is_packed else BatchStream(self.prefetcher, self._rank_slice, len(self.dataset))
            )
        return self._open_stream

    def _open_packs(self) -> PackStream:
        if not self._ranks.sees_all:
            raise StreamError("Ranks that pack must agree on an epoch's length. Call init_process_group first.")
        planner = PackPlanner(self.dataset, self._rank_slice)
        packs = self._resumed.packs_per_epoch
        if not packs:
            visitor = RowVisitor.measuring(self.dataset, has_peers=self._ranks.peers > 1)
            packs = packs_per_epoch(self._ranks.gather(estimate_packs(planner, visitor, self._workers)))
        window = self._resumed.windows[self._rank_slice.rank] if self._resumed.windows else None
        return PackStream(self.prefetcher, self._rank_slice, planner, packs, window)

    def _open_stats(self, output_dir: str | os.PathLike[str] | None) -> RunStats:
        group_size = process_group_size()
        if group_size > 1 and self._ranks.size == 1:
            announce(
                f"The process group has {group_size} ranks, but DataLoader was given world_size=1, so each of them "
                "gets every row. Give it rank and world_size to share the rows out.",
                logging.WARNING,
            )
        return RunStats(output_dir, self._ranks)

    def _stage(self) -> Stage:
        """What is done to each result as it arrives. It must not refer to the loader, or that is never freed."""
        return unchanged

    def _claim_ledger(self) -> None:
        """A second loader, such as one for validation, would erase the lines of the first."""
        if self._stats.folder is None:
            return
        key = self._stats.folder.resolve(), self._ranks.rank
        other = _ledger_writers.get(key, self)
        if other._order["data"] != self._order["data"]:
            raise StreamError(
                f"A DataLoader of other data keeps its ledger in {self._stats.folder}. "
                "Give this one another output_dir, or close that one first."
            )
        _ledger_writers[key] = self


def announce_loading(dataset: LazyDataset, what: str, workers: int) -> None:
    """The one line that says that the plugin is on."""
    with_whom = f"up to {counted(workers, 'worker')} per rank"
    if dataset.encoder.in_process:
        with_whom = "no workers (these rows must be encoded beside the model)"
    announce(f"Loading lazily: {len(dataset):,} rows{what}, {with_whom}.")


def _check_arguments(
    dataset: object, batch_size: int, rank: int, world_size: int, peers: int, workers: int | None
) -> None:
    if not isinstance(dataset, LazyDataset):
        raise StreamError(f"DataLoader takes what open_dataset returns, and was given a {type(dataset).__name__}.")
    _require_count("batch_size", batch_size, least=1)
    _require_count("world_size", world_size, least=1)
    _require_count("peers", peers, least=1)
    _require_count("rank", rank, least=0)
    _require_count("workers", workers or 0, least=0)
    if rank >= world_size:
        raise StreamError(f"rank cannot be {rank} with world_size={world_size}. Ranks count from 0.")
    if world_size % peers:
        raise StreamError(f"Groups of {peers} ranks share a batch, so world_size must be a multiple of that.")


def _require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise StreamError(f"{name} cannot be {value!r}. It must be a whole number, {least} or more.")
