"""ms-swift's ways of writing a preference pair, brought to one prompt with two replies."""

from collections.abc import Sequence

from vlm_data_plugin.hosts.api import KINDS, BadRow, Message, Reason, Record, Row

_PREFIX = "rejected_"


def take_rejected(fields: Record) -> Sequence[Message]:
    """Takes the worse reply out of `fields`. It is empty, and they stay, if the two sides have different prompts."""
    reply = fields.pop("rejected_response", None)
    messages = fields["messages"]
    if reply is not None:
        reply = reply if isinstance(reply, list) else [reply]
        return [item if isinstance(item, dict) else {"role": "assistant", "content": item} for item in reply]
    other = fields.get("rejected_messages")
    if not other:
        if any(fields.get(f"{_PREFIX}{kind}s") for kind in KINDS):  # the same messages, about other media
            return ()
        raise BadRow(
            Reason.MALFORMED_RECORD, "it is no preference pair: it has no rejected_response or rejected_messages."
        )
    end = _prompt_length(messages)
    shared = ("images", "videos", "audios", "tools", "objects")
    if other[:end] != messages[:end] or _prompt_length(other) != end:
        return ()
    if any((fields.get(name) or None) != (fields.get(_PREFIX + name) or None) for name in shared):
        return ()
    for name in "messages", *shared:
        fields.pop(_PREFIX + name, None)
    return list(other[end:])


def has_second_prompt(row: Row) -> bool:
    """Whether the rejected side has a prompt or media of its own. Such a pair cannot be fitted."""
    return any(name.startswith(_PREFIX) and value for name, value in row.fields.items())


def with_rejected_side(inputs: Record, reply: Sequence[Message]) -> Record:
    """Both sides get the same objects for their media, so an image is decoded once."""
    prompt = inputs["messages"][: _prompt_length(inputs["messages"])]
    side = inputs | {"messages": [dict(message) for message in (*prompt, *reply)]}
    rejected = {_PREFIX + name: value for name, value in side.items() if not name.startswith(_PREFIX)}
    given = {name: value for name, value in inputs.items() if value is not None}
    return rejected | given


def _prompt_length(messages: Sequence[Message]) -> int:
    """The number of messages up to and including the last question."""
    return max((number + 1 for number, message in enumerate(messages) if message["role"] == "user"), default=0)
