"""Decides which parquet datasets of a mixture are shuffled by blocks, so that their row groups fit in the cache.

Reading one row of a parquet file unpacks the row's whole group. So the datasets of a mixture share one window, and a
dataset that is larger than its part of the window is shuffled a few blocks at a time. The window does not depend on
`cache_limit`, because the order must not change with the machine.
"""

from collections.abc import Sequence
from dataclasses import replace

from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.types import RowGroup

WINDOW_BYTES = 4 * 2**30


def share_window(subsets: Sequence[Subset], groups: Sequence[Sequence[RowGroup]]) -> list[Subset]:
    """Returns the subsets, with blocks for those that do not fit in their part of the window.

    Args:
        subsets: The selected rows of each dataset.
        groups: The row groups of each dataset. The list is empty for a dataset that is not stored as parquet.
    """
    sizes = [sum(group.size for group in each) for each in groups]
    part = _largest_part(sizes)
    return [
        subset if size <= part else _in_blocks(subset, each, part)
        for subset, each, size in zip(subsets, groups, sizes, strict=True)
    ]


def _largest_part(sizes: Sequence[int]) -> int:
    """Returns the most bytes that one dataset gets. The parts are equal, and small datasets pass on what they spare."""
    left = WINDOW_BYTES
    for smaller, size in enumerate(sorted(sizes)):
        part = left // (len(sizes) - smaller)
        if size > part:
            return part
        left -= size
    return WINDOW_BYTES


def _in_blocks(subset: Subset, groups: Sequence[RowGroup], part: int) -> Subset:
    """Returns the subset with blocks as long as the longest full row group, which then lies in at most two blocks."""
    largest = max(group.size for group in groups)
    block = max(group.rows for group in groups if 2 * group.size >= largest)
    if subset.population < 2 * block:  # there are no two blocks to shuffle
        return subset
    return replace(subset, block=block, blocks_at_once=max(part // largest, 1), has_near_substitutes=True)
