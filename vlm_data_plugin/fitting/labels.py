"""The check that a fitted row teaches nothing that the whole row did not.

It reads only what the host made of the two rows, so it holds for every template and every rule for the loss.
"""

from vlm_data_plugin.types import LabelSpan, Tokenized


def faithful_length(fitted: Tokenized, whole: Tokenized) -> int:
    """How many tokens of `fitted`, from its start, teach only what `whole` teaches.

    Within them, every learnt span is one of `whole`, in the same order and with the same weights. The last may be
    the start of one.
    """
    unmatched = [span for _, span in whole.spans()]
    for start, span in fitted.spans():
        if span not in unmatched:
            return start + max((_common_prefix_length(span, other) for other in unmatched), default=0)
        del unmatched[: unmatched.index(span) + 1]  # later spans must match later ones
    return len(fitted.tokens)


def _common_prefix_length(one: LabelSpan, other: LabelSpan) -> int:
    for place, (label, other_label) in enumerate(zip(one, other, strict=False)):
        if label != other_label:
            return place
    return min(len(one), len(other))
