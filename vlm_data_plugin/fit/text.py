"""Trims the text of a row, and guesses whether it holds pixel coordinates."""

import re
from dataclasses import replace

from vlm_data_plugin.fit.row import Message, Row, text_of

_STRUCTURE = ("<think>", "</think>")
_CALL_ROLES = ("function", "tool_call")  # their content is JSON, which a cut would break

_NUMBER = r"\s*(\d+(?:\.\d+)?)\s*"
_COORDINATES = re.compile(
    "|".join(
        [
            rf"[\[(>]{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}[\])<]",  # [x1, y1, x2, y2]
            rf"\({_NUMBER},{_NUMBER}\)\s*,\s*\({_NUMBER},{_NUMBER}\)",  # (x1,y1),(x2,y2)
            rf"(?:box|point|coord|click|tap|position|location)[^\d\n]{{0,24}}[\[(>]{_NUMBER}[, ]{_NUMBER}[\])<]",
            rf"\bx\d?[\"']?\s*[=:]\s*[\"']?{_NUMBER}[\"']?[\s,]*[\"']?y\d?[\"']?\s*[=:]\s*[\"']?{_NUMBER}",
            rf"\A\s*[\[(]{_NUMBER},{_NUMBER}[\])]\.?\s*\Z",  # a message that is only a point
        ]
    ),
    re.IGNORECASE,
)


def holds_pixel_coordinates(row: Row) -> bool:
    """Boxes or points with a value above 1. Those on a 0-1000 scale look the same, so they count too."""
    matches = (match for text in row.all_texts() for match in _COORDINATES.finditer(text))
    return any(float(number) > 1 for match in matches for number in match.groups() if number)


def trim(row: Row, characters: int, keep_end_of_prompts: bool) -> Row:
    """Cuts each message to so many characters, not counting placeholders, which all stay."""
    kept = {*_STRUCTURE, *row.marks, *(media.placeholder for media in row.media)}
    splitter = re.compile(f"({'|'.join(map(re.escape, sorted(kept)))})")

    def shorten(message: Message) -> Message:
        if message["role"] in _CALL_ROLES or len(text_of(message)) <= characters:
            return message
        from_end = keep_end_of_prompts and message["role"] != "assistant"
        pieces, left = splitter.split(text_of(message)), characters
        plain = range(0, len(pieces), 2)
        for i in reversed(plain) if from_end else plain:
            pieces[i] = pieces[i][max(len(pieces[i]) - left, 0) :] if from_end else pieces[i][:left]
            left -= len(pieces[i])
        return {**message, "content": "".join(pieces)}

    return replace(row, messages=tuple(map(shorten, row.messages)), rejected=tuple(map(shorten, row.rejected)))
