"""The planner that rearranges the rows of each step by their lengths, so that ranks pad little and wait little."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import xxhash

from vlm_data_plugin.plan.cost import Length, Usage, planned_usage, usage_of_step
from vlm_data_plugin.plan.moves import Moves
from vlm_data_plugin.plan.planner import Lengths, Measuring, MicroBatch, Plan, Planner, Position, SortedWindow
from vlm_data_plugin.plan.regroup import largest_first, regroup_among_like, regroup_padded, regroup_unpadded
from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.types import Draw, Kind

STEPS_IN_WINDOW = 32  # of `group_by_length`. Checkpoints depend on it

T = TypeVar("T")
Positions = Sequence[int]  # of one micro-batch
Arrangement = list[list[Positions]]  # of one step, by micro-step and then by rank
StepLengths = Mapping[int, Length]  # by position


@dataclass(frozen=True)
class BalancedPlanner(Planner):
    """Plans a step for all ranks at once, and gives this rank its part. The number of micro-batches never changes.

    Rows leave their step only when they are grouped by length, and then stay in their window of steps. An epoch's last
    micro-step is left as it is if it is short, since trainers gather figures row by row from all ranks.
    """

    measuring = Measuring.WHOLE_STEPS

    groups_by_length: bool = False
    groups_keep_media: bool = False  # as `keeps_media`, but it bears on the order, so a resumed run keeps it

    def plan(self, batch: int, position: Position, lengths: Lengths) -> Plan:
        step = self.step_of(batch)
        window, epoch, in_order = self.window_of(step), self.epoch_of(step), position.sorted_window
        if in_order is None or in_order.first_step != window.start:
            in_order = self.sort(window, {draw.position: lengths[draw] for draw in self.draws_of(window)})
        first, own = self.positions_of(window.start).start, self.positions_of(step)
        of_step = {
            each: lengths[Draw(epoch, each)] for each in in_order.positions[own.start - first : own.stop - first]
        }
        arranged = self.arrange(step, in_order, of_step)
        return Plan(
            [MicroBatch([Draw(epoch, each) for each in abreast[self.rank_slice.rank]]) for abreast in arranged],
            position._replace(sorted_window=in_order if len(window) > 1 else None),
            xxhash.xxh3_64_hexdigest(repr(arranged).encode()),
        )

    def rows_to_measure(self, batch: int, position: Position) -> Iterator[Draw]:
        return self.draws_of(self.window_of(self.step_of(batch)))

    def describe_moves(self) -> list[str]:
        grouping = [f"Rows are grouped by length within {STEPS_IN_WINDOW} steps."] * self.groups_by_length
        return grouping + super().describe_moves()

    def draws_of(self, steps: range) -> Iterator[Draw]:
        """Yields the rows that are sampled for these steps."""
        return (Draw(self.epoch_of(step), position) for step in steps for position in self.positions_of(step))

    def as_sampled(self, step: int) -> Arrangement:
        """Returns the step with nothing moved."""
        slices = [replace(self.rank_slice, rank=rank) for rank in range(self.rank_slice.ranks)]
        return [
            [each.training_positions(batch % self.batches_per_epoch, len(self.dataset)) for each in slices]
            for batch in self.batches_of(step)
        ]

    def positions_of(self, step: int) -> range:
        """Returns the positions that are sampled for the step."""
        last_rank = replace(self.rank_slice, rank=self.rank_slice.ranks - 1)
        last_batch = self.batches_of(step)[-1] % self.batches_per_epoch
        start = step % self.steps_per_epoch * self._global_batch
        return range(start, last_rank.training_positions(last_batch, len(self.dataset)).stop)

    def window_of(self, step: int) -> range:
        """Returns the steps whose lengths the plan of `step` depends on. A step that is not full is alone."""
        epoch_start = self.epoch_of(step) * self.steps_per_epoch
        full_steps = range(epoch_start, epoch_start + len(self.dataset) // self._global_batch)
        if not self.groups_by_length or step not in full_steps:
            return range(step, step + 1)
        return full_steps[(step - epoch_start) // STEPS_IN_WINDOW * STEPS_IN_WINDOW :][:STEPS_IN_WINDOW]

    def sort(self, window: range, lengths: StepLengths) -> SortedWindow:
        """Puts rows of like length into one step. The steps are shuffled, or lengths would fall again and again."""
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

    def arrange(self, step: int, window: SortedWindow, lengths: StepLengths) -> Arrangement:
        """Returns the rows of every rank in the step, with the least padding and waiting that the moves allow."""
        first = self.positions_of(window.first_step).start
        given: Arrangement = [
            [[window.positions[position - first] for position in batch] for batch in abreast]
            for abreast in self.as_sampled(step)
        ]
        full = [abreast for abreast in given if len(abreast[0]) == self.rank_slice.batch_size]
        return self._arranged(full, lengths) + given[len(full) :] if full else given

    def usage(self, plan: Arrangement, lengths: StepLengths) -> Usage:
        ranks = zip(*plan, strict=True)
        return usage_of_step([[self._usage(batch, lengths) for batch in batches] for batches in ranks])

    def _arranged(self, given: Arrangement, lengths: StepLengths) -> Arrangement:
        def cost(batch: Positions) -> int:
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

    def _with_media_spread(self, batches: list[Positions], lengths: StepLengths) -> list[Positions]:
        """Returns the rows dealt out evenly by their kinds of media, if that makes all ranks call the same encoders.

        Batches whose ranks already call the same encoders are returned unchanged.
        """

        def ranks_agree(candidate: Sequence[Positions]) -> bool:
            kinds = [self._kinds_in(batch, lengths) for batch in candidate]
            return all(len(set(abreast)) == 1 for abreast in _cut(kinds, self.rank_slice.ranks))

        by_kind = sorted(itertools.chain(*batches), key=lambda position: sorted(lengths[position].kinds))
        dealt: list[Positions] = [by_kind[first :: len(batches)] for first in range(len(batches))]
        return dealt if not ranks_agree(batches) and ranks_agree(dealt) else batches

    def _regrouped(self, batches: Sequence[Positions], lengths: StepLengths) -> list[Positions]:
        encoder, size = self.dataset.encoder, self.rank_slice.batch_size
        positions = sorted(itertools.chain(*batches), key=lambda position: -lengths[position].most)
        longest_first = [lengths[position] for position in positions]
        groups: Sequence[Sequence[int]]
        keeps_sizes = encoder.sequences_per_row > 1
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

    def _kinds_in(self, batch: Positions, lengths: StepLengths) -> frozenset[Kind]:
        return self.kinds_to_keep(lengths[position].kinds for position in batch)

    def _usage(self, batch: Positions, lengths: StepLengths) -> Usage:
        return planned_usage([lengths[position] for position in batch], self.dataset.encoder.pads)

    @property
    def _global_batch(self) -> int:
        return self.rank_slice.batch_size * self.rank_slice.ranks * self.accumulation


def _cut(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]
