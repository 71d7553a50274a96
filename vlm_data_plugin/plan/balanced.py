"""The planner that rearranges the rows of each step by their lengths, to reduce padding and waiting between ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash

from vlm_data_plugin.plan.cost import Integers, LengthTable, Usage, cost_of_step, padded_tokens
from vlm_data_plugin.plan.moves import Moves
from vlm_data_plugin.plan.planner import Lengths, Measuring, MicroBatch, Plan, Planner, PlannerState, SortedWindow
from vlm_data_plugin.plan.regroup import deal, largest_first, regroup_padded, regroup_unpadded
from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.types import Draw

STEPS_IN_WINDOW = 32  # the steps that `group_by_length` sorts together; checkpoints depend on this number

LookUp = Callable[[Sequence[int]], LengthTable]  # returns the lengths at these positions, or raises KeyError


class Arrangement(NamedTuple):
    """The micro-batches of all ranks in one step. They are numbered by micro-step and then by rank.

    Attributes:
        rows: Each row's index in the step as it was sampled. The rows of a micro-batch are collated in this order.
        numbers: The number of the micro-batch of each of `rows`.
    """

    rows: Integers
    numbers: Integers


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
        epoch = self.epoch_of(step)
        return self.plan_step(step, state, lambda rows: LengthTable.of(lengths[Draw(epoch, each)] for each in rows))

    def plan_step(self, step: int, state: PlannerState, look_up: LookUp) -> Plan:
        """Acts like `plan`, with lengths that are already in tables."""
        window, epoch = self.window_of(step), self.epoch_of(step)
        in_order = state.sorted_window
        if in_order is None or in_order.first_step != window.start:
            in_order = self.sort(window, look_up)
        positions = self.rows_of(step, in_order)
        rows, numbers = self.arrange(step, look_up(positions))
        origins, batches = self.as_sampled(step).numbers, []
        is_own = numbers % self.rank_slice.ranks == self.rank_slice.rank
        own_rows, micro_steps = rows[is_own], numbers[is_own] // self.rank_slice.ranks
        for micro_step in range(len(self.batches_of(step))):
            chosen = own_rows[micro_steps == micro_step]
            draws = [Draw(epoch, positions[row]) for row in chosen.tolist()]
            batches.append(MicroBatch(draws, origins=origins[chosen].tolist()))
        digest = xxhash.xxh3_64_hexdigest(np.stack([as_array(positions)[rows], numbers]).tobytes())
        return Plan(batches, state._replace(sorted_window=in_order if len(window) > 1 else None), digest)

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
        rows, size, ranks = np.arange(len(self.positions_of(step))), self.rank_slice.batch_size, self.rank_slice.ranks
        full = self._in_full_micro_steps(len(rows))
        short_size = max((len(rows) - full) // ranks, 1)
        return Arrangement(rows, np.where(rows < full, rows // size, full // size + (rows - full) // short_size))

    def positions_of(self, step: int) -> range:
        """Returns the positions that are sampled for the step."""
        last_rank = replace(self.rank_slice, rank=self.rank_slice.ranks - 1)
        last_batch = self.batches_of(step)[-1] % self.batches_per_epoch
        start = step % self.steps_per_epoch * self.global_batch
        return range(start, last_rank.training_positions(last_batch, len(self.dataset)).stop)

    def window_of(self, step: int) -> range:
        """Returns the steps whose row lengths are needed to plan `step`.

        The window is `step` alone if rows are not grouped by length, or if the step has less than a full global batch.
        """
        epoch_start = self.epoch_of(step) * self.steps_per_epoch
        full_steps = range(epoch_start, epoch_start + len(self.dataset) // self.global_batch)
        if not self.groups_by_length or step not in full_steps:
            return range(step, step + 1)
        window = full_steps[(step - epoch_start) // STEPS_IN_WINDOW * STEPS_IN_WINDOW :][:STEPS_IN_WINDOW]
        if self.rank_slice.full_step:
            in_round = self._steps_of_round(step)
            window = range(max(window.start, in_round.start), min(window.stop, in_round.stop))
            return window if step in window else range(step, step + 1)
        epoch, position = divmod(self.dataset.sampler.stage.start, len(self.dataset))
        first_step = epoch * self.steps_per_epoch + position // self.global_batch  # where the mixture last changed
        return range(max(window.start, first_step), window.stop) if step >= first_step else window

    def _steps_of_round(self, step: int) -> range:
        """Returns the full steps that hold only rows of the round in which `step` begins.

        Epochs of full steps do not end with their rounds. Sorting across rounds would put two copies of a row into one
        micro-batch, and could move a row of the last round beyond the end of the run.
        """
        sampler, size = self.dataset.sampler, self.global_batch
        number = sampler.round_at(step * size - sampler.stage.start)
        first, end = (sampler.stage.start + sampler.start_of_round(each) for each in (number, number + 1))
        return range(math.ceil(first / size), end // size)

    def positions_in(self, window: range) -> range:
        """Returns the positions that are sampled for the steps of a window."""
        return range(self.positions_of(window[0]).start, self.positions_of(window[-1]).stop)

    def sort(self, window: range, look_up: LookUp) -> SortedWindow:
        """Returns the window's positions in an order that puts rows of similar length into the same step.

        The steps are then shuffled. Otherwise the lengths would fall from long to short in every window.
        """
        positions = self.positions_in(window)
        if len(window) == 1:
            return SortedWindow(window.start, positions)
        lengths = look_up(positions)
        steps = largest_first(lengths.tokens, lengths.kinds * self.groups_keep_media).reshape(len(window), -1)
        key = derive_key(self.dataset.sampler.seed, "group_by_length", window.start)
        shuffled = steps[[permute(index, len(steps), key) for index in range(len(steps))]]
        return SortedWindow(window.start, (positions.start + shuffled.flatten()).tolist())

    def rows_of(self, step: int, window: SortedWindow) -> Sequence[int]:
        """Returns the positions of the rows that the step trains on."""
        first, own = self.positions_of(window.first_step).start, self.positions_of(step)
        return window.positions[own.start - first : own.stop - first]

    def arrange(self, step: int, lengths: LengthTable) -> Arrangement:
        """Returns the step with as little padding and waiting as `moves` allows. `lengths` is for its `rows_of`."""
        given, full = self.as_sampled(step), self._in_full_micro_steps(len(lengths))
        if not full or self.useful_moves is Moves.NONE:
            return given
        rows, numbers = self._arranged(Arrangement(given.rows[:full], given.numbers[:full]), lengths[:full])
        return Arrangement(np.append(rows, given.rows[full:]), np.append(numbers, given.numbers[full:]))

    def usage(self, arrangement: Arrangement, lengths: LengthTable) -> Usage:
        """Returns the real and the padded tokens of a step with this arrangement."""
        return Usage(int(lengths.tokens.sum()), cost_of_step(self._costs(arrangement, lengths), self.is_lock_step))

    def _arranged(self, given: Arrangement, lengths: LengthTable) -> Arrangement:
        """Returns the full micro-steps `given` in the cheapest arrangement that is found within the allowed moves."""
        candidates = [given]
        if self.useful_moves is Moves.ROWS:
            spread = self._with_media_spread(given, lengths) if self.keeps_media else given
            largest = self._costs(spread, lengths).max()
            regrouped = self._regrouped(spread, lengths)
            candidates = [each for each in regrouped if self._costs(each, lengths).max() <= largest] + [spread]

        def cost(arrangement: Arrangement) -> tuple[int, int]:
            costs = self._costs(arrangement, lengths)
            return cost_of_step(costs, self.is_lock_step), cost_of_step(costs, not self.is_lock_step)

        # Dealing can lose to the sampled order by chance, so that order stays a candidate.
        return min([*(self._reordered(each, lengths) for each in candidates), candidates[-1]], key=cost)

    def _reordered(self, arrangement: Arrangement, lengths: LengthTable) -> Arrangement:
        """Moves whole micro-batches so that similar ones run at the same time, and the ranks get similar totals."""
        costs, kinds = self._costs(arrangement, lengths), self._kinds(arrangement, lengths)
        if self.useful_moves is Moves.WITHIN_RANK:
            numbers = np.arange(costs.size).reshape(costs.shape)
            order = np.take_along_axis(numbers, np.stack(list(map(largest_first, costs.T, kinds.T)), axis=1), axis=0)
        else:
            order = largest_first(costs.flatten(), kinds.flatten()).reshape(costs.shape)
            order = np.take_along_axis(order, deal(costs.flatten()[order], kinds), axis=1)
        return arrangement._replace(numbers=np.argsort(order.flatten())[arrangement.numbers])

    def _with_media_spread(self, given: Arrangement, lengths: LengthTable) -> Arrangement:
        """Spreads the rows evenly over the micro-batches by their kinds of media.

        The aim is that all ranks call the same vision and audio encoders in each micro-step. `given` is returned
        unchanged if the ranks already do so, or if spreading the rows does not achieve that.
        """

        def ranks_agree(arrangement: Arrangement) -> bool:
            kinds = self._kinds(arrangement, lengths)
            return bool((kinds == kinds[:, :1]).all())

        batches = len(lengths) // self.rank_slice.batch_size
        dealt = Arrangement(np.argsort(lengths.kinds, kind="stable"), given.rows % batches)
        return dealt if not ranks_agree(given) and ranks_agree(dealt) else given

    def _regrouped(self, given: Arrangement, lengths: LengthTable) -> list[Arrangement]:
        """Returns ways to put the same rows into new micro-batches, which suit the collator."""
        encoder, size = self.dataset.encoder, self.rank_slice.batch_size
        rows = np.argsort(-lengths.most, kind="stable")
        longest_first, kinds = lengths[rows], lengths.kinds * self.keeps_media
        keeps_sizes = encoder.sequences_per_row > 1 or bool(kinds.any())
        if not encoder.pads:
            openings = np.zeros((kinds.max() + 1, len(rows) // size), np.int64)
            np.add.at(openings, (kinds[given.rows], given.numbers), 1)
            if not keeps_sizes and lengths.least.all():
                openings[:] = len(rows)
            ways = [regroup_unpadded(longest_first, kinds[rows], openings)]
        elif keeps_sizes:  # each row takes the place of a row with the same kinds of media
            numbers = np.empty_like(rows)
            numbers[np.argsort(kinds[rows], kind="stable")] = given.numbers[
                np.lexsort((given.numbers, kinds[given.rows]))
            ]
            ways = [numbers]
        else:
            ways = regroup_padded(longest_first, size, self.rank_slice.ranks)
        # The shortest row comes first, because a collator adds its dummy media to the first row.
        return [Arrangement(rows[::-1], numbers[::-1]) for numbers in ways]

    def _costs(self, arrangement: Arrangement, lengths: LengthTable) -> Integers:
        """Returns the padded tokens of each micro-batch, by micro-step and then by rank."""
        numbers = np.empty_like(arrangement.numbers)
        numbers[arrangement.rows] = arrangement.numbers
        return padded_tokens(lengths, numbers, self.dataset.encoder.pads).reshape(-1, self.rank_slice.ranks)

    def _kinds(self, arrangement: Arrangement, lengths: LengthTable) -> Integers:
        """Returns the kinds of media that each micro-batch must keep, in the same shape as `_costs`."""
        kinds = np.zeros(arrangement.numbers.max() + 1, np.int64)
        if self.keeps_media:
            np.bitwise_or.at(kinds, arrangement.numbers, lengths.kinds[arrangement.rows])
        return kinds.reshape(-1, self.rank_slice.ranks)

    def _in_full_micro_steps(self, rows: int) -> int:
        return rows - rows % (self.rank_slice.batch_size * self.rank_slice.ranks)

    @property
    def global_batch(self) -> int:
        """The number of rows in a full step, on all ranks together."""
        return self.rank_slice.batch_size * self.rank_slice.ranks * self.accumulation


def as_array(positions: Sequence[int]) -> Integers:
    """Returns the positions as an array. NumPy would convert a range one item at a time."""
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else np.array(positions, np.int64)
