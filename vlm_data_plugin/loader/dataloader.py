"""The training loader of one rank, for a loop of one's own. Each of its batches is one step.

It is no subclass of torch's DataLoader, since accelerate swaps those for a stock one when a run resumes.
"""

import logging
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.loader.agreement import compare_records
from vlm_data_plugin.loader.checkpoint import resume
from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.loader.ranks import Layout, Ranks, process_group_size
from vlm_data_plugin.loader.run_stats import RunStats
from vlm_data_plugin.loader.steps import Loading, StepLoader
from vlm_data_plugin.log import announce, counted, logger, show_messages
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.types import Batch, Collate
from vlm_data_plugin.workers.cpus import default_workers

_GIVEN_STATE = "This run"  # what messages call the origin of a state

_ledger_writers: "weakref.WeakValueDictionary[tuple[Path, int], DataLoader]" = weakref.WeakValueDictionary()


class DataLoader:
    """The training batches of one rank. docs/api.md describes each argument.

    Each pass gives `len` batches, the same number on every rank, or raises. They depend only on the dataset, the
    epoch and the layout of the ranks, and a bad row gives way to its substitute. The last batch moves `epoch` on.

    With a process group, every rank must make its loader and take every batch, because the ranks then exchange data.
    `len` and `state_dict` do not communicate, and are the same on all ranks. After `load_state_dict`, no pass gives a
    batch from before that state.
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
    ) -> None:
        show_messages()
        if not isinstance(dataset, LazyDataset):
            raise StreamError(f"DataLoader takes what open_dataset returns, and was given a {type(dataset).__name__}.")
        batch_size, ranks = _count("batch_size", batch_size, least=1), _checked_ranks(rank, world_size, peers)
        collate = collate or getattr(dataset.encoder, "collate", None)
        if not callable(collate):
            raise StreamError("Give DataLoader a `collate`: a function from a list of rows to a batch.")
        if process_group_size() > 1 and ranks.size == 1:
            announce(
                f"The process group has {process_group_size()} ranks, but DataLoader was given world_size=1, so each "
                "rank gets every row. Give it rank and world_size to share the rows out.",
                logging.WARNING,
            )
        self.batch_size = batch_size
        self.epoch = 0  # of the next pass
        workers = _count("workers", workers or 0, least=0) or default_workers()
        self._loading = Loading(collate, Layout(ranks, batch_size, drop_last=drop_last), workers)
        self._stats = RunStats(output_dir, ranks)
        self._steps = StepLoader(dataset, self._loading, is_on_all_ranks=lambda: ranks.sees_all)
        self._length = self._steps.planner.batches_per_epoch  # now, so that `len` never has to communicate
        self._steps.fork()
        self._next_batch = 0  # batches are numbered through the whole run
        self._has_begun = self._has_compared_records = self._is_summary_due = False

    @property
    def dataset(self) -> LazyDataset:
        """The dataset that was given, or after `load_state_dict` the rows that the resumed run began with."""
        return self._steps.dataset

    @property
    def prefetcher(self) -> Prefetcher:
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
        """Chooses the order of the next pass, and moves the state to where that will start."""
        self.epoch = _count("epoch", epoch, least=0)
        self._next_batch = max(self.epoch * len(self), self._steps.resumed.step)
        self._steps.seek(self._next_batch)

    def remaining_batches(self) -> Iterator[Batch]:
        """Yields the batches that the rows of the finished epochs still need, the same number on every rank.

        Call it after the last epoch. There are such batches only if a packed epoch was estimated too short.
        """
        if self._steps.rows_left(self.epoch):
            self._steps.end_after(self.epoch)
        while self._steps.rows_left(self.epoch):
            yield self._load(self._next_batch)
        self._summarise()

    def state_dict(self) -> dict[str, Any]:
        """Returns plain JSON, from which a run goes on with the batch after the latest batch that was given out."""
        return self._steps.to_json(replace(self._steps.state, step=self._next_batch))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from the result of an earlier `state_dict`.

        Raises:
            StreamError: Unless this loader has the same rows in each step as the loader that the state is from.
        """
        dataset, resumed = resume(state, self.dataset, self._loading.order_of, _GIVEN_STATE)
        logger.debug("Resuming after step %d.", resumed.step)
        steps, earlier = StepLoader(dataset, self._loading, resumed), self._steps
        steps.require_same_steps(_GIVEN_STATE)
        if dataset is earlier.dataset:  # a later fork would keep a copy of the optimizer's state
            steps.prefetcher.fork_server, earlier.prefetcher.fork_server = earlier.prefetcher.fork_server, None
        earlier.close()
        if not steps.prefetcher.fork_server:
            steps.fork()
        self._steps, self._length, self._next_batch = steps, steps.planner.batches_per_epoch, resumed.step
        self._has_begun = self._is_summary_due = False
        self.epoch = self._next_batch // len(self)

    def close(self) -> None:
        """Ends the workers and brings the summary up to date. Another pass would start new workers."""
        self._steps.close()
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
            if number == numbers[-1]:  # now, since `zip` and `islice` never ask what comes after the last batch
                self.epoch = epoch + 1
                self._report_rows_left()
                self._summarise()
            yield batch

    def _begin(self) -> None:
        """Cuts the ledger back to where the run goes on from, so this must wait for any `load_state_dict`."""
        if self._has_begun:
            return
        self._claim_ledger()
        if not self._has_compared_records:
            compare_records(self._stats.ranks, [self.dataset])
            self._has_compared_records = True
        self._steps.begin(self._stats)
        self._has_begun = True

    def _load(self, number: int) -> Batch:
        self._begin()
        self._is_summary_due = False  # if the step fails, its review writes the summary
        (batch,) = self._steps.load(number, self._stats)
        self._next_batch, self._is_summary_due = number + 1, True
        return batch

    def _report_rows_left(self) -> None:
        rows = self._steps.rows_left(self.epoch)
        if rows:
            announce(
                f"Epoch {self.epoch} ends with {counted(rows, 'row')} of {len(self.dataset):,} not reached, "
                "since the rows need more packs than was estimated. They come first in the next epoch. After the last "
                "epoch, train on loader.remaining_batches().",
                logging.WARNING,
            )

    def _summarise(self) -> None:
        if self._is_summary_due:
            self._stats.summarise()
            self._is_summary_due = False

    def _claim_ledger(self) -> None:
        """A second loader, such as one for validation, would erase the lines of the first."""
        if self._stats.folder is None:
            return
        key = self._stats.folder.resolve(), self._stats.ranks.rank
        other = _ledger_writers.get(key, self)
        if [each.name for each in other.dataset.components] != [each.name for each in self.dataset.components]:
            raise StreamError(
                f"A DataLoader of other data keeps its ledger in {self._stats.folder}. "
                "Give this one another output_dir, or close that one first."
            )
        _ledger_writers[key] = self


def _checked_ranks(rank: int, world_size: int, peers: int) -> Ranks:
    rank, world_size = _count("rank", rank, least=0), _count("world_size", world_size, least=1)
    peers = _count("peers", peers, least=1)
    if rank >= world_size:
        raise StreamError(f"rank cannot be {rank} with world_size={world_size}. Ranks count from 0.")
    if world_size % peers:
        raise StreamError(f"Groups of {peers} ranks share a batch, so world_size must be a multiple of that.")
    return Ranks.consecutive(rank, world_size, peers)


def _count(name: str, value: object, least: int) -> int:
    """As a plain int, which numpy's are not, so that the state stays JSON."""
    if not isinstance(value, Integral) or int(value) < least:
        raise StreamError(f"{name} cannot be {value!r}. It must be a whole number, {least} or more.")
    return int(value)
