"""Estimates how many packs an epoch needs, from a sample of each rank's rows.

The sample has two phases. About a thousand rows are measured. For many more rows, only the record size is read from the
index, and those sizes show how far the measured rows were from typical. A checkpoint stores only the result of the
estimate, so the method may change between versions.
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
_COST_OF_DECODING = 16  # a row with video or audio counts as this many measured rows
_SIZED_ROWS = 8192  # the rows whose record sizes are read from the index
_FEWEST_TO_FIT = 24  # the fewest measured rows for fitting a line from record sizes to lengths
_RISK = 0.004  # the accepted chance that an epoch has too few packs for some rank, if errors are normal

Floats = NDArray[np.float64]


class PackEstimate(NamedTuple):
    """The packs that one rank's rows of the first epoch need. Every field except `rows` is counted in packs."""

    rows: int
    packs: float
    error: float  # the standard error of `packs`, which is 0 if every row was measured
    deviation: float  # the standard deviation of one row's share of a pack
    longest: float  # the largest share of a pack that one row takes
    waste: float  # the total space in the packs that no row could fill


def sample_positions(sampler: MixtureSampler, positions: range, count: int = _MEASURED_ROWS) -> Sequence[int]:
    """Returns a random sample of up to `count` of `positions`. Every prefix of the result is also a random sample.

    If the epoch is shuffled as a whole, the sample is the first positions, whose rows have to be measured anyway.
    """
    if sampler.shuffle and sampler.has_constant_shares:
        return positions[:count]
    key, rows = derive_key(sampler.seed, "packing"), len(positions)
    return [positions[permute(row, rows, key)] for row in range(min(count, rows))]


def affordable(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Returns as many of the first `outcomes` as there is time to measure before the first step.

    `outcomes` should lazily measure the rows of `sample_positions`.
    """
    sample, cost = [], 0
    for outcome in outcomes:
        sample.append(outcome)
        cost += _COST_OF_DECODING if outcome.kinds - {"image"} else 1
        if cost >= _MEASURED_ROWS:
            break
    return sample


def estimate_packs(dataset: LazyDataset, positions: range, sample: Sequence[Outcome]) -> PackEstimate:
    """Estimates the packs that one rank needs in the first epoch.

    Args:
        dataset: The training rows. The dataset's encoder must have a `pack_length`.
        positions: All of the rank's positions in an epoch.
        sample: The outcomes of a prefix of `sample_positions` for those positions.
    """
    capacity = dataset.encoder.pack_length
    assert capacity
    rows, measured = len(positions), len(sample)
    lengths = np.array(list(map(dataset.encoder.tokens_in_pack, sample)))
    in_order = np.argsort([outcome.position for outcome in sample])  # the order in which the run packs them
    shares = np.empty(measured)
    shares[in_order] = pack_shares(lengths[in_order].tolist(), capacity)
    predicted = shares
    if measured < rows:
        # In sorted data, a row can share a pack only with rows of similar length, unlike in the sample.
        if _look_sorted(lengths[in_order]):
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
    """Returns the pack schedule that all ranks follow.

    A run that is counted in steps gets the expected number of packs, and every pack is full. A run that is counted in
    epochs gets an upper bound, so that each epoch almost certainly reaches all its rows.

    Args:
        estimates: The estimate of each data-parallel rank.
        sampler: The sampler of the training rows.
        batch_size: The number of packs in a micro-batch.
        epochs: The epochs of the run, or None if the run is counted in steps.
    """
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
    """Returns the fewest packs that are almost certainly enough for every rank.

    `needs` has the estimated packs of each rank, with the standard error of that estimate.
    """

    def is_enough(packs: int) -> bool:
        return sum(1 - NormalDist(need, error).cdf(packs) for need, error in needs if error) <= _RISK

    least = _whole(max(need for need, _ in needs))
    candidates = range(least, least + math.ceil(10 * max(error for _, error in needs)))
    return least + bisect.bisect_left(candidates, True, key=is_enough)


def _pace_for(estimates: Sequence[PackEstimate], sampler: MixtureSampler) -> Pace:
    """Returns an upper bound on the packs that unmeasured rows need.

    The bound may be generous. A higher bound adds no packs, and only moves their unused space toward the end of the
    epoch.
    """
    margin = NormalDist().inv_cdf(1 - _RISK / len(estimates))  # in standard errors
    per_row = max((each.packs + margin * each.error) / each.rows for each in estimates)
    if not _is_evenly_shuffled(sampler):  # the longest rows may all come last
        per_row = max(per_row, *(each.longest for each in estimates))
    return Pace(per_row, scatter=2 * margin * max(each.deviation for each in estimates))


def _error_in_later_epochs(estimates: Sequence[PackEstimate], sampler: MixtureSampler) -> float:
    """Returns the standard error of one rank's packs in a later epoch, around the mean of the estimates."""
    ranks = len(estimates)
    variance = fmean(each.error**2 for each in estimates) / ranks
    of_a_draw = fmean(each.rows * each.deviation**2 for each in estimates)
    if sampler.rows_per_epoch != [cursor.rows for cursor in sampler.stage.cursors]:  # each epoch samples different rows
        variance += of_a_draw * (1 + 1 / ranks)
    elif sampler.shuffle:  # the same rows are divided differently among the ranks
        variance += of_a_draw * (1 - 1 / ranks)
    if sampler.shuffle:  # in a different order, the rows leave different gaps in the packs
        variance += fmean(each.waste for each in estimates) / 4
    return math.sqrt(variance)


def _is_evenly_shuffled(sampler: MixtureSampler) -> bool:
    """Returns whether the rows at the end of an epoch have the same distribution as the rows at its start."""
    has_blocks = any(cursor.parts[0].blocks_at_once for cursor in sampler.stage.cursors)
    return sampler.shuffle and sampler.has_constant_shares and not has_blocks


def _look_sorted(lengths: NDArray[np.int64]) -> bool:
    """Returns whether neighboring lengths are far more similar than they would be in a random order."""
    usable = lengths[lengths > 0]
    return len(usable) > 1 and bool(np.median(abs(np.diff(usable))) < np.median(abs(usable - np.median(usable))) / 10)


def _look_up(dataset: LazyDataset, positions: Sequence[int]) -> tuple[NDArray[np.int64], Floats]:
    """Returns the component number and the record size in bytes for each of these positions of the first epoch."""
    components, records = np.array([dataset.sampler.row_at(0, position) for position in positions]).T
    sizes = np.zeros(len(positions))
    for number, component in enumerate(dataset.components):
        is_own = components == number
        sizes[is_own] = record_sizes(component.source, records[is_own].tolist())
    return components, sizes


def _predict(shares: Floats, components: NDArray[np.int64], sizes: Floats) -> Floats:
    """Predicts each row's share of a pack from the size of its record.

    `shares` has the measured shares of the first rows, and a line is fitted through them for each component. Components
    with few measured rows share one line.
    """
    measured = np.bincount(components[: len(shares)], minlength=components.max() + 1)
    groups = np.where(measured[components] >= _FEWEST_TO_FIT, components, -1)
    predicted = np.full(len(sizes), shares.max())  # the default for a group with no measured row
    for group in np.unique(groups[: len(shares)]):
        rows = np.flatnonzero(groups == group)
        known = rows[rows < len(shares)]
        can_fit = len(known) >= _FEWEST_TO_FIT and np.ptp(sizes[known]) > 0
        line = np.polyfit(sizes[known], shares[known], deg=1 if can_fit else 0)
        predicted[rows] = np.polyval(line, sizes[rows])
    return predicted.clip(0, 1)


def _whole(packs: float) -> int:
    """Rounds up to at least 1 pack, ignoring the floating-point error of summing shares."""
    return max(math.ceil(round(packs, 6)), 1)
