"""The training loader of one rank, for a loop of one's own and for every Trainer.

It is no subclass of torch's DataLoader, since accelerate swaps those for a stock one when a run resumes.
"""

import logging
import math
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from vlm_data_plugin.balancing.cost import Usage, loaded_usage
from vlm_data_plugin.balancing.measuring import Measurer
from vlm_data_plugin.balancing.moves import Balancing, Moves
from vlm_data_plugin.balancing.planner import StepPlanner
from vlm_data_plugin.balancing.regroup import largest_first
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.agreement import Place
from vlm_data_plugin.loader.background_sample import BackgroundSample
from vlm_data_plugin.loader.balanced_stream import BalancedStream
from vlm_data_plugin.loader.checkpoint import (
    DataState,
    Order,
    cannot_resume,
    describe_order,
    digest_of,
    state_from_json,
    state_to_json,
)
from vlm_data_plugin.loader.outages import waiting_out_outages
from vlm_data_plugin.loader.pack_stream import PackStream, count_rows_left, estimate_schedule
from vlm_data_plugin.loader.prefetcher import Prefetcher, Stage, unchanged
from vlm_data_plugin.loader.ranks import Ranks, process_group_size
from vlm_data_plugin.loader.repairs import describe_files
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.selfcheck import choose_decoding
from vlm_data_plugin.loader.streams import BatchStream
from vlm_data_plugin.log import announce, counted, logger, show_messages
from vlm_data_plugin.packing.builder import MeasuredRow, PackBuilder
from vlm_data_plugin.packing.planner import PackPlanner
from vlm_data_plugin.packing.schedule import PackSchedule
from vlm_data_plugin.rows.batch_builder import BatchBuilder, BatchResult
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Batch, Collate, Outcome
from vlm_data_plugin.workers.cpus import default_workers
from vlm_data_plugin.workers.fork_server import SharedForkServer
from vlm_data_plugin.workers.task import Work

_ENDLESS = 2**60
_GIVEN_STATE = "This run"  # what messages call the origin of a state

_ledger_writers: "weakref.WeakValueDictionary[tuple[Path, int], DataLoader]" = weakref.WeakValueDictionary()


class DataLoader:
    """The training batches of one rank. docs/api.md describes each argument.

    Each pass gives `len` batches, the same number on every rank, or raises. They depend only on the dataset, the
    epoch and the layout of the ranks, and a bad row gives way to its substitute. The last batch moves `epoch` on.

    With a process group, every rank must make its loader and take every batch, because the ranks then exchange data.
    `len` and `state_dict` do not communicate, and are the same on all ranks. After `load_state_dict`, no pass gives a
    batch from before that state.

    A subclass whose step is several batches sets `_accumulation`, and `_balancing` for what its loss allows. They are
    then balanced, loaded and agreed on together.
    """

    _accumulation = 1
    _balancing = Balancing()
    _epochs: float | None = math.inf  # that the run may have; None if it is counted in steps

    # Where the run stands. `_go_to` sets them all.
    _resumed: DataState
    _planner: StepPlanner
    _agreed: DataState  # after the latest step that all ranks could load
    _agreed_before: dict[int, DataState]  # the batches at which a pass began
    _order_digest: str
    _next_batch: int  # batches are numbered through the whole run
    _loaded: dict[int, Batch]  # those of the current step that have not been given out
    _last_recorded: dict[int, int]  # the latest batch of each epoch that has been counted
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
        if not isinstance(dataset, LazyDataset):
            raise StreamError(f"DataLoader takes what open_dataset returns, and was given a {type(dataset).__name__}.")
        batch_size, ranks = _count("batch_size", batch_size, least=1), _checked_ranks(rank, world_size, peers)
        collate = collate or getattr(dataset.encoder, "collate", None)
        if not callable(collate):
            raise StreamError("Give DataLoader a `collate`: a function from a list of rows to a batch.")
        self.dataset = dataset
        self.batch_size = batch_size
        self.epoch = 0  # of the next pass

        self._ranks = ranks
        self._rank_slice = RankSlice(batch_size, self._ranks.data_rank, self._ranks.data_size, drop_last)
        self._workers = _count("workers", workers or 0, least=0) or default_workers()
        self._stats = self._open_stats(output_dir)
        if not dataset.encoder.pack_length and not self._rank_slice.batch_count(len(dataset)):
            raise StreamError(
                f"{len(dataset):,} rows do not fill one batch of {batch_size} on each of {self._ranks.data_size} "
                "rank(s). Turn off drop_last (a Trainer's dataloader_drop_last), or lower the batch size."
            )

        choose_decoding(dataset, collate)
        builder = BatchBuilder(dataset, collate, training=True)
        self.prefetcher = Prefetcher(
            dataset,
            PackBuilder(builder) if dataset.encoder.pack_length else Measurer(builder),
            workers=self._workers,
            name="Training" if world_size == 1 else f"Training on rank {rank}",
            burst=self._accumulation,
            stage=self._stage(),
        )
        self._sample = BackgroundSample(dataset, self._evaluation_datasets())
        weakref.finalize(self, _end_workers, self.prefetcher, self._sample)
        self._estimate: tuple[PackSchedule, list[Outcome]] | None = None
        self._has_compared_records = False
        self._go_to(DataState())
        self._set_up()

    def __len__(self) -> int:
        return len(self._stream)

    def __iter__(self) -> Iterator[Batch]:
        start = self.epoch * len(self)
        self._loaded.clear()
        return self._pass(self.epoch, range(max(start, self._first_to_give()), start + len(self)))

    def __enter__(self) -> "DataLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass, and moves the state to where that will start."""
        self.epoch = _count("epoch", epoch, least=0)
        self._next_batch = max(self.epoch * len(self), self._first_to_give())
        self._agreed = self._agreed_before.get(self._next_batch, self._agreed)

    def remaining_batches(self) -> Iterator[Batch]:
        """Yields the batches that the rows of the finished epochs still need, the same number on every rank.

        Call it after the last epoch. There are such batches only if a packed epoch was estimated too short.
        """
        if self.rows_left(self.epoch):
            self._end_after(self.epoch)
        while self.rows_left(self.epoch):
            yield self._deliver(self._next_batch)
        self._summarise()

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, from which a run goes on with the batch after the latest that was given out."""
        return self._to_json(replace(self._agreed, step=self._next_batch))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises StreamError unless this loader has the same rows in each step as the one that the state is from."""
        components = self.dataset.components
        try:
            self._resume_from(state, _GIVEN_STATE)
        finally:
            if self.dataset.components is not components:  # rows were taken out, which the workers must know
                self._describe_files()
                self._fork()
        self._next_batch = self._first_to_give()
        self.epoch = self._next_batch // len(self)

    def close(self) -> None:
        """Ends the workers and brings the summary up to date. Another pass would start new workers."""
        if self._open_stream is not None:
            self._open_stream.close()
        _end_workers(self.prefetcher, self._sample)
        self._summarise()
        for key, writer in list(_ledger_writers.items()):
            if writer is self:
                del _ledger_writers[key]

    # Giving out batches

    def _pass(self, epoch: int, numbers: range) -> Iterator[Batch]:
        if not numbers:
            self.epoch = epoch + 1
            return
        self._agreed_before.setdefault(numbers.start, self._agreed)
        for number in numbers:
            batch = self._deliver(number)
            if number == numbers[-1]:  # now, since `zip` and `islice` never ask what comes after it
                self.epoch = epoch + 1
                self._summarise()
            yield batch

    def _deliver(self, number: int) -> Batch:
        if not self._has_begun:
            self._claim_ledger()
            self._begin()
        if number not in self._loaded:
            self._load_step(number)
        self._next_batch = number + 1
        return self._loaded.pop(number)

    def _begin(self) -> None:
        """Cuts the ledger back to where the run goes on from, so it must wait until that is known."""
        if not self._has_compared_records:
            self._stats.compare_records([self.dataset, *self._evaluation_datasets()])
            self._has_compared_records = True
        resumed = self._resumed
        self._stats.start_training(resumed.step, resumed.stats, resumed.since_repair, self._earlier_output_dir())
        self._has_begun = True
        self._sample.start(self._stats.ranks, self.prefetcher.fork_server)
        pack_length = self.dataset.encoder.pack_length
        packed = f" packed by {pack_length:,} tokens" if pack_length else ""
        announce_loading(self.dataset, f"{packed}, {counted(self._steps_per_epoch, 'step')} per epoch", self._workers)
        if self._planner.description:
            announce(self._planner.description)

    def _load_step(self, first: int) -> None:
        """From this batch to the end of its step. Whatever goes wrong, every rank learns of it before it trains."""
        epoch, batch = divmod(first, len(self))
        count = min(self._accumulation - batch % self._accumulation, len(self) - batch)
        numbers, end = range(first, first + count), self._end_of_run(first)
        results, plan, failure = [], None, None
        try:
            plan = self._stream.begin_step(first, end, self._stats.ranks)
            for number in numbers if plan is not None else ():  # without a plan, the review will stop all ranks
                result = self._stream.take(number, end)
                results.append(result)
                if number > self._last_recorded.get(epoch, -1):  # not again, as after a look at the first batch
                    self._stats.record("train", result.outcomes, epoch=epoch, step=self._step_of(first))
                    self._last_recorded[epoch] = number
        except Exception as error:
            failure = error
        results = self._in_order_of_cost(results, ends_epoch=batch + count == len(self))
        try:
            windows = self._stats.review(
                "train",
                self.dataset,
                [outcome for result in results for outcome in result.outcomes],
                failure=failure or self._sample.failure(),
                place=Place(self._ranks.rank, first, self._order_digest, plan),
                window=self._stream.window,
                usages=list(map(self._usage_of, results)),
            )
        except Exception:
            self._stream.close()  # on all ranks, so that they would all measure again
            # The review has written the summary. Whoever resumes from here will have repaired something.
            self._agreed, self._is_summary_due = replace(self._agreed, since_repair=RowStats()), False
            raise
        self._agreed = DataState(
            stats=self._stats.totals["train"],
            since_repair=self._stats.since_repair,
            windows=windows,
            sorted_window=self._stream.sorted_window,
        )
        self._loaded = {number: result.batch for number, result in zip(numbers, results, strict=True)}
        self._is_summary_due = True
        if batch + count == len(self) and self.rows_left(epoch + 1):
            self._report_rows_left(epoch + 1)

    def rows_left(self, epochs: int) -> int:
        """Returns the rows of the first `epochs` that are in no pack yet, on all ranks."""
        windows = self._agreed.windows
        return count_rows_left(epochs, windows, len(self.dataset)) if len(windows) == self._ranks.data_size else 0

    def _report_rows_left(self, epochs: int) -> None:
        announce(
            f"Epoch {epochs} ends with {counted(self.rows_left(epochs), 'row')} of {len(self.dataset):,} not reached, "
            "since the rows need more packs than was estimated. They come first in the next epoch. After the last "
            "epoch, train on loader.remaining_batches().",
            logging.WARNING,
        )

    def _end_after(self, epochs: int) -> None:
        """Has the batches after that many epochs take only the rows that are left."""
        stream = self._stream
        assert isinstance(stream, PackStream)
        stream.close()
        stream.schedule = replace(stream.schedule, epochs=epochs, accumulation=self._accumulation)

    def _in_order_of_cost(self, results: list[BatchResult], ends_epoch: bool) -> list[BatchResult]:
        """So that all ranks take their largest together. An epoch's last batch may be short, and stays last on all."""
        if self._planner.useful_moves is Moves.NONE or self._ranks.data_size == 1:
            return results
        full = results[:-1] if ends_epoch else results
        in_order = largest_first(
            full,
            cost=lambda result: self._usage_of(result)[::-1],
            kind=lambda result: self._planner.kinds_to_keep(outcome.kinds for outcome in result.outcomes),
        )
        return in_order + results[len(full) :]

    def _usage_of(self, result: BatchResult) -> Usage:
        encoder = self.dataset.encoder
        return loaded_usage(result.batch, result.outcomes, pads=encoder.pads and not encoder.pack_length)

    def _step_of(self, number: int) -> int:
        """For the ledger, from 1."""
        return number + 1

    def _end_of_run(self, number: int) -> int:
        """The first batch that will never be asked for, given that `number` is about to be."""
        return _ENDLESS

    def _summarise(self) -> None:
        if self._is_summary_due:
            self._stats.summarise()
            self._is_summary_due = False

    # Resuming

    def _go_to(self, state: DataState) -> None:
        self.prefetcher.close()
        self._resumed = self._agreed = state
        self._planner = StepPlanner.of(
            self.dataset, self._rank_slice, self._accumulation, self._balancing, self.dataset.config.balance
        )
        if state.groups_keep_media is not None:
            self._planner = replace(self._planner, groups_keep_media=state.groups_keep_media)
        self._agreed_before = {}
        self._order_digest = digest_of(self._order())
        self._next_batch = 0
        self._loaded = {}
        self._last_recorded = {}
        self._open_stream = None
        self._has_begun = self._is_summary_due = False

    def _resume_from(self, content: Mapping[str, Any], origin: str, evaluated: Sequence[LazyDataset] = ()) -> None:
        others = [component for dataset in evaluated for component in dataset.components]
        state = state_from_json(content, self._order, self.dataset, origin, others)
        logger.debug("Resuming after step %d, with the windows %s.", state.step, state.windows)
        self._go_to(state)
        if state.steps_per_epoch not in (0, self._steps_per_epoch):
            before, now = state.steps_per_epoch, self._steps_per_epoch
            self._go_to(DataState())
            raise cannot_resume(origin, f"steps per epoch was {before} and is now {now}")

    def _first_to_give(self) -> int:
        return self._resumed.step

    def _order(self) -> Order:
        ranks = self._ranks.data_size
        global_batch = self.batch_size * self._accumulation * ranks
        return describe_order(self.dataset, global_batch, ranks, self._balancing.groups_by_length)

    def _describe_files(self) -> None:
        """Now, since by the time of a checkpoint they may be away, or changed."""
        describe = partial(describe_files, self.dataset.components)
        self._files = waiting_out_outages(describe, self.dataset.config.outage_timeout)

    def _earlier_output_dir(self) -> Path | None:
        """Returns the folder in which the resumed run kept its ledger, if that is known."""
        return None

    def _has_lost_position(self) -> bool:
        """Returns whether the packs began the epoch again while the steps went on, so that it cannot be finished."""
        resumed = self._resumed
        is_unknown = bool(self.dataset.encoder.pack_length) and not resumed.packs_per_epoch
        return resumed.has_lost_position or (is_unknown and resumed.step % self._steps_per_epoch > 0)

    def _to_json(self, state: DataState) -> dict[str, Any]:
        state = replace(
            state,
            steps_per_epoch=self._steps_per_epoch,
            readers=self._resumed.readers,
            has_lost_position=self._has_lost_position(),
            groups_keep_media=self._planner.groups_keep_media,
        )
        if isinstance(self._stream, PackStream):
            state = replace(state, packs_per_epoch=self._stream.schedule.packs, pace=self._stream.schedule.pace)
        return state_to_json(state, self._order(), self._files)

    # Setting up

    def _set_up(self) -> None:
        """Ends `__init__`. The length of a packed epoch is agreed now, so that `len` never has to communicate."""
        self._describe_files()
        if self.dataset.encoder.pack_length:
            self._estimate_packs()
        self._fork()

    @property
    def _steps_per_epoch(self) -> int:
        return math.ceil(len(self) / self._accumulation)

    @property
    def _stream(self) -> BatchStream:
        if self._open_stream is None:
            if self.dataset.encoder.pack_length:
                self._open_stream = self._open_packs()
            elif self._planner.needs_lengths:
                lead = math.ceil(2 * self._workers / self._accumulation) + 1
                self._open_stream = BalancedStream(self.prefetcher, self._planner, lead, self._resumed.sorted_window)
            else:
                self._open_stream = BatchStream(self.prefetcher, self._rank_slice, len(self.dataset))
        return self._open_stream

    def _open_packs(self) -> PackStream:
        planner, resumed = PackPlanner(self.dataset, self._rank_slice), self._resumed
        if resumed.packs_per_epoch:
            schedule = PackSchedule(resumed.packs_per_epoch, self.batch_size, resumed.pace)
        else:
            schedule, sample = self._estimate or self._estimate_packs()
            planner.learn(MeasuredRow(0, outcome) for outcome in sample)
        window = resumed.windows[self._rank_slice.rank] if resumed.windows else None
        return PackStream(self.prefetcher, self._rank_slice, planner, schedule, window)

    def _estimate_packs(self) -> tuple[PackSchedule, list[Outcome]]:
        ranks = self._ranks if self._is_on_all_ranks() else None
        self._estimate = estimate_schedule(self.dataset, self._rank_slice, self._epochs, self._workers, ranks)
        return self._estimate

    def _is_on_all_ranks(self) -> bool:
        """Returns whether every rank is making this loader, so that they can share the work."""
        return self._ranks.sees_all

    def _fork(self) -> None:
        """The fork server keeps an image of the rank, so all that the rank rewrites after this is held twice.

        That is why it is forked now, before an optimizer has any state, and not at the first batch.
        """
        _end_workers(self.prefetcher, self._sample)
        if not self.dataset.in_process:
            works: list[Work] = [self.prefetcher.work, self._sample.work, *self._other_works()]
            self.prefetcher.fork_server = SharedForkServer(works)

    def _evaluation_datasets(self) -> Sequence[LazyDataset]:
        """Returns the datasets that the run will evaluate on."""
        return []

    def _other_works(self) -> list[Work]:
        """That other pools will want workers for, while this loader is open."""
        return []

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
        if [each.name for each in other.dataset.components] != [each.name for each in self.dataset.components]:
            raise StreamError(
                f"A DataLoader of other data keeps its ledger in {self._stats.folder}. "
                "Give this one another output_dir, or close that one first."
            )
        _ledger_writers[key] = self


def _end_workers(prefetcher: Prefetcher, sample: BackgroundSample) -> None:
    sample.close()
    prefetcher.close()
    if prefetcher.fork_server:
        prefetcher.fork_server.close()
        prefetcher.fork_server = None


def announce_loading(dataset: LazyDataset, what: str, workers: int) -> None:
    """The one line that says that the plugin is on."""
    with_whom = f"up to {counted(workers, 'worker')} per rank"
    if dataset.config.in_process:
        with_whom = "no workers, as in_process asks"
    elif dataset.in_process:
        with_whom = "no workers (these rows must be encoded beside the model)"
    announce(f"Loading lazily: {len(dataset):,} rows{what}, {with_whom}.", headline="start")


def _checked_ranks(rank: int, world_size: int, peers: int) -> Ranks:
    ranks = Ranks(
        _count("rank", rank, least=0), _count("world_size", world_size, least=1), _count("peers", peers, least=1)
    )
    if rank >= world_size:
        raise StreamError(f"rank cannot be {rank} with world_size={world_size}. Ranks count from 0.")
    if world_size % peers:
        raise StreamError(f"Groups of {peers} ranks share a batch, so world_size must be a multiple of that.")
    return ranks


def _count(name: str, value: object, least: int) -> int:
    """As a plain int, which numpy's are not, so that the state stays JSON."""
    if not isinstance(value, Integral) or int(value) < least:
        raise StreamError(f"{name} cannot be {value!r}. It must be a whole number, {least} or more.")
    return int(value)
