"""Recognises pixel coordinates by their shape, so that the language and the names around them do not matter.

A miss would shrink an image under unchanged numbers, and a false alarm only keeps an image large. So what could be
either counts as coordinates.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from vlm_data_plugin.fit.row import Row

_NUMBER = r"[-+\u2212]?(?:\d{1,6}(?:\.\d{1,20})?|\.\d{1,20})"
_QUOTE = r"""(?:\\{0,3}["'])?"""  # with backslashes where JSON is inside JSON
_SPACE = r"(?:\s|\\{1,2}n){0,40}"
_COMMA = r"[,;\u3001\u060c]"
_VALUE = rf"{_QUOTE}{_NUMBER}(?: ?px)?{_QUOTE}"
_KEY = rf"{_QUOTE}[^\W\d][\w-]{{0,24}}{_QUOTE} ?[:=]{_SPACE}"
_NEXT = rf"(?:{_SPACE}{_COMMA}{_SPACE}|\s{{1,40}})"
_ITEM = rf"(?:{_KEY})?{_VALUE}"
_AXIS = rf"(?:_?(?:\d|min|max)|_[a-z]{{1,12}})?[^\da-z]{{1,12}}?{_NUMBER}"  # what follows x or y in x1: 5, <xmin>5
_AXIS_START = r"(?:(?<![a-z])[cb]?|(?<=[a-z])(?=(?-i:[XY])))"  # x, cx, center_x, startX

_OPEN, _CLOSE = r"[\[({\u3010]", r"[\])}\u3011]"

_SHAPES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # (400, 300), [10, 20, 30, 40], {"left": 4, "top": 3}, click(4, 3, button=
        rf"{_OPEN}{_SPACE}{_ITEM}(?:{_NEXT}{_ITEM}){{1,999}},?{_SPACE}(?:{_CLOSE}|(?<=[, ])\w{{1,24}}=)",
        # <point>400 300</point>, but not the 1,200 in a table's cell
        rf"(?<!<t[dh])>{_SPACE}{_VALUE}(?:{_NEXT}{_VALUE}){{1,999}}{_SPACE}<",
        # x=400 y=300, "ymin": 3, "xmin": 4, <x_400><y_300>
        rf"(?=[bcxy]){_AXIS_START}(?:x{_AXIS}\D{{1,40}}?{_AXIS_START}y|y{_AXIS}\D{{1,40}}?{_AXIS_START}x){_AXIS}",
        # Four named numbers in a row, among other keys.
        rf"[:=]{_SPACE}{_VALUE}(?:{_NEXT}{_KEY}{_VALUE}){{3}}",
        # point="400,300"
        rf"""[:=] ?\\{{0,3}}["']{_NUMBER}(?:[, ] ?{_NUMBER}){{1,999}}\\{{0,3}}["']""",
    )
]
# With no brackets: a pair or a quadruple that ends a sentence, and a message that is little more than one.
_LISTED = re.compile(
    rf"(?=[-\d])(?<![\d.,:/$-])(?<!\d, ){_NUMBER}(?:(?:, ?{_NUMBER}){{3}}|, {_NUMBER})(?=[.\u3002]?(?:\n|\Z)|\. |[\"<])"
)
_SPACED = re.compile(rf"(?:\D{{0,24}}\s)?{_NUMBER}(?: {_NUMBER}|(?: {_NUMBER}){{3}})\.?\s*")
_MILLIONS = re.compile(r"\D*\d{1,3},\d{3},\d{3}(?:\.\d+)?\D*")
_MAGNITUDE = re.compile(r"(?<![a-z\d.])(?:\d+(?:\.\d+)?|\.\d+)", re.IGNORECASE)
_YEARS = range(1900, 2100)
_LONGEST_EXAMPLE = 60


def find_pixel_coordinates(row: Row) -> str | None:
    """The first box or point that has a value above 1. Those on a 0-1000 scale look the same, so they count too."""
    for text in _texts([row.messages, row.rejected, *row.fields.values()]):
        for match in _candidates(unicodedata.normalize("NFKC", text)):  # full-width digits and brackets
            if any(value > 1 for value in _magnitudes(match)):
                return " ".join(match[:_LONGEST_EXAMPLE].split())
    return None


def _candidates(text: str) -> Iterator[str]:
    if not re.search(r"\d", text):
        return
    for shape in _SHAPES:
        yield from (match[0] for match in shape.finditer(text) if not _MILLIONS.fullmatch(match[0]))
    bare = [match[0] for match in (*_LISTED.finditer(text), _SPACED.fullmatch(text)) if match]
    yield from (numbers for numbers in bare if not _is_a_date(_magnitudes(numbers)))


def _is_a_date(values: list[float]) -> bool:
    """As in "May 5, 2020" and "in 2019, 2020"."""
    return values[-1] in _YEARS and all(value in _YEARS or value <= 31 for value in values)


def _magnitudes(text: str) -> list[float]:
    return [float(number) for number in _MAGNITUDE.findall(text)]


def _texts(value: Any) -> Iterator[str]:
    """Every string within `value`, and as JSON its numbers that stand together, such as the arguments of a call."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield json.dumps({str(key): inner for key, inner in value.items() if type(inner) in (int, float)})
        yield from _texts(list(value.values()))
    elif isinstance(value, list | tuple):
        if all(type(inner) in (int, float) for inner in value):
            yield json.dumps(value[:1000])
        for inner in value:
            yield from _texts(inner)
