"""Finds pixel coordinates in the text of a row. Shrinking the row's media would make such coordinates wrong.

No rule can tell coordinates from other numbers by the text alone, so the strictness depends on the model:

- Some models ground (state positions) in pixels. Missing a coordinate would then train on wrong answers, while a false
  alarm only keeps an image large. So any adjacent numbers count as coordinates, and so does a number next to a word
  such as "pixel" or "column".
- Other models ground on a scale that ends at 1000. For these models, only a box or a named coordinate above 1000 can be
  in pixels.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vlm_data_plugin.types import Row

_END_OF_RELATIVE_SCALE = 1000
_LARGEST_DIGIT = 9  # single digits, as in "1, 2 or 3" and "[1][2]", are not coordinates unless they are named
_YEARS = range(1500, 2100)
_LONGEST_EXAMPLE = 60  # the most characters that the ledger quotes
_LONGEST_GAP = 80  # the most characters between two adjacent numbers, or between a name and its numbers


def _any_of(*alternatives: str) -> re.Pattern[str]:
    return re.compile("|".join(alternatives), re.IGNORECASE)


# 1,200 and 120,000,000 are one number each, but "(5,300)" and "at 85,305" may be points.
_THOUSANDS = re.compile(r"(?<![\d,.])(?:(?<![(\[])(?<!at )\d{1,2},\d{3}|\d{1,3},\d{3},\d{3})(?!,?-?\d)")
_NEVER_COORDINATES = _any_of(
    r"(?<![a-z\d])\d+(?:[:/-]\d+)+",  # times, dates and ranges
    r"(?<!\d)\d+(?:\.\d+){2,}",  # versions and addresses
    r"[$\u20ac\u00a3\u00a5]\d[\d,.]*",  # prices
    r"(?<![\d.])[\d.]+ ?%",
    r"\\[dt]?frac\{\d+\}\{\d+\}",  # fractions in LaTeX
    r"(?<![\d.])0\d+",  # telephone numbers, and the 000 of 120,000
    r"(?<=\n)\d+[.)] ",  # the items of a list
)

_VALUE = r"\d{1,6}(?:\.\d{1,20})?"
_NUMBER = re.compile(rf"(?<![a-z\d.]){_VALUE}(?=px|[^a-z\d]|\Z)", re.IGNORECASE)
# The text that may separate the numbers of a point or a box: punctuation, a unit, tags, and the names of the numbers.
_SEPARATORS = _any_of(r"px|\\n|</?[a-z_]*", r"""["']\w+\\*["']:|\w+=""", r"""[\s,;|()\[\]{}"'\\>\u3001\u060c\u2212-]""")

_AXIS = r"(?:(?<![a-z])(?<!\d )[cb]?|(?-i:(?<=[a-z])(?=[XY])))[xy](?:_?(?:\d|min|max))?"  # x, y2, xmin, startX
_NAMED_NUMBER = re.compile(
    rf"""(?:{_AXIS}|\bleft|\btop)(?:\\*["']? ?[:=>_]| is|坐标.)[ "'\\-]{{0,4}}(?P<value>{_VALUE})""", re.IGNORECASE
)
_NUMBER_IN_PROSE = _any_of(
    rf"\b(?:pixel|row|column|coordinate)[ :=#]{{1,3}}{_VALUE}",
    rf"(?<![\d.]){_VALUE}(?:[ -]?(?:px|pixels?)\b| ?个?像素)",
    r"(?<!\d)\d+(?:st|nd|rd|th) (?:pixel|row|column)\b",
    rf"(?<![\d.]){_VALUE} (?:from the (?:left|top|right|bottom)|across)\b",
    rf"坐标\D?{_VALUE}",
    r"第 ?\d+ ?[行列]",
)
# The next two patterns match the text just before a group of numbers.
_NAME_OF_POINT = _any_of(
    r"(?:box|point|click|tap|swipe|drag|move_?to|coord|position|polygon|loc_)\w{0,12}(?: at| on| to)?[\W_]{0,40}\Z",
    r"(?:坐标|点击|位置).?\W{0,40}\Z",
)
_OPENING = _any_of(r"(?:\bat |[(\[{<\u3010]|\A)\s*[\u2212-]?\Z")


def find_pixel_coordinates(row: Row, grounds_in_pixels: bool) -> str | None:
    """Returns the first pixel coordinates in a row, as text to quote in a message, or None if the row has none.

    Args:
        row: The row, whose messages, tool calls and other fields are all searched.
        grounds_in_pixels: Whether the model states positions in pixels of its input image.
    """
    for text in _texts([row.messages, list(row.replies.values()), row.fields]):
        # A full-width comma includes its own space, so it is never a thousands separator.
        text = unicodedata.normalize("NFKC", text.replace("\uff0c", ", "))
        text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
        for found in _find_numbers(_NEVER_COORDINATES.sub("#", text)):
            if found.are_pixels(grounds_in_pixels):
                return " ".join(found.text[:_LONGEST_EXAMPLE].split())
    return None


class _Numbers(NamedTuple):
    """Numbers that may be coordinates, on any scale."""

    text: str
    largest: float
    is_named: bool  # marked as coordinates by a name such as `x=`, `bbox` or `click`, or as four numbers in brackets

    def are_pixels(self, grounds_in_pixels: bool) -> bool:
        if grounds_in_pixels:
            return self.largest > (1 if self.is_named else _LARGEST_DIGIT)
        return self.is_named and self.largest > _END_OF_RELATIVE_SCALE


def _find_numbers(text: str) -> Iterator[_Numbers]:
    for group in _groups(text):
        start, end = group[0].start(), group[-1].end()
        before, values = text[max(start - _LONGEST_GAP, 0) : start], [float(number[0]) for number in group]
        # Count the numbers that cannot be years. "On May 5, 2020" has one, and "(2019, 2020)" has none.
        others = sum(value not in _YEARS for value in values)
        is_box = len(group) == 4 and others > 0 and before.rstrip().endswith(("[", "("))
        is_named = is_box or bool(_NAME_OF_POINT.search(before))
        if is_named or others >= (1 if _OPENING.search(before) else 2):
            yield _Numbers(text[start:end], max(values), is_named)
    for match in _NAMED_NUMBER.finditer(text):
        yield _Numbers(match[0], float(match["value"]), is_named=True)
    for match in _NUMBER_IN_PROSE.finditer(text):
        yield _Numbers(match[0], max(map(float, re.findall(_VALUE, match[0]))), is_named=False)


def _groups(text: str) -> Iterator[list[re.Match[str]]]:
    """Yields each run of two or more numbers that have only separators between them."""
    group: list[re.Match[str]] = []
    for number in _NUMBER.finditer(text):
        gap = text[group[-1].end() : number.start()] if group else ""
        if len(gap) > _LONGEST_GAP or _SEPARATORS.sub("", gap):
            yield from [group] if len(group) > 1 else []
            group = []
        group.append(number)
    yield from [group] if len(group) > 1 else []


def _texts(value: object, key: object = "") -> Iterator[str]:
    """Yields every string nested in `value`, and every number or list of numbers as JSON together with its `key`.

    The numbers matter because the arguments of a tool call, for example, can hold coordinates.
    """
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _texts(inner, name)
    elif _is_number(value) or (isinstance(value, list | tuple) and all(map(_is_number, value))):
        yield json.dumps({str(key): value}, ensure_ascii=False)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, key)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)  # `isinstance` would also accept a bool
