"""Which rows each step holds, and which of them each rank takes together.

Steps and batches are numbered through the whole run, from 0.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

from vlm_data_plugin.balancing.cost import Length, Usage, planned_usage, usage_of_step
from vlm_data_plugin.balancing.moves import Balancing, Moves
from vlm_data_plugin.balancing.regroup import largest_first, regroup_among_like, regroup_padded, regroup_unpadded
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Kind

STEPS_IN_WINDOW = 32  # of `group_by_length`. Checkpoints depend on it

T = TypeVar("T")
MicroBatch = Sequence[int]  # positions
Plan = list[list[MicroBatch]]  # of one step, by micro-step and then by rank
Lengths = Mapping[int, Length]  # by position

_WORDS = {
    Moves.WITHIN_RANK: "ordering each rank's own micro-batches",
    Moves.MICRO_BATCHES: "moving whole micro-batches between ranks",
    Moves.ROWS: "regrouping single rows",
}


class SortedWindow(NamedTuple):
    """The positions of a window of steps, in the order that `group_by_length` gave them."""

    first_step: int
    positions: Sequence[int]


@dataclass(frozen=True)
class StepPlanner:
    """Every plan is a pure function of the lengths that it is given, and has as many micro-batches as `as_sampled`.

    Rows leave their step only when they are grouped by length, and then stay in their window. An epoch's last
    micro-step is left as it is if it is short, since trainers gather figures row by row from all ranks.
    """

    dataset: LazyDataset
    rank_slice: RankSlice  # of any rank
    accumulation: int
    moves: Moves
    groups_by_length: bool = False
    keeps_media: bool = False  # see `Balancing`
    groups_keep_media: bool = False  # the same for `group_by_length`. It bears on the order, so a resume keeps it

    @classmethod
    def of(
        cls, dataset: LazyDataset, rank_slice: RankSlice, accumulation: int, balancing: Balancing, balance: str
    ) -> "StepPlanner":
        """Returns the planner for what a trainer allows, under that value of the option `balance`."""
        keeps_media = balancing.keeps_media and rank_slice.ranks > 1
        moves, groups_by_length = balancing.moves(balance), balancing.groups_by_length
        return cls(dataset, rank_slice, accumulation, moves, groups_by_length, keeps_media, keeps_media)

    @property
    def useful_moves(self) -> Moves:
        """As much of `moves` as can gain anything on this layout of ranks, batch size and accumulation."""
        ranks, is_packed = self.rank_slice.ranks, self.dataset.encoder.pack_length
        if (
            self.moves is Moves.ROWS
            and not is_packed
            and min(self.rank_slice.batch_size, ranks * self.accumulation) > 1
        ):
            return Moves.ROWS
        if min(ranks, self.accumulation) == 1:
            return Moves.NONE
        return min(self.moves, Moves.WITHIN_RANK if is_packed else Moves.MICRO_BATCHES)

    @property
    def needs_lengths(self) -> bool:
        """Whether rows have to be measured ahead. A rank can put its own micro-batches in order once it has them."""
        return self.groups_by_length or self.useful_moves >= Moves.MICRO_BATCHES

    @property
    def description(self) -> str:
        """For the log. It is empty if nothing moves."""
        sentences = [f"Rows are grouped by length within {STEPS_IN_WINDOW} steps."] if self.groups_by_length else []
        if self.useful_moves is not Moves.NONE:
            sentences.append(f"Steps are balanced by {_WORDS[self.useful_moves]}.")
            if self.keeps_media:
                sentences.append("Rows change places only with rows that have the same kinds of media.")
        return " ".join(sentences)

    def epoch_of(self, step: int) -> int:
        return step // self._steps_per_epoch

    def step_of(self, batch: int) -> int:
        epoch, batch = divmod(batch, self._batches_per_epoch)
        return epoch * self._steps_per_epoch + batch // self.accumulation

    def batches_of(self, step: int) -> range:
        epoch, step = divmod(step, self._steps_per_epoch)
        epoch_batches = range(epoch * self._batches_per_epoch, (epoch + 1) * self._batches_per_epoch)
        return epoch_batches[step * self.accumulation :][: self.accumulation]

    def as_sampled(self, step: int) -> Plan:
        """With nothing moved."""
        slices = [replace(self.rank_slice, rank=rank) for rank in range(self.rank_slice.ranks)]
        return [
            [each.training_positions(batch % self._batches_per_epoch, len(self.dataset)) for each in slices]
            for batch in self.batches_of(step)
        ]

    def positions_of(self, step: int) -> range:
        """As sampled."""
        last_rank = replace(self.rank_slice, rank=self.rank_slice.ranks - 1)
        last_batch = self.batches_of(step)[-1] % self._batches_per_epoch
        start = step % self._steps_per_epoch * self._global_batch
        return range(start, last_rank.training_positions(last_batch, len(self.dataset)).stop)

    def window_of(self, step: int) -> range:
        """The steps whose lengths its plan depends on. They are all full, or it is alone."""
        epoch_start = self.epoch_of(step) * self._steps_per_epoch
        full_steps = range(epoch_start, epoch_start + len(self.dataset) // self._global_batch)
        if not self.groups_by_length or step not in full_steps:
            return range(step, step + 1)
        return full_steps[(step - epoch_start) // STEPS_IN_WINDOW * STEPS_IN_WINDOW :][:STEPS_IN_WINDOW]

    def sort(self, window: range, lengths: Lengths) -> SortedWindow:
        """Rows of like length share a step. The steps are shuffled, or lengths would fall again and again."""
        positions = range(self.positions_of(window[0]).start, self.positions_of(window[-1]).stop)
        if len(window) == 1:
            return SortedWindow(window.start, positions)
        by_length = largest_first(
            positions,
            cost=lambda position: lengths[position].tokens,
            kind=lambda position: self.groups_keep_media and lengths[position].kinds,
        )
        steps = _cut(by_length, self._global_batch)
        key = derive_key(self.dataset.sampler.seed, "group_by_length", window.start)
        shuffled = (steps[permute(place, len(steps), key)] for place in range(len(steps)))
        return SortedWindow(window.start, list(itertools.chain(*shuffled)))

    def plan(self, step: int, window: SortedWindow, lengths: Lengths) -> Plan:
        first = self.positions_of(window.first_step).start
        given: Plan = [
            [[window.positions[position - first] for position in batch] for batch in abreast]
            for abreast in self.as_sampled(step)
        ]
        full = [abreast for abreast in given if len(abreast[0]) == self.rank_slice.batch_size]
        return self._arranged(full, lengths) + given[len(full) :] if full else given

    def usage(self, plan: Plan, lengths: Lengths) -> Usage:
        ranks = zip(*plan, strict=True)
        return usage_of_step([[self._usage(batch, lengths) for batch in batches] for batches in ranks])

    def kinds_to_keep(self, rows: Iterable[frozenset[Kind]]) -> frozenset[Kind]:
        """Returns what a micro-batch must share with another to take its place, given the kinds in each of its rows."""
        return frozenset(itertools.chain(*rows) if self.keeps_media else ())

    def _arranged(self, given: Plan, lengths: Lengths) -> Plan:
        def cost(batch: MicroBatch) -> int:
            return self._usage(batch, lengths).padded

        kind = partial(self._kinds_in, lengths=lengths)
        moves = self.useful_moves
        if moves is Moves.NONE:
            return given
        if moves is Moves.WITHIN_RANK:
            ranks = [largest_first(batches, cost, kind) for batches in zip(*given, strict=True)]
            return [list(abreast) for abreast in zip(*ranks, strict=True)]
        batches = list(itertools.chain(*given))
        if moves is Moves.ROWS and self.keeps_media:
            batches = self._with_media_spread(batches, lengths)
        candidates = [batches]
        if moves is Moves.ROWS:
            regrouped = self._regrouped(batches, lengths)
            if max(map(cost, regrouped)) <= max(map(cost, batches)):
                candidates.insert(0, regrouped)
        ranks_abreast = self.rank_slice.ranks
        plans = [_cut(largest_first(candidate, cost, kind), ranks_abreast) for candidate in candidates]
        return min(plans, key=lambda plan: self.usage(plan, lengths).padded)

    def _with_media_spread(self, batches: list[MicroBatch], lengths: Lengths) -> list[MicroBatch]:
        """Returns the rows dealt out evenly by their kinds of media, if that makes all ranks call the same encoders.

        Batches whose ranks already call the same encoders are returned unchanged.
        """

        def ranks_agree(candidate: Sequence[MicroBatch]) -> bool:
            kinds = [self._kinds_in(batch, lengths) for batch in candidate]
            return all(len(set(abreast)) == 1 for abreast in _cut(kinds, self.rank_slice.ranks))

        by_kind = sorted(itertools.chain(*batches), key=lambda position: sorted(lengths[position].kinds))
        dealt: list[MicroBatch] = [by_kind[first :: len(batches)] for first in range(len(batches))]
        return dealt if not ranks_agree(batches) and ranks_agree(dealt) else batches

    def _regrouped(self, batches: Sequence[MicroBatch], lengths: Lengths) -> list[MicroBatch]:
        encoder, size = self.dataset.encoder, self.rank_slice.batch_size
        positions = sorted(itertools.chain(*batches), key=lambda position: -lengths[position].most)
        longest_first = [lengths[position] for position in positions]
        groups: Sequence[Sequence[int]]
        keeps_sizes = encoder.takes_pairs  # whose trainers gather a figure for each pair from all ranks
        if self.keeps_media and any(length.kinds for length in longest_first):
            given = [[lengths[position] for position in batch] for batch in batches]
            groups = regroup_among_like(longest_first, given, encoder.pads)
        elif not encoder.pads:
            groups = regroup_unpadded(longest_first, size, keeps_sizes)
        elif keeps_sizes:
            groups = _cut(range(len(positions)), size)
        else:
            cap = size * max(length.least for length in longest_first)
            groups = regroup_padded(longest_first, size, self.rank_slice.ranks, cap)
        # The shortest comes first, since that is the row to which a collator adds its dummy media.
        return [[positions[place] for place in reversed(group)] for group in groups]

    def _kinds_in(self, batch: MicroBatch, lengths: Lengths) -> frozenset[Kind]:
        return self.kinds_to_keep(lengths[position].kinds for position in batch)

    def _usage(self, batch: MicroBatch, lengths: Lengths) -> Usage:
        return planned_usage([lengths[position] for position in batch], self.dataset.encoder.pads)

    @property
    def _global_batch(self) -> int:
        return self.rank_slice.batch_size * self.rank_slice.ranks * self.accumulation

    @property
    def _batches_per_epoch(self) -> int:
        return self.rank_slice.batch_count(len(self.dataset))

    @property
    def _steps_per_epoch(self) -> int:
        return math.ceil(self._batches_per_epoch / self.accumulation)


def _cut(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]
