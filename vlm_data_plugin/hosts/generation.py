"""Describes how a trainer that generates its own answers, as in GRPO and GKD, takes its prompts.

Such a trainer takes a whole generation batch at once. That batch is a list in which each prompt appears several times
in a row, and the copies of one prompt form a group. Each rank gets a consecutive part of the list, so a group can span
several ranks. The trainer then asks for the same part again in each micro-step that trains on the generated answers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.log import counted

T = TypeVar("T")


class Groups(NamedTuple):
    """How the prompts of a batch are copied, and divided between the ranks.

    The fewest consecutive ranks that hold only whole groups are treated as peers. They load the same prompts, and so
    agree on the substitute for any unusable prompt.
    """

    copies: int  # the completions of each prompt
    completions: int  # the completions of each rank

    @property
    def peers(self) -> int:
        return self.copies // math.gcd(self.copies, self.completions)

    @property
    def prompts(self) -> int:
        """The number of prompts that the peers load together."""
        return self.completions // math.gcd(self.copies, self.completions)

    def share_of(self, prompts: Sequence[T], rank: int) -> list[T]:
        """Returns a rank's part of the copies of the prompts that its peers have loaded."""
        copies = [prompt for prompt in prompts for _ in range(self.copies)]
        return copies[rank % self.peers * self.completions :][: self.completions]


class Cadence(NamedTuple):
    """How generation batches line up with the trainer's steps.

    One step of the loader is the shortest stretch of whole generation batches that is also whole steps of the trainer.
    With the trainer's default settings, both `batches` and `span` are 1.

    Attributes:
        groups: How each generation batch is divided.
        repeats: The number of micro-steps that ask for each generation batch.
        batches: The number of generation batches in one step of the loader.
        span: The number of the trainer's steps in one step of the loader.
    """

    groups: Groups
    repeats: int
    batches: int
    span: int


class Generation(NamedTuple):
    """The trainer's settings for generating, which hold on any number of ranks.

    Attributes:
        copies: The completions of each prompt in training.
        evaluation_copies: The completions of each prompt in evaluation.
        micro_steps: The micro-steps that one generation batch fills, or 0 if the next attribute decides that.
        completions: The completions of a generation batch on all ranks. If both are 0, a batch fills one step.
        passes: How often the trainer asks for each of those micro-steps.
        compares_ranks: Whether the trainer gathers a reward for each completion, so that no batch may be short.
    """

    copies: int
    evaluation_copies: int
    micro_steps: int
    completions: int
    passes: int
    compares_ranks: bool

    def cadence(self, ranks: int, batch_size: int, accumulation: int) -> Cadence:
        """Returns the cadence of a run. Raises StreamError if a generation batch would not hold whole groups."""
        micro_steps = self.micro_steps or self.completions // (ranks * batch_size) or accumulation
        completions = ranks * batch_size * micro_steps
        if completions % self.copies or self.completions not in (0, completions):
            raise StreamError(
                f"On {counted(ranks, 'rank')}, a generation batch of {self.completions or completions} cannot be "
                f"divided into batches of {batch_size} and groups of {self.copies}. Change those sizes or --ranks."
            )
        repeats = micro_steps * self.passes
        common = math.gcd(repeats, accumulation)
        return Cadence(
            Groups(self.copies, batch_size * micro_steps), repeats, accumulation // common, repeats // common
        )
