"""Matches placeholders to media, and tells them from the same characters meant as text."""

from collections.abc import Mapping
from dataclasses import replace

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.types import Kind, Message, Row, text_of

_GUARD = "\ufdd0"  # a noncharacter, which Unicode keeps for such internal use


def match_placeholders(row: Row, placeholders: Mapping[Kind, str], never_in: str | None = None) -> Row:
    """The row with exactly one placeholder for each of its media. Raises BadRow if that cannot be.

    Placeholders that are meant as text are hidden from the host until `reveal_placeholders`: those in a rejected
    answer, in messages of the role `never_in`, and in answers when the prompts account for all the media.
    """
    for kind, placeholder in placeholders.items():
        if any(placeholder in text_of(message) for message in row.rejected):
            row = replace(row, rejected=_hide(Row(row.rejected), placeholder, "assistant").messages)
        if never_in:
            row = _hide(row, placeholder, never_in)
        wanted, given = row.count(placeholder), len(row.of_kind(kind))
        if wanted > given:
            row = _hide(row, placeholder, "assistant")
        if row.count(placeholder) != given:
            raise BadRow(
                Reason.PLACEHOLDER_MISMATCH, f"the text has {wanted} {placeholder} for {given} {kind} file(s)."
            )
    return row


def reveal_placeholders(text: str) -> str:
    """Restores hidden placeholders. For the host to call once it has filled the real ones."""
    return text.replace(_GUARD, "")


def _hide(row: Row, placeholder: str, role: str) -> Row:
    """Breaks up the placeholder in the messages of this role, so that the host does not find it."""

    def hide(message: Message) -> str:
        if message["role"] != role:
            return text_of(message)
        return text_of(message).replace(placeholder, placeholder[0] + _GUARD + placeholder[1:])

    return row.with_text(hide)
