"""The types that all planners have in common, and the two planners that need no row lengths.

Steps and micro-batches are numbered through the whole run, from 0.
"""

import enum
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from vlm_data_plugin.plan.cost import Length, Usage, bits_of, loaded_usage
from vlm_data_plugin.plan.moves import Moves, useful_moves
from vlm_data_plugin.plan.pack_schedule import Pace
from vlm_data_plugin.plan.packer import Window
from vlm_data_plugin.plan.regroup import largest_first
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Draw, LoadedBatch

Lengths = Mapping[Draw, Length]

_HOW_IT_BALANCES = {
    Moves.WITHIN_RANK: "ordering each rank's own micro-batches",
    Moves.MICRO_BATCHES: "moving whole micro-batches between ranks",
    Moves.ROWS: "regrouping single rows",
}


class Measuring(enum.Enum):
    """Which row lengths a planner needs."""

    NOTHING = enum.auto()
    OWN_ROWS = enum.auto()  # the exact lengths of this rank's rows
    WHOLE_STEPS = enum.auto()  # rough lengths of the rows of all ranks


class SortedWindow(NamedTuple):
    """The positions of the rows in a window of steps, in the order in which `group_by_length` put them."""

    first_step: int
    positions: Sequence[int]


class PlannerState(NamedTuple):
    """A planner's state, apart from the step number. Only planners look inside, and checkpoints store it.

    `windows` and `sorted_window` change during a run. The other fields are fixed when the run begins.

    Attributes:
        windows: The packing window of each data-parallel rank of a packed run, or the window of this rank alone.
        sorted_window: The current order of `group_by_length`. The order is stored because repairing a dataset changes
            lengths, and the same rows would then be sorted differently.
        packs_per_epoch: The packs of each rank in an epoch, or 0 if that number is not estimated or the run is not
            packed.
        pace: The upper bound on the packs that unmeasured rows need. With None, every pack is full.
        has_lost_position: Whether the run was once resumed in the middle of an epoch whose packs were not known.
        groups_keep_media: Whether `group_by_length` swaps a row only with rows that have the same kinds of media. It is
            None until `start_planning` sets it.
    """

    windows: Sequence[Window] = ()
    sorted_window: SortedWindow | None = None
    packs_per_epoch: int = 0
    pace: Pace | None = None
    has_lost_position: bool = False
    groups_keep_media: bool | None = None

    def own_share(self) -> Sequence[Window]:
        """Returns the part of a newly planned state that only this rank knows, which is its packing window."""
        return self.windows

    def with_shares(self, shares: Iterable[Sequence[Window]]) -> "PlannerState":
        """Returns the state of the whole run, given the `own_share` of each data-parallel rank."""
        return self._replace(windows=list(itertools.chain(*shares)))

    def to_json(self) -> dict[str, Any]:
        """Returns the state as a checkpoint stores it."""
        return self._asdict() | {
            "windows": [[window.next, list(window.waiting)] for window in self.windows],
            "sorted_window": self.sorted_window and self.sorted_window._asdict(),
            "pace": self.pace and list(self.pace),
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "PlannerState":
        """Returns the state that `to_json` stored."""
        return cls(**{name: content[name] for name in cls._fields})._replace(
            windows=[Window(first, tuple(waiting)) for first, waiting in content["windows"]],
            sorted_window=content["sorted_window"] and SortedWindow(**content["sorted_window"]),
            pace=content["pace"] and Pace(*map(float, content["pace"])),
        )


class MicroBatch(NamedTuple):
    """The rows that one rank passes to the collator together."""

    draws: Sequence[Draw]
    is_evaluation: bool = False
    # In a packed run, these two fields have the number of the pack and the measured length of each draw.
    sequences: Sequence[int] = ()
    lengths: Sequence[Length] = ()
    # In a balanced run, this field has the number of the step's micro-batch that each draw was sampled into.
    origins: Sequence[int] = ()


class Plan(NamedTuple):
    """The next micro-batches of one rank. They all belong to the same step."""

    batches: Sequence[MicroBatch]
    state: PlannerState  # the planner's state after these micro-batches
    digest: str = ""  # a hash of the part of the plan that must be the same on all ranks


@dataclass(frozen=True)
class Planner:
    """Plans the training of one rank by giving the ranks consecutive positions. The other planners extend this class.

    Attributes:
        dataset: Provides the number of rows, the seed, and facts about the collator. No row is read.
        rank_slice: The rank, among the data-parallel ranks, and its batch size.
        accumulation: The number of micro-batches in a step. The last step of an epoch may have fewer.
        moves: How far rows may move within a step.
        keeps_media: Whether a micro-batch may swap only with a micro-batch that has the same kinds of media.
        is_lock_step: Whether the ranks wait for each other in every micro-step, and not only at the end of a step.
    """

    measuring: ClassVar[Measuring] = Measuring.NOTHING
    substitutes: ClassVar[bool] = True  # whether an unusable row is replaced by another row

    dataset: LazyDataset
    rank_slice: RankSlice
    accumulation: int = 1
    moves: Moves = Moves.NONE
    keeps_media: bool = False
    is_lock_step: bool = field(default=False, kw_only=True)

    # Planning

    def plan(self, batch: int, state: PlannerState, lengths: Lengths) -> Plan:
        """Plans micro-batch number `batch`. Some planners plan all micro-batches of the step at once.

        Args:
            batch: The number of the micro-batch in the run.
            state: The planner's state before this micro-batch.
            lengths: The lengths of the rows that have been measured.

        Raises:
            KeyError: If `lengths` lacks a row. The same call can be made again when more rows are measured.
        """
        epoch, batch = divmod(batch, self.batches_per_epoch)
        positions = self.rank_slice.training_positions(batch, len(self.dataset))
        return Plan([MicroBatch([Draw(epoch, each) for each in positions])], state)

    def state_for(self, batch: int, state: PlannerState) -> PlannerState:
        """Returns the state from which `batch` is planned. The result is `state` unless epochs were skipped."""
        return state

    def rows_to_measure(self, batch: int, state: PlannerState) -> Iterator[Draw]:
        """Yields the rows whose lengths are needed for `batch` and later, in the order in which they are needed."""
        return iter(())

    def rows_in_reach(self, state: PlannerState) -> int:
        """Returns how many of `rows_to_measure` to send to the workers before the next micro-batch is planned."""
        return 0

    def reorder(self, loaded: list[LoadedBatch], step: int) -> list[LoadedBatch]:
        """Returns this rank's micro-batches of a step with the largest first, if the allowed moves make that useful.

        All ranks then run their largest micro-batches at the same time, and so wait less for each other.
        """
        if self.useful_moves is Moves.NONE or self.rank_slice.ranks == 1:
            return loaded
        # The last micro-batch of an epoch may be short, and stays last on all ranks.
        full = loaded[:-1] if self.ends_epoch(step) else loaded
        costs = [self.usage_of(each).padded for each in full]
        kinds = [bits_of(kind for row in each.outcomes for kind in row.kinds) * self.keeps_media for each in full]
        return [full[index] for index in largest_first(np.array(costs), np.array(kinds))] + loaded[len(full) :]

    def usage_of(self, loaded: LoadedBatch) -> Usage:
        """Returns the real and the padded tokens of a loaded micro-batch."""
        return loaded_usage(loaded.batch, loaded.outcomes, self.dataset.encoder.pads)

    @property
    def useful_moves(self) -> Moves:
        """The allowed moves that can save time with these ranks, this batch size and this accumulation."""
        return useful_moves(self.moves, self.rank_slice, self.accumulation)

    # The end of a run

    def rows_left(self, epochs: int, state: PlannerState) -> int:
        """Returns how many rows of the first `epochs` epochs no rank has reached.

        Call this method after the steps of those epochs are over. Only a packed run can have rows left.
        """
        return 0

    def ending_after(self, epochs: int) -> "Planner | None":
        """Returns a planner whose steps after `epochs` epochs take only the rows that are left.

        Returns None if this planner does not support such extra steps.
        """
        return None

    # Counting steps

    @property
    def batches_per_epoch(self) -> int:
        """The number of micro-batches that each rank has in an epoch."""
        return self.rank_slice.batch_count(len(self.dataset))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.batches_per_epoch / self.accumulation)

    def epoch_of(self, step: int) -> int:
        """Returns the epoch that contains `step`."""
        return step // self.steps_per_epoch

    def ends_epoch(self, step: int) -> bool:
        """Returns whether `step` is the last step of its epoch."""
        return (step + 1) % self.steps_per_epoch == 0

    def step_of(self, batch: int) -> int:
        """Returns the step that contains micro-batch number `batch`."""
        epoch, batch = divmod(batch, self.batches_per_epoch)
        return epoch * self.steps_per_epoch + batch // self.accumulation

    def batches_of(self, step: int) -> range:
        """Returns the numbers of the micro-batches of `step`."""
        epoch, step = divmod(step, self.steps_per_epoch)
        of_epoch = range(epoch * self.batches_per_epoch, (epoch + 1) * self.batches_per_epoch)
        return of_epoch[step * self.accumulation :][: self.accumulation]

    # For the log

    def describe_rows(self) -> str:
        """Returns a phrase for the log that says how many rows there are."""
        return f"{sum(self.dataset.sampler.rows_per_epoch):,} rows"

    def describe_moves(self) -> list[str]:
        """Returns a sentence for the log about each way in which rows move."""
        if self.useful_moves is Moves.NONE:
            return []
        among_like = ["Rows are swapped only with rows that have the same kinds of media."] * self.keeps_media
        return [f"Steps are balanced by {_HOW_IT_BALANCES[self.useful_moves]}.", *among_like]


class EvaluationPlanner(Planner):
    """Plans the batches that a single rank would make, and gives them to the ranks in turn.

    No row is repeated or replaced.
    """

    substitutes = False

    def plan(self, batch: int, state: PlannerState, lengths: Lengths) -> Plan:
        positions = self.rank_slice.evaluation_positions(batch, len(self.dataset))
        return Plan([MicroBatch([Draw(0, each) for each in positions], is_evaluation=True)], state)
