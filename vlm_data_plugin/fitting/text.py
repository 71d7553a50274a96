"""Makes a row's text shorter by counting characters: to trim its prompts, or as an excerpt of a huge row to measure."""

import itertools
import json
import re
from collections.abc import Container, Iterable
from dataclasses import replace

from vlm_data_plugin.fitting.search import last_where
from vlm_data_plugin.types import CALL_ROLES, Message, Row, text_of

FEWEST_CHARACTERS = 64  # that are left of a message; with less, its question would be gone

_GAP = " ... "
_THINKING_TAGS = ("<think>", "</think>")
_CUT_WORD_AT_END = re.compile(r"(\s\S{0,24}|<[^<>\s]{0,24})\Z")  # or half of a special token
_CUT_WORD_AT_START = re.compile(r"\A(\S{0,24}\s|[^<>\s]{0,24}>)")


def trim(row: Row, characters: int, numbers: Container[int]) -> Row:
    """The messages with these numbers keep so many characters, half at each end. Placeholders and calls all stay.

    The messages of a rejected reply are numbered on from the others.
    """
    kept = {*_THINKING_TAGS, *row.marks, *(media.placeholder for media in row.media)}
    alternatives = "|".join(re.escape(text) for text in sorted(kept))
    splitter = re.compile(f"({alternatives})")  # the group makes `split` return these too

    messages = [*row.messages, *row.rejected]
    for number, message in enumerate(messages):
        if number in numbers and message["role"] not in CALL_ROLES and len(text_of(message)) > characters:
            pieces = splitter.split(text_of(message))
            messages[number] = {**message, "content": _without_middle(pieces, characters)}
    first_rejected = len(row.messages)
    return replace(row, messages=tuple(messages[:first_rejected]), rejected=tuple(messages[first_rejected:]))


def excerpt(row: Row, characters: int) -> Row:
    """About so many characters of the row, from the ends of the conversation and of each message. Itself, if small."""
    if row.characters() <= characters:
        return row
    row = outer_turns(row, characters // 2)
    sizes = [len(text) for text in row.all_texts()]

    def fits(cap: int) -> bool:
        return sum(min(size, cap) for size in sizes) <= characters

    cap = last_where(FEWEST_CHARACTERS, max(sizes), fits)
    row = trim(row, cap, range(len(sizes)))
    messages = tuple(_excerpt_of_call(message, cap) for message in row.messages)
    rejected = tuple(_excerpt_of_call(message, cap) for message in row.rejected)
    return replace(row, messages=messages, rejected=rejected)


def outer_turns(row: Row, characters: int) -> Row:
    """The first turns and the last, each until they have half of `characters`."""
    turns, texts = row.turns(), row.texts()
    sizes = [sum(len(texts[number]) for number in turn) for turn in turns]
    first = _count_to_reach(characters / 2, sizes)
    last = _count_to_reach(characters / 2, reversed(sizes))
    if first + last >= len(turns):
        return row
    return row.keeping([*turns[:first], *turns[-last:]])


def _count_to_reach(goal: float, sizes: Iterable[int]) -> int:
    """How many of `sizes` it takes for their sum to reach `goal`. One more than there are, if it never does."""
    still_short = [total for total in itertools.accumulate(sizes) if total < goal]
    return len(still_short) + 1


def _without_middle(pieces: list[str], characters: int) -> str:
    """`pieces` are by turns plain text and something that has to stay. Only the plain text counts, and is cut."""
    plain_characters = sum(len(piece) for piece in pieces[::2])
    # What is taken out, counted from the start of the current piece.
    start, stop = characters // 2, plain_characters - characters // 2
    if stop - start <= len(_GAP):
        return "".join(pieces)
    gap = _GAP
    for number in range(0, len(pieces), 2):
        piece = pieces[number]
        if max(start, 0) < min(stop, len(piece)):
            head, tail = piece[: max(start, 0)], piece[stop:]
            pieces[number] = _CUT_WORD_AT_END.sub("", head) + gap + _CUT_WORD_AT_START.sub("", tail)
            gap = ""  # it is marked only once
        start, stop = start - len(piece), stop - len(piece)
    return "".join(pieces)


def _excerpt_of_call(message: Message, characters: int) -> Message:
    """A call is huge for one long string, such as a file to write. If the gap falls within that, it is still JSON."""
    if message["role"] not in CALL_ROLES or len(text_of(message)) <= characters:
        return message
    shorter = _without_middle([text_of(message)], characters)
    try:
        json.loads(shorter)
    except ValueError:
        return message
    return {**message, "content": shorter}
