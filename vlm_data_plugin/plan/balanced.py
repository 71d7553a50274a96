"""The planner that rearranges the rows of each step by their lengths, to reduce padding and waiting between ranks."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import xxhash

from vlm_data_plugin.plan.cost import Length, Usage, planned_usage, usage_of_step
from vlm_data_plugin.plan.moves import Moves
from vlm_data_plugin.plan.planner import Lengths, Measuring, MicroBatch, Plan, Planner, PlannerState, SortedWindow
from vlm_data_plugin.plan.regroup import largest_first, regroup_among_like, regroup_padded, regroup_unpadded
from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.types import Draw, Kind

STEPS_IN_WINDOW = 32  # the steps that `group_by_length` sorts together; checkpoints depend on this number

T = TypeVar("T")
Positions = Sequence[int]  # the positions of the rows of one micro-batch
Arrangement = list[list[Positions]]  # the micro-batches of one step, by micro-step and then by rank
StepLengths = Mapping[int, Length]  # the length of each row, by its position in the epoch


@dataclass(frozen=True)
class BalancedPlanner(Planner):
    """Plans a step for all ranks at once, and returns this rank's part. The number of micro-batches never changes.

    Rows leave their step only when they are grouped by length, and then they stay within their window of steps. If the
    last micro-step of an epoch is short, it is not rearranged, because trainers gather per-row values from all ranks.

    Attributes:
        groups_by_length: Whether the rows of each window of steps are sorted by length, as `group_by_length` asks.
        groups_keep_media: Whether that sorting swaps a row only with rows that have the same kinds of media. Unlike
            `keeps_media`, this flag affects which rows a step has, so a resumed run keeps the stored value.
    """

    measuring = Measuring.WHOLE_STEPS

    groups_by_length: bool = False
    groups_keep_media: bool = False

    def plan(self, batch: int, state: PlannerState, lengths: Lengths) -> Plan:
        step = self.step_of(batch)
        window, epoch, in_order = self.window_of(step), self.epoch_of(step), state.sorted_window
        if in_order is None or in_order.first_step != window.start:
            in_order = self.sort(window, {draw.position: lengths[draw] for draw in self.draws_of(window)})
        first, own = self.positions_of(window.start).start, self.positions_of(step)
        of_step = {
            each: lengths[Draw(epoch, each)] for each in in_order.positions[own.start - first : own.stop - first]
        }
        arranged = self.arrange(step, in_order, of_step)
        return Plan(
            [MicroBatch([Draw(epoch, each) for each in micro_step[self.rank_slice.rank]]) for micro_step in arranged],
            state._replace(sorted_window=in_order if len(window) > 1 else None),
            xxhash.xxh3_64_hexdigest(repr(arranged).encode()),
        )

    def rows_to_measure(self, batch: int, state: PlannerState) -> Iterator[Draw]:
        return self.draws_of(self.window_of(self.step_of(batch)))

    def describe_moves(self) -> list[str]:
        grouping = [f"Rows are grouped by length within {STEPS_IN_WINDOW} steps."] * self.groups_by_length
        return grouping + super().describe_moves()

    def draws_of(self, steps: range) -> Iterator[Draw]:
        """Yields the rows that are sampled for these steps."""
        return (Draw(self.epoch_of(step), position) for step in steps for position in self.positions_of(step))

    def as_sampled(self, step: int) -> Arrangement:
        """Returns the micro-batches of all ranks in the step, before any row is moved."""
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
        """Returns the steps whose row lengths are needed to plan `step`.

        The window is `step` alone if rows are not grouped by length, or if the step has less than a full global batch.
        """
        epoch_start = self.epoch_of(step) * self.steps_per_epoch
        full_steps = range(epoch_start, epoch_start + len(self.dataset) // self._global_batch)
        if not self.groups_by_length or step not in full_steps:
            return range(step, step + 1)
        return full_steps[(step - epoch_start) // STEPS_IN_WINDOW * STEPS_IN_WINDOW :][:STEPS_IN_WINDOW]

    def sort(self, window: range, lengths: StepLengths) -> SortedWindow:
        """Returns the window's positions in an order that puts rows of similar length into the same step.

        The steps are then shuffled. Otherwise the lengths would fall from long to short in every window.
        """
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
        shuffled = (steps[permute(index, len(steps), key)] for index in range(len(steps)))
        return SortedWindow(window.start, list(itertools.chain(*shuffled)))

    def arrange(self, step: int, window: SortedWindow, lengths: StepLengths) -> Arrangement:
        """Returns the micro-batches of all ranks in the step, with as little padding and waiting as `moves` allows."""
        first = self.positions_of(window.first_step).start
        given: Arrangement = [
            [[window.positions[position - first] for position in batch] for batch in micro_step]
            for micro_step in self.as_sampled(step)
        ]
        full = [micro_step for micro_step in given if len(micro_step[0]) == self.rank_slice.batch_size]
        return self._arranged(full, lengths) + given[len(full) :] if full else given

    def usage(self, plan: Arrangement, lengths: StepLengths) -> Usage:
        """Returns the real and the padded tokens of a step with this arrangement."""
        ranks = zip(*plan, strict=True)
        return usage_of_step([[self._usage(batch, lengths) for batch in batches] for batches in ranks])

    def _arranged(self, given: Arrangement, lengths: StepLengths) -> Arrangement:
        """Returns the full micro-steps `given` in the cheapest arrangement that is found within the allowed moves."""

        def cost(batch: Positions) -> int:
            return self._usage(batch, lengths).padded

        kind = partial(self._kinds_in, lengths=lengths)
        moves = self.useful_moves
        if moves is Moves.NONE:
            return given
        if moves is Moves.WITHIN_RANK:
            ranks = [largest_first(batches, cost, kind) for batches in zip(*given, strict=True)]
            return [list(micro_step) for micro_step in zip(*ranks, strict=True)]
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
        """Spreads the rows evenly over the micro-batches by their kinds of media.

        The aim is that all ranks call the same vision and audio encoders in each micro-step. `batches` is returned
        unchanged if the ranks already do so, or if spreading the rows does not achieve that.
        """

        def ranks_agree(candidate: Sequence[Positions]) -> bool:
            kinds = [self._kinds_in(batch, lengths) for batch in candidate]
            return all(len(set(micro_step)) == 1 for micro_step in _cut(kinds, self.rank_slice.ranks))

        by_kind = sorted(itertools.chain(*batches), key=lambda position: sorted(lengths[position].kinds))
        dealt: list[Positions] = [by_kind[first :: len(batches)] for first in range(len(batches))]
        return dealt if not ranks_agree(batches) and ranks_agree(dealt) else batches

    def _regrouped(self, batches: Sequence[Positions], lengths: StepLengths) -> list[Positions]:
        """Returns the same rows in new micro-batches, using the `regroup` function that suits the collator."""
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
        # The shortest row comes first, because a collator adds its dummy media to the first row.
        return [[positions[index] for index in reversed(group)] for group in groups]

    def _kinds_in(self, batch: Positions, lengths: StepLengths) -> frozenset[Kind]:
        return self.kinds_to_keep(lengths[position].kinds for position in batch)

    def _usage(self, batch: Positions, lengths: StepLengths) -> Usage:
        return planned_usage([lengths[position] for position in batch], self.dataset.encoder.pads)

    @property
    def _global_batch(self) -> int:
        return self.rank_slice.batch_size * self.rank_slice.ranks * self.accumulation


def _cut(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]
