"""Shortens a row with megabytes of text to an excerpt that is quick to tokenize.

An excerpt keeps the start of the row unchanged. It also keeps the parts that a chat template looks at to encode that
start: the end of each message, and the last turn. Many templates treat the last turn differently from earlier turns.
"""

import itertools
import json
import re
from dataclasses import replace

from vlm_data_plugin.types import CALL_ROLES, Message, Row, text_of

GAP = " ... "  # inserted wherever text or media was removed

_CHARACTERS_PER_TOKEN = 16  # four times the average of prose
_ALWAYS_TOKENIZED = 2**17  # a row with at most this many characters is never shortened
_END_CHARACTERS = 64  # the number of characters that are kept at each end of a message
_THINKING_TAGS = ("<think>", "</think>")


def excerpt_size(limit: int) -> int:
    """Returns a number of characters that amounts to far more than `limit` tokens in any ordinary text."""
    return max(_CHARACTERS_PER_TOKEN * limit, _ALWAYS_TOKENIZED)


def excerpt(row: Row, characters: int, gap: str = GAP) -> Row:
    """Returns a shorter row that starts with the same text, or `row` itself if it has at most `characters` characters.

    Args:
        row: The whole row.
        characters: How many characters at the start of the row stay unchanged.
        gap: The text to insert wherever something is removed.
    """
    if row.characters() <= characters:
        return row
    turns, texts = row.turns(), row.texts()
    starts = [0, *itertools.accumulate(map(len, texts))]
    early_turns = [turn for turn in turns[:-1] if starts[turn.start] < characters]
    if len(early_turns) < len(turns) - 1:
        last = turns[-1].start
        marked = {**row.messages[last], "content": gap + texts[last]}
        row = replace(row, messages=(*row.messages[:last], marked, *row.messages[last + 1 :]))
        row = row.keeping([*early_turns, turns[-1]])

    kept = sorted({*_THINKING_TAGS, *row.marks, *(media.placeholder for media in row.media)})
    tags = re.compile("|".join(map(re.escape, kept)))

    def shortened(messages: tuple[Message, ...]) -> tuple[Message, ...]:
        starts = itertools.accumulate((len(text_of(message)) for message in messages), initial=0)
        return tuple(
            _without_middle(message, max(characters - start, _END_CHARACTERS), gap, tags)
            for message, start in zip(messages, starts, strict=False)
        )

    replies = {name: shortened(reply) for name, reply in row.replies.items()}
    return replace(row, messages=shortened(row.messages), replies=replies)


def _without_middle(message: Message, head: int, gap: str, tags: re.Pattern[str]) -> Message:
    """Returns the message with only its first `head` characters, its end, and any `tags` between those two parts."""
    text = text_of(message)
    tail = len(text) - _END_CHARACTERS
    if tail - head <= _END_CHARACTERS:
        return message
    inner = [tag for tag in tags.finditer(text) if tag.end() > head and tag.start() < tail]
    if inner:
        head, tail = min(head, inner[0].start()), max(tail, inner[-1].end())
    if message["role"] in CALL_ROLES:  # a huge tool call holds one long string, such as a file to write
        return _call_without_middle(message, head, tail, gap)
    return {**message, "content": text[:head] + gap + "".join(tag[0] for tag in inner) + text[tail:]}


def _call_without_middle(message: Message, head: int, tail: int, gap: str) -> Message:
    """Returns the tool call with `gap` between `head` and `tail`, or unchanged if that would break its JSON.

    Both cuts move to a space, so that no escape sequence is split.
    """
    text = text_of(message)
    shorter = text[: max(text.rfind(" ", 0, head), 0)] + gap + text[text.rfind(" ", 0, tail) + 1 :]
    try:
        json.loads(shorter)
    except ValueError:
        return message
    return {**message, "content": shorter}
