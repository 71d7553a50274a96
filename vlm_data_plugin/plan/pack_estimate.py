"""How many packs an epoch needs, from a sample of each rank's rows.

It is a two-phase sample. About a thousand rows are measured, and many more are looked up in the index, whose record
sizes tell how far the measured ones were from typical. Only its result is stored, so it may change between versions.
"""

import bisect
import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_data_plugin.plan.pack_schedule import Pace, PackSchedule
from vlm_data_plugin.plan.packer import pack_shares
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.sampling.mixture import MixtureSampler
from vlm_data_plugin.sampling.permutation import derive_key, permute
from vlm_data_plugin.sources.files import record_sizes
from vlm_data_plugin.types import Outcome

_MEASURED_ROWS = 1024
_COST_OF_DECODING = 16  # in measured rows, for one that has video or sound
_SIZED_ROWS = 8192
_FEWEST_TO_FIT = 24  # measured rows, for a line from sizes to lengths
_RISK = 0.004  # that an epoch is too short for some rank, if errors were normal

Floats = NDArray[np.float64]


class PackEstimate(NamedTuple):
    """What one rank's rows of the first epoch make. All but `rows` is counted in packs."""

    rows: int
    packs: float
    error: float  # the standard error of `packs`, which is 0 if every row was measured
    deviation: float  # the standard deviation of one row
    longest: float  # of one row
    waste: float  # the room that no row could fill


def sample_positions(sampler: MixtureSampler, positions: range, count: int = _MEASURED_ROWS) -> Sequence[int]:
    """A random sample, as is each start of it. After a shuffle that is the first rows, which are needed anyway."""
    if sampler.shuffle and len(sampler.phases) == 1:
        return positions[:count]
    key, rows = derive_key(sampler.seed, "packing"), len(positions)
    return [positions[permute(row, rows, key)] for row in range(min(count, rows))]


def affordable(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """As many of those of `sample_positions` as there is time for before step 1."""
    sample, cost = [], 0
    for outcome in outcomes:
        sample.append(outcome)
        cost += _COST_OF_DECODING if outcome.kinds - {"image"} else 1
        if cost >= _MEASURED_ROWS:
            break
    return sample


def estimate_packs(dataset: LazyDataset, positions: range, sample: Sequence[Outcome]) -> PackEstimate:
    """For the rank that has these `positions`. `sample` has the outcomes of the first of their `sample_positions`."""
    capacity = dataset.encoder.pack_length
    assert capacity
    rows, measured = len(positions), len(sample)
    lengths = np.array([outcome.tokens for outcome in sample])
    in_order = np.argsort([outcome.position for outcome in sample])  # as the run will pack them
    shares = np.empty(measured)
    shares[in_order] = pack_shares(lengths[in_order].tolist(), capacity)
    predicted = shares
    if measured < rows:
        if _look_sorted(lengths[in_order]):  # then a row has only its like to share a pack with, unlike in the sample
            shares = np.maximum(shares, (lengths > 0) / (capacity // lengths.clip(min=1)))
        predicted = _predict(shares, *_look_up(dataset, sample_positions(dataset.sampler, positions, _SIZED_ROWS)))
    residuals = shares - predicted[:measured]
    variance = residuals.var() * (1 / measured - 1 / rows) + predicted.var() * (1 / len(predicted) - 1 / rows)
    return PackEstimate(
        rows=rows,
        packs=float(rows * (predicted.mean() + residuals.mean())),
        error=rows * math.sqrt(variance),
        deviation=math.sqrt(residuals.var() + predicted.var()),
        longest=float(max(shares.max(), predicted.max())),
        waste=max(float(shares.sum() - lengths.sum() / capacity), 0) * rows / measured,
    )


def schedule_for(
    estimates: Sequence[PackEstimate], sampler: MixtureSampler, batch_size: int, epochs: float | None
) -> PackSchedule:
    """From the estimate of each data-parallel rank. `epochs` is None for a run that is counted in steps."""
    if epochs is None:
        needs, is_exact = [each.packs for each in estimates], not any(each.error for each in estimates)
        return PackSchedule(_whole(max(needs) if is_exact else fmean(needs)), batch_size)
    bound = _upper_bound([(each.packs, each.error) for each in estimates])
    if epochs > 1:
        later = fmean(each.packs for each in estimates), _error_in_later_epochs(estimates, sampler)
        bound = max(bound, _upper_bound([later] * len(estimates)))
    packs = min(bound, max(each.rows for each in estimates))
    return PackSchedule(packs, batch_size, _pace_for(estimates, sampler))


def _upper_bound(needs: Sequence[tuple[float, float]]) -> int:
    """The fewest packs that are all but sure to do for every rank, given each one's need and its standard error."""

    def is_enough(packs: int) -> bool:
        return sum(1 - NormalDist(need, error).cdf(packs) for need, error in needs if error) <= _RISK

    least = _whole(max(need for need, _ in needs))
    candidates = range(least, least + math.ceil(10 * max(error for _, error in needs)))
    return least + bisect.bisect_left(candidates, True, key=is_enough)


def _pace_for(estimates: Sequence[PackEstimate], sampler: MixtureSampler) -> Pace:
    """It can be generous. That adds no packs, and only moves their empty room towards the end of the epoch."""
    margin = NormalDist().inv_cdf(1 - _RISK / len(estimates))  # in standard errors
    per_row = max((each.packs + margin * each.error) / each.rows for each in estimates)
    if not _is_evenly_shuffled(sampler):  # the longest rows may all come last
        per_row = max(per_row, *(each.longest for each in estimates))
    return Pace(per_row, scatter=2 * margin * max(each.deviation for each in estimates))


def _error_in_later_epochs(estimates: Sequence[PackEstimate], sampler: MixtureSampler) -> float:
    """How far a rank's packs may then be from the mean of the estimates, as a standard error."""
    ranks = len(estimates)
    variance = fmean(each.error**2 for each in estimates) / ranks
    of_a_draw = fmean(each.rows * each.deviation**2 for each in estimates)
    if sampler.rows_per_epoch != list(map(len, sampler.subsets)):  # each epoch has other rows
        variance += of_a_draw * (1 + 1 / ranks)
    elif sampler.shuffle:  # the same rows are dealt out anew
        variance += of_a_draw * (1 - 1 / ranks)
    if sampler.shuffle:  # in another order, rows leave other gaps
        variance += fmean(each.waste for each in estimates) / 4
    return math.sqrt(variance)


def _is_evenly_shuffled(sampler: MixtureSampler) -> bool:
    """Whether the end of an epoch is like its start."""
    return sampler.shuffle and len(sampler.phases) == 1 and not any(each.blocks_at_once for each in sampler.subsets)


def _look_sorted(lengths: NDArray[np.int64]) -> bool:
    """Whether neighbours are far more alike than they would be in a random order."""
    usable = lengths[lengths > 0]
    return len(usable) > 1 and bool(np.median(abs(np.diff(usable))) < np.median(abs(usable - np.median(usable))) / 10)


def _look_up(dataset: LazyDataset, positions: Sequence[int]) -> tuple[NDArray[np.int64], Floats]:
    """The component of each position in the first epoch, and the bytes of its record."""
    components, records = np.array([dataset.sampler.row_at(0, position) for position in positions]).T
    sizes = np.zeros(len(positions))
    for number, component in enumerate(dataset.components):
        is_own = components == number
        sizes[is_own] = record_sizes(component.source, records[is_own].tolist())
    return components, sizes


def _predict(shares: Floats, components: NDArray[np.int64], sizes: Floats) -> Floats:
    """The share of a pack for every row, by a line through those of the first rows. Small components share a line."""
    measured = np.bincount(components[: len(shares)], minlength=components.max() + 1)
    groups = np.where(measured[components] >= _FEWEST_TO_FIT, components, -1)
    predicted = np.full(len(sizes), shares.max())  # for a group of which no row was measured
    for group in np.unique(groups[: len(shares)]):
        rows = np.flatnonzero(groups == group)
        known = rows[rows < len(shares)]
        can_fit = len(known) >= _FEWEST_TO_FIT and np.ptp(sizes[known]) > 0
        line = np.polyfit(sizes[known], shares[known], deg=1 if can_fit else 0)
        predicted[rows] = np.polyval(line, sizes[rows])
    return predicted.clip(0, 1)


def _whole(packs: float) -> int:
    """Rounded up, but not for the dust of adding shares."""
    return max(math.ceil(round(packs, 6)), 1)
