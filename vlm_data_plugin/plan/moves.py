"""Says how far balancing may move rows, which depends on the trainer's loss and on the option `balance`."""

import enum
from typing import NamedTuple

from vlm_data_plugin.sampling.rank_slice import RankSlice


class Moves(enum.IntEnum):
    """How far the rows of a step may move. Each level also allows the moves of the lower levels."""

    NONE = enum.auto()
    WITHIN_RANK = enum.auto()  # a rank's micro-batches may change their order
    MICRO_BATCHES = enum.auto()  # whole micro-batches may move to another rank
    ROWS = enum.auto()  # single rows may move to any micro-batch of the step


class Balancing(NamedTuple):
    """What a trainer tells the loader about moving rows.

    Attributes:
        safe_moves: The moves that leave the gradient of the trainer's loss unchanged.
        groups_by_length: Whether the trainer asks for `group_by_length`.
        keeps_media: Whether rows and micro-batches may swap only with others that have the same kinds of media. Ranks
            that share or train a vision or audio encoder hang if only some of the ranks call that encoder. So this flag
            is true unless the trainer is known to be safe from that hang.
        is_lock_step: Whether the ranks wait for each other in every micro-step, as under DeepSpeed and FSDP. Under DDP
            they wait only at the end of a step.
        weighs_rows: Whether the trainer averages the loss of each micro-batch, and can give each row the weight that
            the row had in the micro-batch that it was sampled into.
        averages_rows: Whether the loss of a micro-batch is a mean over its pairs or classes. With packing, the trainer
            must then apply `LoadedBatch.scale`, or a row in a crowded pack would count for less.
        why_not_rows: A clause that says why single rows may not move in this run, although they may in a usual run.
    """

    safe_moves: Moves = Moves.WITHIN_RANK
    groups_by_length: bool = False
    keeps_media: bool = True
    is_lock_step: bool = False
    weighs_rows: bool = False
    averages_rows: bool = False
    why_not_rows: str = ""

    def moves(self, balance: str) -> Moves:
        """Returns the moves that are allowed when the option `balance` has this value."""
        return {"none": Moves.NONE, "auto": self.safe_moves, "rows": Moves.ROWS}[balance]


def useful_moves(moves: Moves, rank_slice: RankSlice, accumulation: int) -> Moves:
    """Returns `moves`, lowered to the level that can save time with these ranks, batch size and accumulation."""
    if moves is Moves.ROWS and min(rank_slice.batch_size, rank_slice.ranks * accumulation) > 1:
        return Moves.ROWS
    return Moves.NONE if min(rank_slice.ranks, accumulation) == 1 else min(moves, Moves.MICRO_BATCHES)
