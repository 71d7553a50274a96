"""Makes micro-batches of unequal size: few long rows in one, and many short ones in another.

The `regroup` functions take the lengths of a step's rows, longest first, and give the indices of the rows of each
micro-batch. There are as many micro-batches as before, and none is empty. They use integers alone, so that every node
agrees.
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

_BUDGET_STEP = 48  # each budget that is tried is larger than the last by one part in this many
_IMPOSSIBLE = 2**50


def regroup_padded(lengths: Sequence[Length], batch_size: int, ranks: int, cap: int) -> list[range]:
    """Each is a run of neighbours. One with more than `batch_size` rows is sure to be within `cap` padded tokens.

    A micro-step costs as much as its largest micro-batch. So each gets a budget, and fills its ranks up to that with
    the next rows. Dynamic programming finds the budgets with the least sum.
    """
    rows = len(lengths)
    widths = np.array([length.most for length in lengths], np.int64)
    largest = _largest_sizes(lengths, batch_size, cap)
    budgets = _budgets(int(widths[-1]), int((largest * widths).max()))
    sizes = np.minimum(budgets[:, None] // widths, largest)  # of a micro-batch, by its budget and its first row
    ends = _ends_of_micro_steps(sizes, ranks)

    # From the last micro-step to the first: the least cost of all rows from each place on.
    rest = np.append(np.full(rows, _IMPOSSIBLE), 0)
    choices = []
    for last_end in range(rows, 0, -ranks)[: rows // (batch_size * ranks)]:  # later ones need a row for each rank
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
    """Each row joins the micro-batch that has the fewest tokens so far. With any estimate, sizes are kept too."""
    largest = batch_size if keeps_sizes or not all(length.least for length in lengths) else len(lengths)
    batches: list[list[int]] = [[] for _ in range(len(lengths) // batch_size)]
    with_room = [(0, number) for number in range(len(batches))]
    for place, length in enumerate(lengths):
        tokens, number = heapq.heappop(with_room)
        batches[number].append(place)
        if len(batches[number]) < largest:
            heapq.heappush(with_room, (tokens + length.most, number))
    return batches


def regroup_among_like(lengths: Sequence[Length], given: Sequence[Sequence[Length]], pads: bool) -> list[list[int]]:
    """Each micro-batch keeps as many rows with each kind of media as it has in `given`."""
    openings = defaultdict(list)  # for each kind, a micro-batch's number for each such row that it still has to take
    for number, batch in enumerate(given):
        for length in batch:
            openings[length.kinds].append(number)
    batches: list[list[int]] = [[] for _ in given]
    tokens = [0] * len(given)
    for place, length in enumerate(lengths):
        numbers = openings[length.kinds]
        number = numbers[0] if pads else min(numbers, key=tokens.__getitem__)
        numbers.remove(number)
        batches[number].append(place)
        tokens[number] += length.most
    return batches


def largest_first(items: Sequence[T], cost: Callable[[T], Any], kind: Callable[[T], Hashable]) -> list[T]:
    """Sorts the items of each kind by themselves, so that every position keeps the kind of item that it had."""
    by_kind: dict[Hashable, deque[T]] = defaultdict(deque)
    for item in sorted(items, key=cost, reverse=True):
        by_kind[kind(item)].append(item)
    return [by_kind[kind(item)].popleft() for item in items]


def _largest_sizes(lengths: Sequence[Length], batch_size: int, cap: int) -> Integers:
    """The rows that a micro-batch may have, by its first.

    `batch_size` rows are always safe, since the step's longest row was padding that many. More must all be certain.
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
    """Where one ends, by its budget and its first row. It jumps by 1, 2, 4... micro-batches, for runs of many ranks."""
    rows = sizes.shape[1]
    places = np.arange(rows + 1)
    jump = np.minimum(places + np.pad(sizes, ((0, 0), (0, 1))), rows)
    ends = np.broadcast_to(places, jump.shape)
    for bit in range(ranks.bit_length()):
        if bit:
            jump = np.take_along_axis(jump, jump, axis=1)
        if ranks >> bit & 1:
            ends = np.take_along_axis(jump, ends, axis=1)
    return ends[:, :rows]
