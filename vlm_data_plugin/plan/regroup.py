"""Regroups the rows of a step into micro-batches of unequal size, with few long rows or many short rows in each.

The `regroup` functions take the lengths of a step's rows, longest first, and return the indices of the rows of each
micro-batch. The number of micro-batches does not change, and no micro-batch is empty. The functions use only integer
arithmetic, so that every node computes the same result.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vlm_data_plugin.plan.cost import Length

T = TypeVar("T")
Integers = NDArray[np.int64]

_BUDGET_STEP = 48  # each token budget that is tried is 1/48 larger than the previous budget
_IMPOSSIBLE = 2**50


def regroup_padded(lengths: Sequence[Length], batch_size: int, ranks: int, cap: int) -> list[range]:
    """Returns micro-batches for a collator that pads. Each micro-batch is a range of consecutive rows.

    A micro-step costs as much as its largest micro-batch. So each micro-step gets a token budget, and each of its ranks
    takes as many of the next rows as fit in that budget. Dynamic programming finds the budgets with the smallest sum.

    Args:
        lengths: The lengths of the step's rows, longest first.
        batch_size: The number of rows that each micro-batch had before regrouping.
        ranks: The number of micro-batches in a micro-step.
        cap: The most padded tokens in a micro-batch that has more than `batch_size` rows.
    """
    rows = len(lengths)
    widths = np.array([length.most for length in lengths], np.int64)
    largest = _largest_sizes(lengths, batch_size, cap)
    budgets = _budgets(int(widths[-1]), int((largest * widths).max()))
    sizes = np.minimum(budgets[:, None] // widths, largest)  # the rows of a micro-batch, by budget and first row
    ends = _ends_of_micro_steps(sizes, ranks)

    # Work from the last micro-step to the first. `rest` has the lowest cost of all the rows from each index onward.
    rest = np.append(np.full(rows, _IMPOSSIBLE), 0)
    choices = []
    # `last_end` leaves each later micro-step one row for each rank.
    for last_end in range(rows, 0, -ranks)[: rows // (batch_size * ranks)]:
        reached = np.minimum(ends, last_end)
        sums = np.where(reached - np.arange(rows) >= ranks, budgets[:, None] + rest[reached], _IMPOSSIBLE)
        choices.append((sums.argmin(axis=0), last_end))
        rest = np.append(sums.min(axis=0), _IMPOSSIBLE)

    batches, start = [], 0
    for best, last_end in reversed(choices):
        budget = best[start]
        end = min(int(ends[budget, start]), last_end)
        for ranks_left in reversed(range(ranks)):
            stop = min(start + int(sizes[budget, start]), end - ranks_left)
            batches.append(range(start, stop))
            start = stop
    return batches


def regroup_unpadded(lengths: Sequence[Length], batch_size: int, keeps_sizes: bool) -> list[list[int]]:
    """Returns micro-batches for a collator that does not pad.

    Each row joins the micro-batch that has the fewest tokens so far. Every micro-batch keeps `batch_size` rows if
    `keeps_sizes` is true, or if any length is only an estimate.
    """
    largest = batch_size if keeps_sizes or not all(length.least for length in lengths) else len(lengths)
    batches: list[list[int]] = [[] for _ in range(len(lengths) // batch_size)]
    not_full = [(0, number) for number in range(len(batches))]
    for index, length in enumerate(lengths):
        tokens, number = heapq.heappop(not_full)
        batches[number].append(index)
        if len(batches[number]) < largest:
            heapq.heappush(not_full, (tokens + length.most, number))
    return batches


def regroup_among_like(lengths: Sequence[Length], given: Sequence[Sequence[Length]], pads: bool) -> list[list[int]]:
    """Returns micro-batches that keep the same number of rows with each combination of media kinds.

    Args:
        lengths: The lengths of the step's rows, longest first.
        given: The lengths of the rows of each micro-batch before regrouping.
        pads: Whether the collator pads. If so, rows of similar length go together. Otherwise each row joins the
            micro-batch with the fewest tokens.
    """
    # For each combination of kinds, a micro-batch's number is listed once for each such row that it still needs.
    openings = defaultdict(list)
    for number, batch in enumerate(given):
        for length in batch:
            openings[length.kinds].append(number)
    batches: list[list[int]] = [[] for _ in given]
    tokens = [0] * len(given)
    for index, length in enumerate(lengths):
        numbers = openings[length.kinds]
        number = numbers[0] if pads else min(numbers, key=tokens.__getitem__)
        numbers.remove(number)
        batches[number].append(index)
        tokens[number] += length.most
    return batches


def largest_first(items: Sequence[T], cost: Callable[[T], Any], kind: Callable[[T], Hashable]) -> list[T]:
    """Returns the items by decreasing `cost`, with each kind sorted separately.

    Every index of the result has the same `kind` of item as the same index of `items`.
    """
    by_kind: dict[Hashable, deque[T]] = defaultdict(deque)
    for item in sorted(items, key=cost, reverse=True):
        by_kind[kind(item)].append(item)
    return [by_kind[kind(item)].popleft() for item in items]


def _largest_sizes(lengths: Sequence[Length], batch_size: int, cap: int) -> Integers:
    """Returns the most rows that a micro-batch may have, for each row that the micro-batch could start with.

    `batch_size` rows are always safe, because without regrouping that many rows would be padded to the step's longest
    row. A micro-batch may have more rows only if none of their lengths is an estimate.
    """
    sizes, certain = [], 0
    for length in reversed(lengths):
        certain = certain + 1 if length.least else 0
        sizes.append(max(batch_size, min(cap // length.most, certain)))
    return np.array(sizes[::-1], np.int64)


def _budgets(smallest: int, largest: int) -> Integers:
    budgets = [smallest]
    while budgets[-1] < largest:
        budgets.append(budgets[-1] + budgets[-1] // _BUDGET_STEP + 1)
    return np.array(budgets, np.int64)


def _ends_of_micro_steps(sizes: Integers, ranks: int) -> Integers:
    """Returns the index at which a micro-step ends, for each token budget and each first row.

    The search jumps by 1, 2, 4... micro-batches, so that it stays fast with many ranks.
    """
    rows = sizes.shape[1]
    indices = np.arange(rows + 1)
    jump = np.minimum(indices + np.pad(sizes, ((0, 0), (0, 1))), rows)
    ends = np.broadcast_to(indices, jump.shape)
    for bit in range(ranks.bit_length()):
        if bit:
            jump = np.take_along_axis(jump, jump, axis=1)
        if ranks >> bit & 1:
            ends = np.take_along_axis(jump, ends, axis=1)
    return ends[:, :rows]
