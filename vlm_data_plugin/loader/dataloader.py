"""The public `DataLoader`, which loads one rank's training batches for a custom training loop.

The class does not subclass torch's DataLoader, because accelerate replaces any such loader with a plain DataLoader when
a run resumes.
"""

import logging
import math
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.agreement import compare_records
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Layout, Ranks, process_group_size
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.steps import Loading, StepLoader
from vlm_data_plugin.log import announce, counted, logger, show_messages
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.types import Batch, Collate
from vlm_data_plugin.workers.cpus import default_workers

_GIVEN_STATE = "This run"  # messages use this in place of a checkpoint's name

_ledger_writers: "weakref.WeakValueDictionary[tuple[Path, int], DataLoader]" = weakref.WeakValueDictionary()


class DataLoader:
    """Loads the training batches of one rank in worker processes, without a Trainer. Each batch is one step.

    A pass over the loader yields `len(loader)` batches, the same number on every rank. The batches depend only on the
    dataset, the epoch and the layout of the ranks. An unusable row is replaced by a substitute. Iterating raises
    `StreamError` if too many rows are unusable, if loading fails, or if the ranks disagree.

    With a process group, every rank must create its loader and fetch every batch, because fetching runs an all-gather.
    `len()` and `state_dict()` do not communicate and return the same value on all ranks, so one rank alone can save the
    state.

    Create the loader before the optimizer has any state. The workers are forked from a copy of the process that is made
    here, so they see the encoder and `collate` as they are now. docs/api.md has an example.

    Args:
        dataset: The result of `open_dataset`.
        batch_size: The number of rows in a batch on each rank. The last batch of an epoch may be smaller.
        collate: Makes a batch from a list of encoded rows. It runs in the workers, so it must not use the GPU. The
            default is `dataset.encoder.collate`.
        rank: The rank of this process. It is never read from the process group or the environment.
        world_size: The number of processes that train.
        peers: The number of consecutive ranks that split one batch by tensor or sequence parallelism, and therefore get
            the same rows.
        workers: The maximum number of worker processes for this rank. None or 0 derives it from the CPU count.
        drop_last: Whether to leave out the last batch of an epoch if it is not full on every rank.
        output_dir: The folder in which `vlm_stream/` gets the ledger, the summary and the rows of each step. With None,
            no files are written and every skipped row is logged.
        epochs: The number of epochs that your loop runs. It is used only if the mixture has changed since the state
            that `load_state_dict` gets, so that the last epoch ends with the last unseen row.

    Attributes:
        batch_size: The number of rows in a batch on each rank.
        epoch: The epoch of the next pass. It advances when the last batch of a pass is yielded.

    Raises:
        StreamError: If an argument is invalid, if there is no collate function, or if an epoch would have no batch.
    """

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
        epochs: int | None = None,
    ) -> None:
        show_messages()
        if not isinstance(dataset, LazyDataset):
            raise StreamError(f"DataLoader takes what open_dataset returns, but was given a {type(dataset).__name__}.")
        batch_size, ranks = _count("batch_size", batch_size, least=1), _checked_ranks(rank, world_size, peers)
        collate = collate or getattr(dataset.encoder, "collate", None)
        if not callable(collate):
            raise StreamError("DataLoader needs `collate`, a function that makes a batch from a list of rows.")
        if process_group_size() > 1 and ranks.size == 1:
            announce(
                f"The process group has {process_group_size()} ranks, but DataLoader was given world_size=1, so each "
                "rank gets every row. Pass rank and world_size to divide the rows between the ranks.",
                logging.WARNING,
            )
        self.batch_size = batch_size
        self.epoch = 0
        workers = _count("workers", workers or 0, least=0) or default_workers()
        most_epochs = math.inf if epochs is None else _count("epochs", epochs, least=1)
        self._loading = Loading(collate, Layout(ranks, batch_size, drop_last=drop_last), workers, epochs=most_epochs)
        self._given = self._loading.grid.scheduled(dataset)
        self._stats = RunStats(output_dir, ranks)
        self._steps = StepLoader(self._given, self._loading, is_on_all_ranks=lambda: ranks.sees_all)
        self._length = self._steps.planner.batches_per_epoch  # computed here, so that `len` never communicates
        self._steps.fork()
        self._next_batch = self._next_to_record = 0  # batches are numbered through the whole run
        self._has_begun = self._has_compared_records = self._is_summary_due = False

    @property
    def dataset(self) -> LazyDataset:
        """The dataset being loaded. After `load_state_dict`, it has the order of the resumed run."""
        return self._steps.dataset

    @property
    def prefetcher(self) -> Prefetcher:
        """The prefetcher that owns the workers and the memory guard. It is not part of the public API."""
        return self._steps.prefetcher

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        start = self.epoch * len(self)
        return self._pass(self.epoch, range(max(start, self._steps.resumed.step), start + len(self)))

    def __enter__(self) -> "DataLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next pass, and moves the data state to the start of that pass.

        Args:
            epoch: The epoch, counted from 0. It determines the order of the rows.

        Raises:
            StreamError: If `epoch` is not an integer of at least 0.
        """
        self.epoch = _count("epoch", epoch, least=0)
        self._next_batch = max(self.epoch * len(self), self._steps.resumed.step)
        self._steps.seek(self._next_batch)

    def remaining_batches(self) -> Iterator[Batch]:
        """Yields extra batches for the rows that the finished epochs did not reach.

        Call this method on every rank after the last epoch. It yields nothing unless the run is packed and the number
        of packs in an epoch was underestimated.

        Yields:
            Collated batches, the same number on every rank.

        Raises:
            StreamError: If too many rows are unusable, if loading fails, or if the ranks disagree.
        """
        if self._steps.rows_left(self.epoch):
            self._steps.end_after(self.epoch)
        while self._steps.rows_left(self.epoch):
            yield self._load(self._next_batch)
        self._summarise()

    def state_dict(self) -> dict[str, Any]:
        """Returns the data state, from which a run continues after the last batch that was yielded.

        Returns:
            A JSON-serializable dictionary for `load_state_dict`. It is the same on all ranks, and its `step` is the
            number of the next batch, counted from 0 through the whole run.
        """
        return self._steps.to_json(replace(self._steps.state, step=self._next_batch))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a data state, so that iteration continues at the next unseen batch.

        Call this method on every rank. No batch from before the state is loaded again, so a pass over a finished epoch
        is empty. `epoch` becomes the epoch of the next unseen batch.

        Args:
            state: The result of an earlier `state_dict()`.

        Raises:
            StreamError: If rows have moved, if the seed or the global batch has changed, or if the state is damaged or
                comes from a newer release.
        """
        dataset, resumed = self._loading.resume(state, self._given, _GIVEN_STATE)
        logger.debug("Resuming after step %d.", resumed.step)
        steps, earlier = StepLoader(dataset, self._loading, resumed), self._steps
        steps.require_same_steps(_GIVEN_STATE)
        # Reuse the fork server if possible, because a new fork would keep a copy of the optimizer's state.
        if dataset is earlier.dataset:
            steps.prefetcher.fork_server, earlier.prefetcher.fork_server = earlier.prefetcher.fork_server, None
        earlier.close()
        if not steps.prefetcher.fork_server:
            steps.fork()
        self._steps, self._length, self._next_batch = steps, steps.planner.batches_per_epoch, resumed.step
        self._has_begun = self._is_summary_due = False
        self.epoch = self._next_batch // len(self)

    def close(self) -> None:
        """Ends the workers and updates the summary. Iterating again starts new workers."""
        self._steps.close()
        self._stats.finish()
        self._summarise()
        for key, writer in list(_ledger_writers.items()):
            if writer is self:
                del _ledger_writers[key]

    def _pass(self, epoch: int, numbers: range) -> Iterator[Batch]:
        if not numbers:
            self.epoch = epoch + 1
            return
        self._begin()
        self._steps.seek(numbers.start, begins_pass=True)
        for number in numbers:
            batch = self._load(number)
            # Finish the epoch before the last yield, because `zip` and `islice` never resume the generator after it.
            if number == numbers[-1]:
                self.epoch = epoch + 1
                self._report_rows_left()
                self._summarise()
            yield batch

    def _begin(self) -> None:
        """Prepares the run when the first batch is needed.

        This method truncates the ledger to the run's starting step, so it must not run before `load_state_dict`.
        """
        if self._has_begun:
            return
        self._claim_ledger()
        if not self._has_compared_records:
            compare_records(self._stats.ranks, [self.dataset])
            self._has_compared_records = True
        self._steps.begin(self._stats)
        self._has_begun, self._next_to_record = True, 0

    def _load(self, number: int) -> Batch:
        self._begin()
        self._is_summary_due = False  # if the step fails, its review writes the summary
        (loaded,) = self._steps.load(number, self._stats)
        if number >= self._next_to_record:  # a script may peek at a batch, and then load that batch again
            self._stats.record_step(number + 1, self.dataset, loaded.rows)
            self._next_to_record = number + 1
        self._next_batch, self._is_summary_due = number + 1, True
        return loaded.batch

    def _report_rows_left(self) -> None:
        rows = self._steps.rows_left(self.epoch)
        if rows:
            announce(
                f"Epoch {self.epoch} ends with {counted(rows, 'row')} of {len(self.dataset):,} not reached, "
                "since the rows need more packs than was estimated. Those rows come first in the next epoch. "
                "After the last epoch, train on loader.remaining_batches().",
                logging.WARNING,
            )

    def _summarise(self) -> None:
        if self._is_summary_due:
            self._stats.summarise()
            self._is_summary_due = False

    def _claim_ledger(self) -> None:
        """Registers this loader as the ledger's writer, unless a loader of different data already writes there.

        Without this check, a second loader, such as a validation loader, would erase the lines of the first.
        """
        if self._stats.folder is None:
            return
        key = self._stats.folder.resolve(), self._stats.ranks.rank
        other = _ledger_writers.get(key, self)
        if [each.name for each in other.dataset.components] != [each.name for each in self.dataset.components]:
            raise StreamError(
                f"Another DataLoader, with different datasets, writes its ledger to {self._stats.folder}. "
                "Give this one another output_dir, or close the other loader first."
            )
        _ledger_writers[key] = self


def _checked_ranks(rank: int, world_size: int, peers: int) -> Ranks:
    rank, world_size = _count("rank", rank, least=0), _count("world_size", world_size, least=1)
    peers = _count("peers", peers, least=1)
    if rank >= world_size:
        raise StreamError(f"rank cannot be {rank} with world_size={world_size}. Ranks count from 0.")
    if world_size % peers:
        raise StreamError(f"Groups of {peers} ranks share a batch, so world_size must be a multiple of {peers}.")
    return Ranks.consecutive(rank, world_size, peers)


def _count(name: str, value: object, least: int) -> int:
    """Validates an integer argument and returns it as a plain int, since JSON cannot store a NumPy integer."""
    if not isinstance(value, Integral) or int(value) < least:
        raise StreamError(f"{name} cannot be {value!r}. It must be a whole number, {least} or more.")
    return int(value)
