"""The order of a whole run: from epoch and position to source and row."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vlm_data_plugin.order.interleave import Interleave
from vlm_data_plugin.order.permutation import derive_key, permute
from vlm_data_plugin.order.selection import Selection
from vlm_data_plugin.order.shares import Strategy, plan_phases


class RowId(NamedTuple):
    source: int
    row: int


class Schedule:
    def __init__(
        self,
        selections: Sequence[Selection],
        *,
        seed: int,
        shuffle: bool,
        strategy: Strategy = "concat",
        weights: Sequence[float] | None = None,
    ) -> None:
        self.selections = selections
        self.seed = seed
        self.shuffle = shuffle
        self.phases = plan_phases(tuple(map(len, selections)), strategy, weights, shuffle)
        self.rows_per_epoch = [sum(counts) for counts in zip(*self.phases, strict=True)]
        self._interleaves = [(sum(counts), Interleave(counts)) for counts in self.phases if any(counts)]

    def __len__(self) -> int:
        return sum(self.rows_per_epoch)

    def row_at(self, epoch: int, position: int) -> RowId:
        source, earlier = self._locate(epoch, position)
        selection = self.selections[source]
        # Draws are counted across epochs, so an under-sampled source carries on through its unseen rows.
        lap, index = divmod(epoch * self.rows_per_epoch[source] + earlier, len(selection))
        if self.shuffle:
            return RowId(source, selection.shuffled(index, derive_key(self.seed, "rows", source, lap)))
        return RowId(source, selection[index])

    def substitutes(self, epoch: int, position: int) -> Iterator[RowId]:
        """Every other row that the same source has in this schedule, in an order fixed by the position."""
        original = self.row_at(epoch, position)
        selection = self.selections[original.source]
        key = derive_key(self.seed, "substitutes", epoch, position)
        for index in range(selection.distinct):
            if (row := selection[permute(index, selection.distinct, key)]) != original.row:
                yield RowId(original.source, row)

    def _locate(self, epoch: int, position: int) -> tuple[int, int]:
        offset = position
        for phase, (length, interleave) in enumerate(self._interleaves):
            if 0 <= offset < length:
                key = derive_key(self.seed, "mix", epoch, phase) if self.shuffle else None
                source, earlier = interleave.locate(offset, key)
                return source, earlier + sum(past.counts[source] for _, past in self._interleaves[:phase])
            offset -= length
        raise IndexError(f"position {position} is outside an epoch of {len(self)} rows")
