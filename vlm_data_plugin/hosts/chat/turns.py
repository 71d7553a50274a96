"""Extracts the messages of a record, which has either a list of messages or a prompt and a completion."""

from collections.abc import Mapping
from typing import Any

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.hosts.records import clean_role, flatten_content, flatten_result, in_current_form
from vlm_data_plugin.types import KINDS, Columns, Kind, Message, Record

PLACEHOLDERS: dict[Kind, str] = {kind: f"<{kind}>" for kind in KINDS}
# The key that marks the messages of a completion. Its value is "chat", or "text" for plain text that gets no template.
COMPLETION = "completion"
TEMPLATE_KEYS = ("tool_calls", "tool_call_id", "name", "reasoning_content", "thinking")  # passed on to the template

_ROLES = {name: name for name in ("system", "user", "assistant", "tool")} | {"human": "user", "gpt": "assistant"}


def take_messages(record: Record, inline: Columns) -> tuple[Message, ...]:
    """Removes the conversation from `record`, and returns it as messages whose content is plain text.

    Media in the content is replaced by placeholders, and is added to `inline`.

    Raises:
        BadRow: If the record has no conversation, a role is unknown, or the content of a message is not text.
    """
    turns = record.pop("messages", None) or record.pop("conversations", None)
    if not turns and record.keys() >= {"prompt", "completion"}:
        turns = _joined(record.pop("prompt"), record.pop("completion"))
    if not _is_list_of_messages(turns):
        raise BadRow(
            Reason.MALFORMED_RECORD,
            "the row has no list of messages in 'messages' or 'conversations', nor a 'prompt' and a 'completion'.",
        )
    return tuple(_message(turn, inline) for turn in turns)


def _joined(prompt: Any, completion: Any) -> list[Message] | None:
    """Returns a prompt and a completion as one list of messages, or None unless both are text or both are messages."""
    if isinstance(prompt, str) and isinstance(completion, str):
        return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion, COMPLETION: "text"}]
    if _is_list_of_messages(prompt) and _is_list_of_messages(completion):
        return [*prompt, *({**turn, COMPLETION: "chat"} for turn in completion)]
    return None


def _is_list_of_messages(value: object) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value)


def _message(turn: Message, inline: Columns) -> Message:
    turn = in_current_form(turn)
    role = clean_role(turn.get("role", turn.get("from")), _ROLES)
    if not isinstance(role, str) or role not in _ROLES:
        raise BadRow(Reason.WRONG_ROLES, f"a message has the role {role!r:.50}, not one of {', '.join(_ROLES)}.")
    extras = {key: turn[key] for key in (*TEMPLATE_KEYS, COMPLETION) if turn.get(key)}
    content = turn.get("content", turn.get("value"))
    if "tool_calls" in extras:
        content = content or ""
    text = (flatten_result if role == "tool" else flatten_content)(content, PLACEHOLDERS, inline)
    if not isinstance(text, str):
        raise BadRow(Reason.MALFORMED_RECORD, "the content of a message is not text.")
    return {"role": _ROLES[role], "content": text, **extras}
