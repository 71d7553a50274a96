"""Takes the middle out of long messages, and makes an excerpt of a row that is too large to tokenize."""

import itertools
import json
import re
from collections.abc import Container
from dataclasses import replace

from vlm_data_plugin.fitting.search import last_where
from vlm_data_plugin.types import CALL_ROLES, Message, Row, text_of

FEWEST_CHARACTERS = 64  # that are left of a message; with less, its question would be gone

_GAP = " ... "
_STRUCTURE = ("<think>", "</think>")
_CUT_WORD_AT_END = re.compile(r"(\s\S{0,24}|<[^<>\s]{0,24})\Z")  # or half of a special token
_CUT_WORD_AT_START = re.compile(r"\A(\S{0,24}\s|[^<>\s]{0,24}>)")


def trim(row: Row, characters: int, numbers: Container[int]) -> Row:
    """The messages with these numbers keep so many characters, half at each end. Placeholders and calls all stay.

    The messages of a rejected reply are numbered on from the others.
    """
    kept = {*_STRUCTURE, *row.marks, *(media.placeholder for media in row.media)}
    splitter = re.compile(f"({'|'.join(map(re.escape, sorted(kept)))})")

    def shorten(number: int, message: Message) -> Message:
        if number not in numbers or message["role"] in CALL_ROLES or len(text_of(message)) <= characters:
            return message
        return {**message, "content": _without_middle(splitter.split(text_of(message)), characters)}

    messages = tuple(itertools.starmap(shorten, enumerate((*row.messages, *row.rejected))))
    return replace(row, messages=messages[: len(row.messages)], rejected=messages[len(row.messages) :])


def _without_middle(pieces: list[str], characters: int) -> str:
    """`pieces` are by turns plain text and something that has to stay."""
    start, stop = characters // 2, sum(map(len, pieces[::2])) - characters // 2
    if stop - start <= len(_GAP):
        return "".join(pieces)
    gap = _GAP
    for number in range(0, len(pieces), 2):
        piece = pieces[number]
        if max(start, 0) < min(stop, len(piece)):
            head, tail = piece[: max(start, 0)], piece[stop:]
            pieces[number] = _CUT_WORD_AT_END.sub("", head) + gap + _CUT_WORD_AT_START.sub("", tail)
            gap = ""
        start, stop = start - len(piece), stop - len(piece)
    return "".join(pieces)


def excerpt(row: Row, characters: int) -> Row:
    """About so many characters of the row, from the ends of the conversation and of each message. Itself, if small."""
    if row.characters() <= characters:
        return row
    row = outer_turns(row, characters // 2)
    sizes = list(map(len, row.all_texts()))
    each = last_where(FEWEST_CHARACTERS, max(sizes), lambda cap: sum(min(size, cap) for size in sizes) <= characters)
    row = trim(row, each, range(len(sizes)))
    messages, rejected = (tuple(_excerpt_of_call(m, each) for m in side) for side in (row.messages, row.rejected))
    return replace(row, messages=messages, rejected=rejected)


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


def outer_turns(row: Row, characters: int) -> Row:
    """The first turns and the last, each until they have half of `characters`."""
    turns, texts = row.turns(), row.texts()
    sizes = [sum(len(texts[number]) for number in turn) for turn in turns]
    first, last = (
        1 + sum(total < characters / 2 for total in itertools.accumulate(order)) for order in (sizes, sizes[::-1])
    )
    return row if first + last >= len(turns) else row.keeping([*turns[:first], *turns[-last:]])
