"""Counts what a micro-batch costs a GPU in padded tokens, and how many of those tokens are real."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from vlm_data_plugin.types import Batch, Kind, Outcome


class Length(NamedTuple):
    """What is known about a row before the row is loaded. The token counts include all sequences of the row.

    Attributes:
        tokens: The measured or estimated tokens of the row.
        most: The most tokens that the row takes in a batch, including everything that the collator may add.
        least: The fewest tokens that the row takes in a batch. It is 0 if `most` is only an estimate, which the row may
            exceed.
        kinds: The kinds of media in the row.
        skipped: The outcome of an unusable row that gets no substitute, which is kept for the ledger.
    """

    tokens: int
    most: int
    least: int
    kinds: frozenset[Kind] = frozenset()
    skipped: Outcome | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> "Length":
        """Returns the exact length of a row from the outcome of fitting the row. An unusable row has length 0."""
        return cls(outcome.tokens, outcome.tokens, outcome.tokens, outcome.kinds, None if outcome.tokens else outcome)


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


def usage_of_step(ranks: Sequence[Sequence[Usage]]) -> Usage:
    """Returns the usage of a step, given the usage of each micro-batch of each rank.

    In each micro-step, all ranks wait for the largest micro-batch.
    """
    real = sum(batch.real for batch in itertools.chain(*ranks))
    waited_for = (max(batch.padded for batch in micro_step) for micro_step in zip(*ranks, strict=False))
    return Usage(real, sum(waited_for) * len(ranks))


def planned_usage(lengths: Sequence[Length], pads: bool) -> Usage:
    """Returns the expected usage of a micro-batch of rows with these lengths.

    If `pads` is true, the rows are padded to the longest row. Otherwise the rows are concatenated.
    """
    widths = [length.most for length in lengths]
    return Usage(sum(length.tokens for length in lengths), len(widths) * max(widths) if pads else sum(widths))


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
