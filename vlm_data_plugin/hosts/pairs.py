"""What both hosts share about preferences: the two sides of a pair, and the labels and borrowed answers of KTO."""

from collections.abc import Iterable
from dataclasses import replace

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.fitting.excerpts import excerpt_size
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.hosts.feature_check import FeatureCheck
from vlm_data_plugin.types import Message, Row, text_of

SIDES = ("chosen", "rejected")  # the prefixes of each side's feature names
_KTO_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class UnclearPair(BadRow):
    """Raised if it is unclear which media or boxes belong to the rejected side of a preference pair."""


def rejected_of(row: Row) -> tuple[Message, ...]:
    """Returns the rejected reply to the last question, or an empty tuple unless the row is a pair with one prompt."""
    return row.replies.get("rejected", ())


def with_rejected(row: Row, reply: tuple[Message, ...]) -> Row:
    """Returns a preference pair with `reply` as its rejected reply, or `row` unchanged if `reply` is empty.

    The messages of `row` must end with the chosen reply.
    """
    return replace(row, replies={"rejected": reply}) if reply else row


def is_desirable(label: object, column: str) -> bool:
    """Returns the meaning of a KTO label, which may be a boolean, 0 or 1, or any of those as text.

    Raises:
        BadRow: If the label is missing or has any other value.
    """
    if label is None:
        raise BadRow(Reason.NO_LABELS, f"the row has no `{column}`, which KTO needs.")
    meaning = _KTO_LABELS.get(str(label).strip().lower())
    if meaning is None:
        raise BadRow(Reason.MALFORMED_RECORD, f"the row's `{column}` is {label!r:.50}, but KTO needs true or false.")
    return meaning


def kto_side_name(label: bool) -> str:
    """Returns the name under which `preview` shows an answer with this KTO label."""
    return "desirable" if label else "undesirable"


def lendable_answer(row: Row, check: FeatureCheck, placeholders: Iterable[str], limit: int) -> str | None:
    """Returns the row's answer if it is plain text, which can follow any other prompt. Otherwise returns None.

    Raises:
        BadRow: If the answer holds one of the model's media tokens.
    """
    last = row.messages[-1]
    check.check_text(Row((last,)))
    text = reveal_placeholders(text_of(last))[: excerpt_size(limit)]  # the rest would be cut anyway
    return text if last["role"] == "assistant" and not any(each in text for each in placeholders) else None
