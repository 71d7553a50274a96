"""What all planners have in common, and the two planners that need no lengths.

Steps and micro-batches are numbered through the whole run, from 0.
"""

import enum
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from vlm_data_plugin.plan.cost import Length, Usage, loaded_usage
from vlm_data_plugin.plan.moves import Moves, useful_moves
from vlm_data_plugin.plan.pack_schedule import Pace
from vlm_data_plugin.plan.packer import Window
from vlm_data_plugin.plan.regroup import largest_first
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Draw, Kind, LoadedBatch

Lengths = Mapping[Draw, Length]

_HOW_IT_BALANCES = {
    Moves.WITHIN_RANK: "ordering each rank's own micro-batches",
    Moves.MICRO_BATCHES: "moving whole micro-batches between ranks",
    Moves.ROWS: "regrouping single rows",
}


class Measuring(enum.Enum):
    """Which lengths a planner needs."""

    NOTHING = enum.auto()
    OWN_ROWS = enum.auto()  # the exact lengths of this rank's rows
    WHOLE_STEPS = enum.auto()  # rough lengths of the rows of all ranks


class SortedWindow(NamedTuple):
    """The positions of a window of steps, in the order that `group_by_length` gave them."""

    first_step: int
    positions: Sequence[int]


class Position(NamedTuple):
    """Where a planner stands, beyond the number of the step. Only planners look inside, and checkpoints store it."""

    windows: Sequence[Window] = ()  # of each data-parallel rank of a packed run, or of this rank alone
    sorted_window: SortedWindow | None = None  # a repair changes lengths, and so would sort these rows otherwise
    # The rest is fixed when a run begins.
    packs_per_epoch: int = 0
    pace: Pace | None = None  # None keeps every pack full
    has_lost_position: bool = False  # whether the run once resumed inside an epoch whose packs were not known
    groups_keep_media: bool | None = None  # whether `group_by_length` moves a row only among rows with like media

    def own_share(self) -> Sequence[Window]:
        """Returns the part of a new position that the other ranks do not know."""
        return self.windows

    def with_shares(self, shares: Iterable[Sequence[Window]]) -> "Position":
        """Returns the position of the whole run, given the `own_share` of each data-parallel rank."""
        return self._replace(windows=list(itertools.chain(*shares)))

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {
            "windows": [[window.next, list(window.waiting)] for window in self.windows],
            "sorted_window": self.sorted_window and self.sorted_window._asdict(),
            "pace": self.pace and list(self.pace),
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Position":
        return cls(**{name: content[name] for name in cls._fields})._replace(
            windows=[Window(first, tuple(waiting)) for first, waiting in content["windows"]],
            sorted_window=content["sorted_window"] and SortedWindow(**content["sorted_window"]),
            pace=content["pace"] and Pace(*map(float, content["pace"])),
        )


class MicroBatch(NamedTuple):
    """The rows that one rank gives to the collator together."""

    draws: Sequence[Draw]
    is_evaluation: bool = False
    # Where several rows are joined into one sequence, these have the sequence and the measured length of each draw.
    sequences: Sequence[int] = ()
    lengths: Sequence[Length] = ()


class Plan(NamedTuple):
    """The next micro-batches of one rank. They are all of one step."""

    batches: Sequence[MicroBatch]
    position: Position  # after those micro-batches
    digest: str = ""  # of whatever all ranks must have planned alike


@dataclass(frozen=True)
class Planner:
    """Plans the training of one rank by dealing out consecutive positions. The other planners build on this class.

    Attributes:
        dataset: Gives the number of rows, the seed, and facts about the collator. No row is read.
        rank_slice: The rank, among the data-parallel ranks, and its batch size.
        accumulation: The micro-batches of a step. The last step of an epoch may have fewer.
        moves: How far rows may move within a step.
        keeps_media: Whether a micro-batch may change places only with one that has the same kinds of media.
    """

    measuring: ClassVar[Measuring] = Measuring.NOTHING
    substitutes: ClassVar[bool] = True  # whether another row takes the place of an unusable row

    dataset: LazyDataset
    rank_slice: RankSlice
    accumulation: int = 1
    moves: Moves = Moves.NONE
    keeps_media: bool = False

    # Planning

    def plan(self, batch: int, position: Position, lengths: Lengths) -> Plan:
        """Returns micro-batch number `batch`, and maybe the later micro-batches of its step.

        Raises:
            KeyError: If `lengths` lacks a row. The same call can be made again when more rows are measured.
        """
        epoch, batch = divmod(batch, self.batches_per_epoch)
        positions = self.rank_slice.training_positions(batch, len(self.dataset))
        return Plan([MicroBatch([Draw(epoch, each) for each in positions])], position)

    def position_for(self, batch: int, position: Position) -> Position:
        """Returns the position from which `batch` is planned. It differs from `position` if epochs were passed over."""
        return position

    def rows_to_measure(self, batch: int, position: Position) -> Iterator[Draw]:
        """Yields the rows whose lengths are needed from `batch` on, in the order in which they are needed."""
        return iter(())

    def rows_in_reach(self, position: Position) -> int:
        """Returns how many of `rows_to_measure` should be measured before the next micro-batch is planned."""
        return 0

    def reorder(self, loaded: list[LoadedBatch], step: int) -> list[LoadedBatch]:
        """Returns this rank's micro-batches with the largest first, so that all ranks take their largest together."""
        if self.useful_moves is Moves.NONE or self.rank_slice.ranks == 1:
            return loaded
        full = loaded[:-1] if self.ends_epoch(step) else loaded  # the last may be short, and stays last on all ranks
        in_order = largest_first(
            full,
            cost=lambda each: self.usage_of(each)[::-1],
            kind=lambda each: self.kinds_to_keep(outcome.kinds for outcome in each.outcomes),
        )
        return in_order + loaded[len(full) :]

    def usage_of(self, loaded: LoadedBatch) -> Usage:
        return loaded_usage(loaded.batch, loaded.outcomes, self.dataset.encoder.pads)

    def kinds_to_keep(self, rows: Iterable[frozenset[Kind]]) -> frozenset[Kind]:
        """Returns what a micro-batch must share with another to take its place, given the kinds in each of its rows."""
        return frozenset(itertools.chain(*rows) if self.keeps_media else ())

    @property
    def useful_moves(self) -> Moves:
        return useful_moves(self.moves, self.rank_slice, self.accumulation)

    # The end of a run

    def rows_left(self, epochs: int, position: Position) -> int:
        """Returns how many rows of the first `epochs` no rank has reached, once the steps of those epochs are over."""
        return 0

    def ending_after(self, epochs: int) -> "Planner | None":
        """Returns a planner whose steps after that many epochs take only the rows that are left, or None."""
        return None

    # Counting steps

    @property
    def batches_per_epoch(self) -> int:
        return self.rank_slice.batch_count(len(self.dataset))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.batches_per_epoch / self.accumulation)

    def epoch_of(self, step: int) -> int:
        return step // self.steps_per_epoch

    def ends_epoch(self, step: int) -> bool:
        return (step + 1) % self.steps_per_epoch == 0

    def step_of(self, batch: int) -> int:
        epoch, batch = divmod(batch, self.batches_per_epoch)
        return epoch * self.steps_per_epoch + batch // self.accumulation

    def batches_of(self, step: int) -> range:
        epoch, step = divmod(step, self.steps_per_epoch)
        of_epoch = range(epoch * self.batches_per_epoch, (epoch + 1) * self.batches_per_epoch)
        return of_epoch[step * self.accumulation :][: self.accumulation]

    # For the log

    def describe_rows(self) -> str:
        return f"{len(self.dataset):,} rows"

    def describe_moves(self) -> list[str]:
        """Returns a sentence for each way in which rows move."""
        if self.useful_moves is Moves.NONE:
            return []
        among_like = ["Rows change places only with rows that have the same kinds of media."] * self.keeps_media
        return [f"Steps are balanced by {_HOW_IT_BALANCES[self.useful_moves]}.", *among_like]


class EvaluationPlanner(Planner):
    """Plans the batches that a single rank would make, and deals them out. No row is repeated or replaced."""

    substitutes = False

    def plan(self, batch: int, position: Position, lengths: Lengths) -> Plan:
        positions = self.rank_slice.evaluation_positions(batch, len(self.dataset))
        return Plan([MicroBatch([Draw(0, each) for each in positions], is_evaluation=True)], position)
