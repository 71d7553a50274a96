"""How far rows may move, which depends on the loss and on the option `balance`."""

import enum
from typing import NamedTuple

from vlm_data_plugin.sampling.rank_slice import RankSlice


class Moves(enum.IntEnum):
    """How far the rows of a step may move. Each allows those before it."""

    NONE = enum.auto()
    WITHIN_RANK = enum.auto()  # a rank's micro-batches may change their order
    MICRO_BATCHES = enum.auto()  # whole ones may go to another rank
    ROWS = enum.auto()


class Balancing(NamedTuple):
    """What a trainer tells the loader."""

    safe_moves: Moves = Moves.WITHIN_RANK  # that leave the gradient of its loss unchanged
    groups_by_length: bool = False
    # Ranks that share or train an encoder hang if only some of them call it. So unless the trainer is known to be safe
    # from that, rows and micro-batches change places only with others that have the same kinds of media.
    keeps_media: bool = True

    def moves(self, balance: str) -> Moves:
        """Under this value of the option."""
        return {"none": Moves.NONE, "auto": self.safe_moves, "rows": Moves.ROWS}[balance]


def useful_moves(moves: Moves, rank_slice: RankSlice, accumulation: int) -> Moves:
    """Returns as much of `moves` as can gain anything with these ranks, this batch size and this accumulation."""
    if moves is Moves.ROWS and min(rank_slice.batch_size, rank_slice.ranks * accumulation) > 1:
        return Moves.ROWS
    return Moves.NONE if min(rank_slice.ranks, accumulation) == 1 else min(moves, Moves.MICRO_BATCHES)
