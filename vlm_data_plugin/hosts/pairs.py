"""The names that both hosts give the two sides of a preference pair."""

from dataclasses import replace

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.types import Message, Row

SIDES = ("chosen", "rejected")  # as the names of their features start


class UnclearPair(BadRow):
    """It is not clear which media or boxes belong to the rejected side of a preference pair."""


def rejected_of(row: Row) -> tuple[Message, ...]:
    """Returns the worse reply to the last question, which is empty unless the row is a pair with one prompt."""
    return row.replies.get("rejected", ())


def with_rejected(row: Row, reply: tuple[Message, ...]) -> Row:
    """Returns a pair whose chosen reply ends the messages of `row`."""
    return replace(row, replies={"rejected": reply}) if reply else row
