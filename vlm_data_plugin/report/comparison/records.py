"""Whether our reader and the host's table found the same record, but for what a table does to every record."""

import json
import math
from collections.abc import Mapping
from datetime import date

from PIL import Image


def first_change(ours: object, theirs: object, path: str = "") -> str | None:
    """A sentence on the first value that differs, or None. `path` is where these two are in their records.

    It overlooks that a table pads with nulls, reorders keys, widens numbers, parses dates, and decodes images and
    nested JSON.
    """
    if _is_null(ours) and _is_null(theirs):
        return None
    if isinstance(theirs, Image.Image) and ours is not None:
        return None
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        children = [(f"{path}.{key}".lstrip("."), ours.get(key), theirs.get(key)) for key in {**theirs, **ours}]
    elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
        children = [(f"{path}[{number}]", ours[number], theirs[number]) for number in range(len(ours))]
    elif _is_same(ours, theirs):
        return None
    else:
        return f"{path} is {ours!r:.80} here and {theirs!r:.80} in stock."

    for child_path, our_child, their_child in children:
        change = first_change(our_child, their_child, child_path)
        if change:
            return change
    return None


def _is_same(ours: object, theirs: object) -> bool:
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, abs_tol=1e-9)
    if isinstance(ours, str) and isinstance(theirs, date):
        return ours[:10] == theirs.isoformat()[:10]  # the day alone
    if isinstance(ours, str) and ours != theirs:
        try:
            return first_change(json.loads(ours), theirs) is None
        except ValueError:
            return False
    return bool(ours == theirs)


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
