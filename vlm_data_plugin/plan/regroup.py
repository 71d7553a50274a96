"""Regroups the rows of a step into micro-batches of unequal size, with few long rows or many short rows in each.

The `regroup` functions take the lengths of a step's rows, longest first, and return the number of each row's
micro-batch. The number of micro-batches does not change, and no micro-batch is empty. The functions use only integer
arithmetic, so that every node computes the same result.
"""

import heapq

import numpy as np

from vlm_data_plugin.plan.cost import Integers, LengthTable

_BUDGET_STEP = 48  # each token budget that is tried is 1/48 larger than the previous budget
_IMPOSSIBLE = 2**50
_MOST_SEARCHED = 1024  # rows times micro-steps; the search for the best budgets then takes a few milliseconds


def regroup_padded(lengths: LengthTable, batch_size: int, ranks: int) -> list[Integers]:
    """Returns one or two ways to regroup rows for a collator that pads. Each micro-batch has consecutive rows.

    Each micro-step gets a token budget, and each of its ranks takes as many of the next rows as fit in that budget. One
    budget for the whole step is nearly the best with many micro-batches. A small step also gets a search for the best
    budget of each micro-step, which gains a few percent there.

    Args:
        lengths: The lengths of the step's rows, longest first.
        batch_size: The number of rows that each micro-batch had before regrouping.
        ranks: The number of micro-batches in a micro-step.
    """
    largest, micro_steps = _largest_sizes(lengths, batch_size), len(lengths) // (batch_size * ranks)
    methods = [_with_best_budgets] * (len(lengths) * micro_steps <= _MOST_SEARCHED) + [_with_one_budget]
    return [
        np.repeat(np.arange(micro_steps * ranks), method(lengths.most, largest, ranks, micro_steps))
        for method in methods
    ]


def regroup_unpadded(lengths: LengthTable, kinds: Integers, openings: Integers) -> Integers:
    """Regroups rows for a collator that does not pad. Each row joins the micro-batch with the fewest tokens so far.

    Args:
        lengths: The lengths of the step's rows, longest first.
        kinds: The kind of each row.
        openings: The most rows of each kind that each micro-batch may take, by kind and then by micro-batch.
    """
    numbers, tokens = np.zeros(len(lengths), np.int64), np.zeros(openings.shape[1], np.int64)
    for kind in dict.fromkeys(kinds.tolist()):
        left, count, rows = openings[kind].tolist(), len(tokens), np.flatnonzero(kinds == kind)
        # One integer holds the tokens and the number of a micro-batch, because tuples compare more slowly.
        not_full = sorted((tokens * count + np.arange(count))[openings[kind] > 0].tolist())
        chosen = []
        for added in (lengths.most[rows] * count).tolist():
            number = not_full[0] % count
            chosen.append(number)
            left[number] -= 1
            if left[number]:
                heapq.heapreplace(not_full, not_full[0] + added)
            else:
                heapq.heappop(not_full)
        numbers[rows] = chosen
        np.add.at(tokens, numbers[rows], lengths.most[rows])
    return numbers


def largest_first(costs: Integers, kinds: Integers) -> Integers:
    """Returns the indices of items by decreasing cost, with each kind sorted separately. Equal items keep their order.

    The item at each index of the result has the same kind as the item that was at that index.
    """
    order = np.empty(len(costs), np.int64)
    order[np.argsort(kinds, kind="stable")] = np.lexsort((-costs, kinds))
    return order


def deal(costs: Integers, kinds: Integers) -> Integers:
    """Gives each micro-step's largest micro-batch to the rank with the fewest tokens so far, and so on.

    Both arguments are by micro-step and then by rank. A micro-batch moves only to a rank that had the same kind.

    Returns:
        For each micro-step and each rank, the rank that had the micro-batch before.
    """
    loads, dealt = np.zeros(costs.shape[1], np.int64), np.empty_like(costs)
    for cost, kind, origins in zip(costs, kinds, dealt, strict=True):
        origins[np.lexsort((loads, kind))] = np.lexsort((-cost, kind))
        loads += cost[origins]
    return dealt


def _with_one_budget(widths: Integers, largest: Integers, ranks: int, micro_steps: int) -> list[int]:
    """Returns the sizes of the micro-batches under the lowest budget with which all rows fit.

    A micro-step that starts with a row over that budget takes the row's width as its budget.
    """
    rows, first_widths = len(widths), widths.tolist()

    def sizes_under(budget: int) -> list[int]:
        fitting, start, sizes = np.minimum(budget // widths, largest).tolist(), 0, []
        for latest in range(rows - micro_steps * ranks, rows, ranks):  # leaves one row for each later micro-batch
            own = first_widths[start]
            for latest_stop in range(latest + 1, latest + ranks + 1):
                size = fitting[start] if own <= budget else min(own // first_widths[start], int(largest[start]))
                if start + size > latest_stop:
                    size = latest_stop - start
                sizes.append(size)
                start += size
        return sizes

    too_low, enough = 0, int((largest * widths).max())
    while enough - too_low > 1 + enough // 128:
        middle = (too_low + enough) // 2
        too_low, enough = (too_low, middle) if sum(sizes_under(middle)) == rows else (middle, enough)
    return sizes_under(enough)


def _with_best_budgets(widths: Integers, largest: Integers, ranks: int, micro_steps: int) -> list[int]:
    """Returns the sizes of the micro-batches under the budgets with the smallest sum, by dynamic programming."""
    rows = len(widths)
    budgets = _budgets(int(widths[-1]), int((largest * widths).max()))
    fitting = np.minimum(budgets[:, None] // widths, largest)  # the rows of a micro-batch, by budget and first row
    ends = _ends_of_micro_steps(fitting, ranks)

    # Work from the last micro-step to the first. `rest` has the lowest cost of all the rows from each index onward.
    rest = np.append(np.full(rows, _IMPOSSIBLE), 0)
    choices = []
    # `last_end` leaves each later micro-step one row for each rank.
    for last_end in range(rows, 0, -ranks)[:micro_steps]:
        reached = np.minimum(ends, last_end)
        sums = np.where(reached - np.arange(rows) >= ranks, budgets[:, None] + rest[reached], _IMPOSSIBLE)
        choices.append((sums.argmin(axis=0), last_end))
        rest = np.append(sums.min(axis=0), _IMPOSSIBLE)

    sizes, start = [], 0
    for best, last_end in reversed(choices):
        budget = best[start]
        end = min(int(ends[budget, start]), last_end)
        for ranks_left in reversed(range(ranks)):
            sizes.append(min(int(fitting[budget, start]), end - ranks_left - start))
            start += sizes[-1]
    return sizes


def _largest_sizes(lengths: LengthTable, batch_size: int) -> Integers:
    """Returns the most rows that a micro-batch may have, for each row that the micro-batch could start with.

    `batch_size` rows are always safe, because without regrouping that many rows would be padded to the step's longest
    row. A micro-batch may have more rows only if none of their lengths is an estimate.
    """
    indices = np.arange(len(lengths))
    next_estimate = np.minimum.accumulate(np.where(lengths.least > 0, len(lengths), indices)[::-1])[::-1]
    within_memory = batch_size * lengths.least.max() // lengths.most
    sizes: Integers = np.maximum(batch_size, np.minimum(within_memory, next_estimate - indices))
    return sizes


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
