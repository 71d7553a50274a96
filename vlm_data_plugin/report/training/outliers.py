"""Finds the rows whose loss is unusually high, and the steps at which the loss has spiked.

The loss falls during a run and differs between datasets. So a row is compared with the rows of its own dataset that
trained at about the same time. Otherwise the first rows of the hardest dataset would always be the worst.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from vlm_data_plugin.report.training.history import History

_NEIGHBOURS = 16  # the rows of a block, whose median is the typical loss at that time
_FIRST_ROWS = 4 * _NEIGHBOURS
_WORST_ROWS = 20
_SPIKES, _ROWS_OF_A_SPIKE = 5, 3
_EARLIER_STEPS, _FEWEST_EARLIER_STEPS = 20, 5
_DEVIATIONS = 6  # how many standard deviations of the earlier steps a spike lies above their median
_DEVIATION_PER_MAD = 1.4826
_LEAST_SHARE, _LEAST_RISE = 0.2, 0.1  # a spike lies above that median by this share of it, and by this much loss

Floats = NDArray[np.float64]


class Spike(NamedTuple):
    """A step whose loss is far above that of the steps before it."""

    step: int
    loss: float
    typical: float
    rows: list[int]  # indices into the history, with the row that added the most loss first


def typical_losses(history: History) -> Floats:
    """Returns the typical loss of each row's dataset at the time when that row trained, or NaN if it is not known."""
    typical = np.full(len(history.loss), np.nan)
    for dataset in range(len(history.datasets)):
        own = np.flatnonzero((history.dataset == dataset) & ~np.isnan(history.loss))
        if not len(own):
            continue
        losses = history.loss[own]
        blocks = np.pad(losses, (0, -len(losses) % _NEIGHBOURS), mode="symmetric").reshape(-1, _NEIGHBOURS)
        medians = np.median(blocks, axis=1)
        # While the loss falls fast, the first rows of a block lie far above the block's median.
        levels = np.repeat(np.maximum(medians, np.append(medians[0], medians[:-1])), _NEIGHBOURS)[: len(own)]
        # At the start, the loss changes within a block, so each row is compared with the few rows just before it.
        for index in range(min(_FIRST_ROWS, len(own))):
            before = losses[max(index - max(index // 4, 3), 0) : max(index, 1)]
            after = losses[index + 1 :][:_NEIGHBOURS]
            levels[index] = max(np.median(each) for each in (before, after) if len(each))
        typical[own] = levels
    return typical


def worst_rows(history: History, typical: Floats) -> list[int]:
    """Returns the indices of the rows whose loss was furthest above the typical loss, when they last trained."""
    known = np.flatnonzero(~np.isnan(history.loss))[::-1]
    sources = np.unique([file.source for file in history.files], return_inverse=True)[1]
    identities = sources[history.rows["file"][known]].astype(np.int64) << 32 | history.rows["row"][known]
    latest = known[np.unique(identities, return_index=True)[1]]
    excess = (history.loss - typical)[latest]
    return [int(latest[index]) for index in np.argsort(-excess)[:_WORST_ROWS] if excess[index] > 0]


def find_spikes(history: History, typical: Floats) -> list[Spike]:
    """Returns the highest spikes, in the order of their steps.

    Without the losses of single rows, a spike is a log entry, and its rows are the last rows before that entry.
    """
    if history.has_row_losses:
        losses = history.mean_losses(history.rows["step"])
        steps = np.flatnonzero(~np.isnan(losses))
        losses = losses[steps]
    else:
        entries = np.array(sorted(history.logged["loss"].items())).reshape(-1, 2)
        steps, losses = entries[:, 0].astype(np.int64), entries[:, 1]
    if len(steps) <= _FEWEST_EARLIER_STEPS:
        return []
    padded = np.append(np.full(_EARLIER_STEPS - _FEWEST_EARLIER_STEPS, np.nan), losses[:-1])
    earlier, judged = sliding_window_view(padded, _EARLIER_STEPS), slice(_FEWEST_EARLIER_STEPS, None)
    medians = np.nanmedian(earlier, axis=1)
    deviations = _DEVIATION_PER_MAD * np.nanmedian(abs(earlier - medians[:, None]), axis=1)
    rises = losses[judged] - medians
    found = np.flatnonzero(rises > np.maximum(_DEVIATIONS * deviations, _LEAST_SHARE * abs(medians)).clip(_LEAST_RISE))
    added = np.nan_to_num((history.loss - typical) * history.rows["labels"])
    spikes = []
    for index in sorted(found[np.argsort(-rises[found])[:_SPIKES]]):
        step = int(steps[judged][index])
        rows = np.flatnonzero(history.rows["step"] == step)
        rows = rows[np.argsort(-added[rows], kind="stable")][:_ROWS_OF_A_SPIKE]
        spikes.append(Spike(step, float(losses[judged][index]), float(medians[index]), list(map(int, rows))))
    return spikes
