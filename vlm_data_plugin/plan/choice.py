"""Chooses the planner of a training run, and lists the settings that determine which rows each step has."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import astuple, replace
from typing import Any, NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.plan.balanced import BalancedPlanner
from vlm_data_plugin.plan.cost import Length
from vlm_data_plugin.plan.moves import Balancing, Moves, useful_moves
from vlm_data_plugin.plan.pack_estimate import PackEstimate, affordable, estimate_packs, sample_positions, schedule_for
from vlm_data_plugin.plan.pack_schedule import PackSchedule
from vlm_data_plugin.plan.packed import PackedPlanner, packed_positions
from vlm_data_plugin.plan.planner import Lengths, Planner, PlannerState
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.rank_slice import RankSlice
from vlm_data_plugin.types import Draw, Outcome

Order = dict[str, Any]


class Survey(NamedTuple):
    """What a new packed run needs in order to estimate the number of packs in an epoch.

    Attributes:
        measure: Measures the rows at the given positions of the first epoch, and yields their outcomes.
        epochs: The epochs of the run, or None if the run is counted in steps.
        gather: Takes this rank's estimate, and returns the estimates of all data-parallel ranks. If it is None, this
            process measures the rows of all ranks.
    """

    measure: Callable[[Sequence[int]], Generator[Outcome, None, None]]
    epochs: float | None = math.inf
    gather: Callable[[PackEstimate], Sequence[PackEstimate]] | None = None


class Start(NamedTuple):
    """A planner, the state that it starts from, and any row lengths that were measured to set it up."""

    planner: Planner
    state: PlannerState
    lengths: Lengths


def start_planning(
    dataset: LazyDataset,
    rank_slice: RankSlice,
    accumulation: int,
    balancing: Balancing,
    survey: Survey,
    state: PlannerState = PlannerState(),  # noqa: B008
    step: int = 0,
) -> Start:
    """Returns the planner for one rank of a training run, with its starting state.

    Args:
        dataset: The training rows.
        rank_slice: The rank and its batch size.
        accumulation: The number of micro-batches in a step.
        balancing: How the trainer allows rows to move.
        survey: Estimates the packs of an epoch. Only a packed run whose `state` has no `packs_per_epoch` uses it.
        state: The stored state of a resumed run.
        step: The number of steps that a resumed run has finished.
    """
    moves, keeps_media = balancing.moves(dataset.config.balance), balancing.keeps_media and rank_slice.ranks > 1
    if state.groups_keep_media is None:
        state = state._replace(groups_keep_media=keeps_media)
    shared, is_lock_step = (dataset, rank_slice, accumulation), balancing.is_lock_step

    pack_length = dataset.encoder.pack_length
    if pack_length:
        is_new = not state.packs_per_epoch
        schedule = PackSchedule(state.packs_per_epoch, rank_slice.batch_size, state.pace)
        lengths: Lengths = {}
        if is_new:
            schedule, lengths = estimate_schedule(dataset, rank_slice, survey)
        moves = min(moves, Moves.WITHIN_RANK)  # packs are already full, so moving them between ranks gains nothing
        planner = PackedPlanner(
            *shared, moves, keeps_media, schedule=schedule, pack_length=pack_length, is_lock_step=is_lock_step
        )
        is_lost = state.has_lost_position or (is_new and step % planner.steps_per_epoch > 0)
        state = state._replace(packs_per_epoch=schedule.packs, pace=schedule.pace, has_lost_position=is_lost)
        return Start(planner, state, lengths)
    if balancing.groups_by_length or useful_moves(moves, rank_slice, accumulation) >= Moves.MICRO_BATCHES:
        groups = balancing.groups_by_length, bool(state.groups_keep_media)
        return Start(BalancedPlanner(*shared, moves, keeps_media, *groups, is_lock_step=is_lock_step), state, {})
    return Start(Planner(*shared, moves, keeps_media, is_lock_step=is_lock_step), state, {})


def require_one_batch(dataset: LazyDataset, rank_slice: RankSlice) -> None:
    """Raises StreamError if an epoch would have no batch."""
    if not dataset.encoder.pack_length and not rank_slice.batch_count(len(dataset)):
        raise StreamError(
            f"{len(dataset):,} rows do not fill one batch of {rank_slice.batch_size} on each of {rank_slice.ranks} "
            "rank(s). Turn off drop_last (a Trainer's dataloader_drop_last), or lower the batch size."
        )


def describe_order(dataset: LazyDataset, rank_slice: RankSlice, accumulation: int, balancing: Balancing) -> Order:
    """Returns the settings that determine which rows each step has, in the form that a checkpoint stores."""
    sampler, pack_length = dataset.sampler, dataset.encoder.pack_length
    return {
        "seed": int(sampler.seed),
        "shuffle": sampler.shuffle,
        "global_batch": rank_slice.batch_size * accumulation * rank_slice.ranks,
        "data": [component.source.fingerprint for component in dataset.components],
        "selection": [list(astuple(component.subset)) for component in dataset.components],
        "mixing": [list(phase) for phase in sampler.stage.phases],
        "stage": sampler.stage.to_json(),
        "pack_length": pack_length,
        "packing_ranks": rank_slice.ranks if pack_length else None,
        "group_by_length": balancing.groups_by_length,
    }


def describe_change(key: str, before: Any, now: Any) -> str:
    """Returns a clause for an error message that says how one key of `describe_order` has changed."""
    if key == "group_by_length":
        return f"group_by_length has been turned {'on' if now else 'off'}"
    if key == "packing_ranks":
        return f"a packed run needs the same number of data-parallel ranks, which was {before} and is now {now}"
    name = "the global batch (batch size x accumulation x ranks)" if key == "global_batch" else key.replace("_", " ")
    return f"{name} was {before} and is now {now}"


def estimate_schedule(
    dataset: LazyDataset, rank_slice: RankSlice, survey: Survey
) -> tuple[PackSchedule, dict[Draw, Length]]:
    """Returns the pack schedule, and the lengths of this rank's rows that were measured for the estimate."""
    estimates, lengths = [], {}
    for rank in [rank_slice.rank] if survey.gather else range(rank_slice.ranks):
        positions = packed_positions(len(dataset), rank, rank_slice.ranks)
        with closing(survey.measure(sample_positions(dataset.sampler, positions))) as outcomes:
            sample = affordable(outcomes)
        estimates.append(estimate_packs(dataset, positions, sample))
        if rank == rank_slice.rank:
            lengths = {Draw(0, outcome.position): Length.of(outcome, dataset.encoder) for outcome in sample}
    of_all_ranks = survey.gather(estimates[0]) if survey.gather else estimates
    schedule = schedule_for(of_all_ranks, dataset.sampler, rank_slice.batch_size, survey.epochs)
    return replace(schedule, packs=rank_slice.rounded_up(schedule.packs)), lengths
