"""The check that a fitted row teaches nothing that the whole row did not.

It reads only what the host made of the two rows, so it holds for every template and every rule for the loss.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

IGNORED_LABEL = -100

Span = list[tuple[int, float]]  # a run of learnt labels, each with its weight


class Tokenized(NamedTuple):
    """One sequence as the host encoded it. A preference pair has two."""

    tokens: Sequence[int]
    labels: Sequence[int] | None = None  # one for each token; None where they cannot be seen
    weights: Sequence[float] | None = None  # None weighs every label as 1

    def weight(self, place: int) -> float:
        """0 for a token that is not learnt. Nothing predicts the first."""
        if self.labels is None or place == 0 or self.labels[place] == IGNORED_LABEL:
            return 0
        return 1 if self.weights is None else self.weights[place]

    def learnt_places(self) -> list[int]:
        return [place for place in range(len(self.tokens)) if self.weight(place)]

    def spans(self) -> Iterator[tuple[int, Span]]:
        """Each with the place where it starts."""
        labels = self.labels or ()
        for is_learnt, group in itertools.groupby(range(len(labels)), lambda place: bool(self.weight(place))):
            if is_learnt:
                places = list(group)
                yield places[0], [(labels[place], self.weight(place)) for place in places]


def faithful_length(fitted: Tokenized, whole: Tokenized) -> int:
    """How many tokens of `fitted`, from its start, teach only what `whole` teaches.

    Within them, every learnt span is one of `whole`, in the same order and with the same weights. The last may be
    the start of one.
    """
    unmatched = [span for _, span in whole.spans()]
    for start, span in fitted.spans():
        if span not in unmatched:
            return start + max((_shared_start(span, other) for other in unmatched), default=0)
        del unmatched[: unmatched.index(span) + 1]
    return len(fitted.tokens)


def _shared_start(one: Span, other: Span) -> int:
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
