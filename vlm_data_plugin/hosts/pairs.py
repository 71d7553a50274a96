"""The names that both hosts give the two sides of a preference pair."""

from dataclasses import replace

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.types import Message, Row

SIDES = ("chosen", "rejected")  # the prefixes of each side's feature names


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
