"""Recognises pixel coordinates by their shape, so that the language and the names around them do not matter.

A miss would shrink an image under unchanged numbers, and a false alarm only keeps an image large. So what could be
either counts as coordinates.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping

from vlm_data_plugin.types import Row

# The pieces of the patterns below. Their repeats are bounded, which keeps the search quick in a long text.
_NUMBER = r"[-+\u2212]?(?:\d{1,6}(?:\.\d{1,20})?|\.\d{1,20})"
_QUOTE = r"""\\{0,3}["']"""  # with backslashes where JSON is inside JSON
_SPACE = r"(?:\s|\\{1,2}n){0,40}"
_VALUE = rf"(?:{_QUOTE})?{_NUMBER}(?: ?px)?(?:{_QUOTE})?"
_NAME = r"[^\W\d][\w-]{0,24}"
_KEY = rf"(?:{_QUOTE})?{_NAME}(?:{_QUOTE})? ?[:=]{_SPACE}"
_NEXT = rf"(?:{_SPACE}[,;\u3001\u060c]{_SPACE}|\s{{1,40}})"  # between items, with Chinese and Arabic commas
_ITEM = rf"(?:{_KEY})?{_VALUE}"
_LABEL = rf"""(?:{_KEY})?{_QUOTE}[^"'\\]{{0,60}}{_QUOTE}"""
_OPEN, _CLOSE = r"[\[({<\u3010]", r"(?:\\right)?[\])}>\u3011]"
_TAG = r"</?[a-z_]{0,16}>?"
_AXIS = rf"(?:_?(?:\d|min|max)|_[a-z]{{1,12}})?(?: [a-z]{{2,3}} |[^\da-z]{{1,12}}?){_NUMBER}"  # x1: 5, <xmin>5, x is 5
_AXIS_START = r"(?:(?<![a-z])[cb]?|(?<=[a-z])(?=(?-i:[XY])))"  # x, cx, center_x, startX
_ALONE = r"(?=[-\d])(?<![\w.,:/$\u20ac\u00a3\u00a5-])"  # not the rest of a name, a price, a date or a longer number


def _compiled(*patterns: str) -> list[re.Pattern[str]]:
    return [re.compile(pattern, re.IGNORECASE) for pattern in patterns]


# Shapes that prose does not have.
_CERTAIN = _compiled(
    # (400, 300), [10, 20, 30, 40], {"left": 4, "top": 3}, ["cat", 4, 3], click(4, 3, button=
    rf"{_OPEN}{_SPACE}(?:{_LABEL}{_NEXT})?{_ITEM}(?:{_NEXT}{_ITEM}){{1,999}}"
    rf"(?:,?{_SPACE}{_CLOSE}|{_NEXT}(?:{_LABEL}|\w{{1,24}}=))",
    # x=400 y=300, "ymin": 3, "xmin": 4, <x_400><y_300>, but not the x of 2 x 3
    rf"(?=[bcxy])(?<!\d )(?<!\d){_AXIS_START}"
    rf"(?:x{_AXIS}\D{{1,40}}?{_AXIS_START}y|y{_AXIS}\D{{1,40}}?{_AXIS_START}x){_AXIS}",
    # Named numbers in a row: two in JSON, in code or with their unit, or four anywhere.
    rf"(?:={_NUMBER}|\dpx){_NEXT}{_KEY}{_NUMBER}",
    rf""":{_SPACE}{_NUMBER},{_SPACE}{_QUOTE}{_NAME}{_QUOTE}:{_SPACE}{_NUMBER}""",
    rf"[:=]{_SPACE}{_VALUE}(?:{_NEXT}(?:- )?{_KEY}{_VALUE}){{3}}",
)
# Shapes that dates and counts can have too, which `_is_prose` tells apart.
_LIKELY = _compiled(
    # <point>400 300</point>, point="400,300"
    rf">{_SPACE}{_VALUE}(?:{_NEXT}{_VALUE}){{1,999}}{_SPACE}<",
    rf"[:=] ?{_QUOTE}{_NUMBER}(?:[, ] ?{_NUMBER}){{1,999}}{_QUOTE}",
    # Four numbers with no word between: 10 20 30 40, | 10 | 20 | 30 | 40 |, <loc_10><loc_20><loc_30><loc_40>
    rf"(?=[-\d])(?<![\d.,:/$-]){_NUMBER}(?:(?:[\s,;|>]|- |{_TAG}(?![a-z_>])){{1,12}}{_NUMBER}(?!\d)){{3,999}}",
    # tap 540 1200
    r"(?=\d)(?<![\d.,:/$-])(?<!\d )\d{3,4} \d{3,4}(?!\d|[ .,:/-]\d)",
    # A message that is little more than a point: click 400 300
    rf"\A(?:\D{{0,24}}\s)?{_NUMBER} {_NUMBER}\.?\s*\Z",
    r"\A\s*\d{3,4},\d{3,4}\s*\Z",
)
# A pair in a sentence, unless it is part of a longer list.
_PAIR = re.compile(rf"{_ALONE}(?<!\d, ){_NUMBER}, {_NUMBER}(?![\d%]|[.,:/-]\d|,? \$?\d)", re.ASCII)
# 1,200 and 120,000,000, which are one number each. (5,300) may be a point.
_THOUSANDS = re.compile(r"(?=\d)(?<![\d,.])(?<!,-)(?:\d{1,2},\d{3}(?! ?[)\]\u3011])|\d{1,3},\d{3},\d{3})(?!,?-?\d)")
_MAGNITUDE = re.compile(r"(?<![a-z\d.])(?:\d+(?:\.\d+)?|\.\d+)", re.IGNORECASE)
_YEARS = frozenset(range(1500, 2100))
_LARGEST_COUNT = 100  # in a list in prose
_LONGEST_EXAMPLE = 60  # characters that are quoted in the ledger


def find_pixel_coordinates(row: Row) -> str | None:
    """The first box or point that has a value above 1. Those on a 0-1000 scale look the same, so they count too."""
    for text in _texts([row.messages, row.rejected, *row.fields.values()]):
        # A full-width comma carries its own space, and so is no thousands separator.
        text = unicodedata.normalize("NFKC", text.replace("\uff0c", ", "))
        text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
        for match in _boxes_and_points(text):
            if any(value > 1 for value in _magnitudes(match)):
                return " ".join(match[:_LONGEST_EXAMPLE].split())
    return None


def _boxes_and_points(text: str) -> Iterator[str]:
    """The stretches of text that look like coordinates, on any scale."""
    if not re.search(r"\d", text):
        return
    for pattern in _CERTAIN:
        for match in pattern.finditer(text):
            yield match[0]
    for pattern in (*_LIKELY, _PAIR):
        for match in pattern.finditer(text):
            if not _is_prose(match[0], following=text[match.end() : match.end() + 12]):
                yield match[0]


def _is_prose(numbers: str, following: str) -> bool:
    """Whether numbers with nothing round them read as a date, as years or as counts."""
    values = _magnitudes(numbers)
    is_enclosed = not numbers[-1].isdigit() and numbers[-1] != "."  # as by a tag or a quote
    if not values or is_enclosed:
        return False
    is_date = values[-1] in _YEARS and all(value in _YEARS or value <= 31 for value in values)  # May 5, 2020
    goes_on = following[:2].strip().isalpha()
    opens_with_a_year = len(values) == 2 and values[0] in _YEARS and goes_on  # In 2019, 300 people
    are_counts = max(values) <= _LARGEST_COUNT and values == sorted(values)  # pages 12, 13
    has_a_last_item = bool(re.match(r",? \w{1,4} \$?\d", following))  # 120, 150 or 200
    is_list = ", " in numbers and (are_counts or has_a_last_item)
    return is_date or opens_with_a_year or is_list


def _magnitudes(text: str) -> list[float]:
    """The numbers in it, without their signs. The digit in a name such as x1 is not one."""
    return [float(number) for number in _MAGNITUDE.findall(text)]


def _texts(value: object) -> Iterator[str]:
    """Every string within `value`, and as JSON its numbers that stand together, such as the arguments of a call."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield json.dumps({str(key): inner for key, inner in value.items() if _is_number(inner)})
        yield from _texts(list(value.values()))
    elif isinstance(value, list | tuple):
        if all(_is_number(inner) for inner in value):
            yield json.dumps(value[:1000])
        for inner in value:
            yield from _texts(inner)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)  # `isinstance` would let a bool in
