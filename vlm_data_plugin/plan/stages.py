"""Relates the steps of a run to its stream of rows, so that the mixture can change at a step.

A trainer needs epochs of equal length, and derives its position from its step count. After a change, the stream has a
known number of rows left: the rest of the current round, and a whole round for each later epoch. The epochs are then
given the one length with which the trainer's last step takes the last of those rows.

A trainer that needs full steps gets epochs that are rounded up to whole steps. The rounds then run across the ends of
those epochs.
"""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.plan.choice import Survey, estimate_schedule
from vlm_data_plugin.plan.packed import packed_positions
from vlm_data_plugin.plan.packer import Window
from vlm_data_plugin.plan.planner import PlannerState
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.cursor import Cursor
from vlm_data_plugin.sampling.mixture import MixtureSampler, Stage, Turn
from vlm_data_plugin.sampling.phases import Counts
from vlm_data_plugin.sampling.rank_slice import RankSlice


class Reach(NamedTuple):
    """How far a run has come in the stream of its stage.

    Attributes:
        place: The first place that no rank has reached.
        untrained: The earlier places whose rows have yet to train, because they wait for a pack or a sorted step.
    """

    place: int
    untrained: Sequence[int] = ()


class Standing(NamedTuple):
    """Where each source of a stage stands at a step."""

    cursors: list[Cursor]
    round: int
    taken: Counts  # the rows that each source has given in that round
    is_scheduled: bool  # whether `mix_schedule` has decided the shares


@dataclass(frozen=True)
class Grid:
    """How a trainer divides its epochs into steps.

    Attributes:
        rank_slice: The rank and its batch size.
        accumulation: The number of micro-batches in a step.
        epochs: The epochs of the run. It is None if the run is counted in steps, and infinite if it is unknown.
        span: The number of the trainer's steps that train on the rows of each step. Only GRPO and GKD have more than 1.
        ends_with_rows: Whether the run ends with the last row of its last round, and not with its last epoch.
    """

    rank_slice: RankSlice
    accumulation: int
    epochs: float | None
    span: int = 1
    ends_with_rows: bool = False

    @property
    def known_epochs(self) -> float:
        """The epochs of the run, or 0 if the run does not end after a known number of epochs."""
        return self.epochs if self.epochs and self.epochs < math.inf else 0

    @property
    def global_batch(self) -> int:
        return self.rank_slice.batch_size * self.rank_slice.ranks * self.accumulation

    def steps_in(self, length: int) -> int:
        """Returns the steps of an epoch that has `length` rows and is not packed."""
        return max(math.ceil(self.rank_slice.batch_count(length) / self.accumulation), 1)

    def positions_before(self, step: int, length: int) -> int:
        """Returns the positions of all epochs before `step`, if each epoch has `length` rows and is not packed."""
        epoch, step = divmod(step, self.steps_in(length))
        return epoch * length + step * self.global_batch

    def steps_of_run(self, dataset: LazyDataset, steps_per_epoch: int) -> int:
        """Returns the number of steps in the whole run, which must have `known_epochs`."""
        if not self.ends_with_rows or dataset.encoder.pack_length:
            return math.ceil(self.known_epochs * steps_per_epoch)
        stage = dataset.sampler.stage
        return math.ceil((stage.start + self.rows_left(stage)) / self.global_batch)

    def scheduled(self, dataset: LazyDataset, step: int = 0) -> LazyDataset:
        """Returns the dataset with epochs that suit the trainer, and with its option `mix_schedule` in effect.

        The dataset's stage must begin at `step`.

        Raises:
            StreamError: If the schedule does not suit the datasets, or the run is packed.
        """
        stage = dataset.sampler.stage
        if not dataset.encoder.pack_length:
            stage = stage._replace(length=self.rank_slice.rounded_up(stage.length, self.rank_slice.ranks))
        turns = [
            Turn(at, list(shares), self.positions_before(max(at, step), stage.length) - stage.start)
            for at, shares in schedule_from(dataset.config.mix_schedule, step)
        ]
        if turns and dataset.encoder.pack_length:
            raise StreamError(
                "mix_schedule cannot be used with packing, because the rows of a later step are not known in advance. "
                "To change the shares of a packed run, edit them in your config and resume from a checkpoint."
            )
        if turns and self.span > 1:
            raise StreamError(
                "mix_schedule cannot be used if one generation batch serves several steps. To change the shares, edit "
                "them in your config and resume from a checkpoint."
            )
        for turn in turns:
            _require_shares(turn, dataset)
        return dataset.in_stage(stage._replace(turns=turns)) if turns or stage.length != len(dataset) else dataset

    def reach(self, stage: Stage, step: int, steps_per_epoch: int, state: PlannerState) -> Reach:
        """Returns how far all ranks have come after `step` steps, with the planner's state after those steps."""
        epoch, in_epoch = divmod(step, steps_per_epoch or self.steps_in(stage.length))
        end = epoch * stage.length + (0 if state.packs_per_epoch else in_epoch * self.global_batch)
        untrained: list[int] = []
        if state.windows:
            end, untrained = self._reach_of_windows(state.windows, stage.length)
        elif state.sorted_window:
            first_step, positions = state.sorted_window
            later = positions[(step - first_step) * self.global_batch :]
            untrained = sorted(epoch * stage.length + position for position in later)
            end += len(untrained)
        return Reach(max(end - stage.start, 0), [index - stage.start for index in untrained])

    def standing(self, sampler: MixtureSampler, reach: Reach) -> Standing:
        """Returns where each source stands. A run that has finished its last round is still in that round."""
        stage = sampler.stage
        number = sampler.round_at(reach.place - len(reach.untrained))
        if self.known_epochs:
            number = max(min(number, math.ceil(self.known_epochs) - 1), stage.round)
        drawn, before = sampler.counts_before(reach.place), sampler.counts_before(sampler.start_of_round(number))
        untrained: list[list[int]] = [[] for _ in drawn]
        for source, draws in map(sampler.draw_at, reach.untrained):
            untrained[source].append(draws)
        taken = tuple(
            max(stage.taken[source] * (number == stage.round) + draws - before[source] - len(untrained[source]), 0)
            for source, draws in enumerate(drawn)
        )
        cursors = list(map(Cursor.after, stage.cursors, drawn, untrained))
        return Standing(cursors, number, taken, any(turn.place < reach.place for turn in stage.turns))

    def rows_left(self, stage: Stage) -> int:
        """Returns the rows from the start of `stage` to the end of the run, which must have `known_epochs`."""
        rest, whole = (sum(map(sum, phases)) for phases in (stage.rest, stage.phases))
        return rest + math.ceil((self.known_epochs - stage.round - 1) * whole)

    def beginning_at(
        self, step: int, dataset: LazyDataset, survey_of: Callable[[LazyDataset], Survey]
    ) -> tuple[LazyDataset, PlannerState]:
        """Returns the dataset with epochs in which its stage begins at `step`, and the planner's state at that step.

        `survey_of` returns the means to estimate the packs of a dataset. Only a packed run uses it.
        """
        stage = dataset.sampler.stage._replace(epochs=self.known_epochs)
        if dataset.encoder.pack_length:
            return self._packed_from(step, dataset, stage, survey_of)
        length = stage.length
        if self.known_epochs:
            length = _epoch_length(step, self.global_batch, self.rows_left(stage), self.known_epochs)
        length = self.rank_slice.rounded_up(length, self.rank_slice.ranks)
        stage = stage._replace(length=length, start=self.positions_before(step, length))
        return self.scheduled(dataset.in_stage(stage), step), PlannerState()

    def _packed_from(
        self, step: int, dataset: LazyDataset, stage: Stage, survey_of: Callable[[LazyDataset], Survey]
    ) -> tuple[LazyDataset, PlannerState]:
        """Chooses the packs of an epoch as `beginning_at` chooses its rows, and spreads the rows over the packs."""
        epochs, ranks = self.known_epochs, self.rank_slice.ranks
        rows, per_step = self.rows_left(stage) if epochs else stage.length, self.global_batch // ranks
        upcoming = dataset.in_stage(stage._replace(length=rows))
        survey = survey_of(upcoming)._replace(epochs=1 if epochs else self.epochs)
        schedule, _ = estimate_schedule(upcoming, self.rank_slice, survey)
        packs, length = schedule.packs, stage.length
        if epochs:
            packs = self.rank_slice.rounded_up(_epoch_length(step, per_step, schedule.packs, epochs))
            length = max(math.ceil(rows * packs / _held_from(step, per_step, packs, epochs)), ranks)
            start = math.ceil(epochs * length) - rows
        else:  # let the current round end with the current epoch, if it can
            epoch = step // math.ceil(packs / per_step)
            start = epoch * length + min(max(length - sum(map(sum, stage.rest)), 0), length - 1)
        start = max(start, 0)
        epoch, position = divmod(start, length)
        own = [packed_positions(length, rank, ranks) for rank in range(ranks)]
        windows = [Window(epoch * len(each) + bisect.bisect_left(each, position)) for each in own]
        dataset = self.scheduled(dataset.in_stage(stage._replace(length=length, start=start)), step)
        return dataset, PlannerState(windows, packs_per_epoch=packs, pace=schedule.pace)

    def _reach_of_windows(self, windows: Sequence[Window], length: int) -> tuple[int, list[int]]:
        """Returns the end of what the fastest rank has reached, and the earlier positions that are in no pack yet."""
        ranks = min(len(windows), length)

        def index_of(rank: int, row: int) -> int:
            own = packed_positions(length, rank, len(windows))
            return row // len(own) * length + own[row % len(own)]

        end = max(index_of(rank, windows[rank].next - 1) for rank in range(ranks)) + 1
        untrained = []
        for rank, window in enumerate(windows[:ranks]):
            untrained += [index_of(rank, row) for row in window.waiting]
            row = window.next
            while index_of(rank, row) < end:
                untrained.append(index_of(rank, row))
                row += 1
        return end, sorted(untrained)


def schedule_from(schedule: Mapping[int, Sequence[float]], step: int) -> list[tuple[int, list[float]]]:
    """Returns the entries of a `mix_schedule` that matter from `step` on: the entry in effect, and later entries."""
    entries = sorted((at, list(shares)) for at, shares in schedule.items())
    return entries[max(sum(at <= step for at, _ in entries) - 1, 0) :]


def rows_to_come(sampler: MixtureSampler, reach: Reach, rows: int) -> Counts:
    """Returns how many of the next `rows` rows each source gives."""
    untrained = Counter(sampler.draw_at(place)[0] for place in reach.untrained[:rows])
    first, last = (sampler.counts_before(reach.place + each) for each in (0, rows - untrained.total()))
    return tuple(stop - start + untrained[source] for source, (start, stop) in enumerate(zip(first, last, strict=True)))


def _require_shares(turn: Turn, dataset: LazyDataset) -> None:
    names = [component.name for component in dataset.components]
    if len(turn.shares) != len(names):
        raise StreamError(
            f"At step {turn.step:,}, mix_schedule has {len(turn.shares)} shares for {len(names)} datasets. "
            f"Give one for each of {', '.join(names)}."
        )
    for name, share, cursor in zip(names, turn.shares, dataset.sampler.stage.cursors, strict=True):
        if share and not cursor.rows:
            raise StreamError(
                f"At step {turn.step:,}, mix_schedule has a share for {name}, which has no rows. Set it to 0."
            )


def _epoch_length(step: int, per_step: int, needed: int, epochs: float) -> int:
    """Returns the shortest epoch with which the steps from `step` to the end of the run hold `needed` rows or packs."""
    lengths = range(1, math.ceil(((step + 2) * per_step + needed) / min(epochs, 1)))
    return lengths[bisect.bisect_left(lengths, needed, key=lambda length: _held_from(step, per_step, length, epochs))]


def _held_from(step: int, per_step: int, length: int, epochs: float) -> int:
    """Returns the rows or packs that the steps from `step` to the end of the run hold, if an epoch has `length`."""
    steps_per_epoch = math.ceil(length / per_step)

    def held_before(step: int) -> int:
        return step // steps_per_epoch * length + step % steps_per_epoch * per_step

    return held_before(math.ceil(epochs * steps_per_epoch)) - held_before(step)
