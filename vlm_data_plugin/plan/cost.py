"""What a micro-batch costs a GPU, in padded tokens, and how much of that is useful."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from vlm_data_plugin.types import Batch, Kind, Outcome


class Length(NamedTuple):
    """What is known of a row before it is loaded. The numbers count all its sequences."""

    tokens: int
    most: int  # that it takes in a batch, with all that the collator may add
    least: int  # that it surely takes. It is 0 where `most` is only an estimate, which the row may exceed
    kinds: frozenset[Kind] = frozenset()  # of its media
    skipped: Outcome | None = None  # of an unusable row that gets no substitute, for the ledger

    @classmethod
    def of(cls, outcome: Outcome) -> "Length":
        """Returns the exact length of a row that was fitted, which is 0 if the row is unusable."""
        return cls(outcome.tokens, outcome.tokens, outcome.tokens, outcome.kinds, None if outcome.tokens else outcome)


class Usage(NamedTuple):
    """Tokens of rows, and the tokens that GPUs compute or wait for on their account."""

    real: int = 0
    padded: int = 0

    @property
    def useful_share(self) -> float:
        return self.real / max(self.padded, 1)


def total(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*usages, strict=True)))


def usage_of_step(ranks: Sequence[Sequence[Usage]]) -> Usage:
    """From the micro-batches of each rank. At each micro-step, all ranks wait for the largest."""
    real = sum(batch.real for batch in itertools.chain(*ranks))
    waited_for = (max(batch.padded for batch in abreast) for abreast in zip(*ranks, strict=False))
    return Usage(real, sum(waited_for) * len(ranks))


def planned_usage(lengths: Sequence[Length], pads: bool) -> Usage:
    """Of a micro-batch of these rows. Unless it `pads`, they lie end to end."""
    widths = [length.most for length in lengths]
    return Usage(sum(length.tokens for length in lengths), len(widths) * max(widths) if pads else sum(widths))


def loaded_usage(batch: Batch, outcomes: Sequence[Outcome], pads: bool) -> Usage:
    """Of a micro-batch that has been collated. A script's own collator may give one that does not show its size."""
    real = sum(outcome.tokens + outcome.other_tokens for outcome in outcomes)
    input_ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if input_ids is not None and hasattr(input_ids, "numel"):
        return Usage(real, int(input_ids.numel()))
    longest = max((outcome.tokens for outcome in outcomes), default=0)
    return Usage(real, max(real, len(outcomes) * longest) if pads else real)
