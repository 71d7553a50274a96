"""Counts what a micro-batch costs a GPU in padded tokens, and how many of those tokens are real."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.types import KINDS, Batch, Kind, Outcome

Integers = NDArray[np.int64]


class Length(NamedTuple):
    """What is known about a row before the row is loaded. The token counts include all sequences of the row.

    Attributes:
        tokens: The measured or estimated tokens of the row.
        most: The most tokens that the row takes in a batch, including everything that the collator may add.
        least: The fewest tokens that the row takes in a batch. It is 0 if `most` is only an estimate, which the row may
            exceed.
        kinds: The kinds of media in the row.
        skipped: The outcome of an unusable row that gets no substitute, which is kept for the ledger.
        sample: The pickled `Sample`, if measuring has done all the work of loading the row.
        longest: The tokens of the row's longest sequence, if the row was measured exactly.
    """

    tokens: int
    most: int
    least: int
    kinds: frozenset[Kind] = frozenset()
    skipped: Outcome | None = None
    sample: bytes | None = None
    longest: int = 0

    @classmethod
    def of(cls, outcome: Outcome, encoder: Encoder) -> "Length":
        """Returns a row's exact length in a pack, from the outcome of fitting the row. An unusable row has length 0."""
        tokens = encoder.tokens_in_pack(outcome)
        return cls(tokens, tokens, tokens, outcome.kinds, None if tokens else outcome, longest=outcome.tokens)


def bits_of(kinds: Iterable[Kind]) -> int:
    """Returns a number that has one bit for each of these kinds of media."""
    return sum(1 << KINDS.index(kind) for kind in set(kinds))


class LengthTable:
    """The lengths of many rows as arrays, because a step of a large run has too many rows for a Python loop.

    Attributes:
        values: One line for each row, with the four columns that the other attributes give.
        tokens: As in `Length`.
        most: As in `Length`.
        least: As in `Length`.
        kinds: The kinds of media, as `bits_of` gives them.
    """

    COLUMNS = 4

    def __init__(self, values: Integers) -> None:
        self.values = values
        self.tokens, self.most, self.least, self.kinds = values.T

    @classmethod
    def of(cls, lengths: Iterable[Length]) -> "LengthTable":
        """Returns a table that has these lengths in order."""
        lines = [(*each[:3], bits_of(each.kinds)) for each in lengths]
        return cls(np.array(lines, np.int64).reshape(-1, cls.COLUMNS))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Integers | slice) -> "LengthTable":
        return LengthTable(self.values[rows])


class Usage(NamedTuple):
    """The real tokens of some rows, and the cost of those rows in tokens, including padding and waiting for ranks."""

    real: int = 0
    padded: int = 0

    @property
    def useful_share(self) -> float:
        """The share of the cost that goes to real tokens."""
        return self.real / max(self.padded, 1)


def total(usages: Iterable[Usage]) -> Usage:
    """Returns the sum of the usages."""
    return Usage(*map(sum, zip(*usages, strict=True)))


def usage_of_step(ranks: Sequence[Sequence[Usage]], is_lock_step: bool) -> Usage:
    """Returns the usage of a step, given the usage of each micro-batch of each rank. See `cost_of_step`."""
    padded = np.zeros((max(map(len, ranks)), len(ranks)), np.int64)
    for rank, batches in enumerate(ranks):
        padded[: len(batches), rank] = [batch.padded for batch in batches]
    return Usage(sum(batch.real for batches in ranks for batch in batches), cost_of_step(padded, is_lock_step))


def cost_of_step(padded: Integers, is_lock_step: bool) -> int:
    """Returns the tokens that all ranks compute or wait for.

    Args:
        padded: The padded tokens of each micro-batch, by micro-step and then by rank.
        is_lock_step: Whether the ranks wait for each other in every micro-step. If not, they wait only at the end.
    """
    return int(padded.max(axis=1).sum() if is_lock_step else padded.sum(axis=0).max()) * len(padded.T)


def padded_tokens(lengths: LengthTable, numbers: Integers, pads: bool) -> Integers:
    """Returns the expected size of each micro-batch, given the number of the micro-batch that each row is in.

    If `pads` is true, the rows are padded to the longest row. Otherwise the rows are concatenated.
    """
    sizes = np.bincount(numbers)
    result = np.zeros(len(sizes), np.int64)
    (np.maximum if pads else np.add).at(result, numbers, lengths.most)
    return result * sizes if pads else result


def loaded_usage(batch: Batch, outcomes: Sequence[Outcome], pads: bool) -> Usage:
    """Returns the usage of a collated micro-batch.

    A script's own collator may return a batch without an `input_ids` tensor. The padded size is then computed from
    `outcomes`, and `pads` says whether the rows are padded to the longest row.
    """
    real = sum(outcome.tokens + outcome.other_tokens for outcome in outcomes)
    input_ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if input_ids is not None and hasattr(input_ids, "numel"):
        return Usage(real, int(input_ids.numel()))
    longest = max((outcome.tokens for outcome in outcomes), default=0)
    return Usage(real, max(real, len(outcomes) * longest) if pads else real)
