"""Whether our reader and the host's table found the same record, but for what a table does to every record."""

import json
import math
from collections.abc import Mapping
from datetime import date
from typing import Any

from PIL import Image


def first_change(ours: Any, theirs: Any, path: str = "") -> str | None:
    """A table pads with nulls, reorders keys, widens numbers, parses dates, and decodes images and nested JSON."""
    if _is_null(ours) and _is_null(theirs):
        return None
    if isinstance(theirs, Image.Image) and ours is not None:
        return None
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        pairs = [(f"{path}.{key}".lstrip("."), ours.get(key), theirs.get(key)) for key in {**theirs, **ours}]
    elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
        pairs = [(f"{path}[{number}]", *pair) for number, pair in enumerate(zip(ours, theirs, strict=True))]
    else:
        return None if _is_same(ours, theirs) else f"{path} is {ours!r:.80} here and {theirs!r:.80} in stock."
    return next(filter(None, (first_change(mine, other, place) for place, mine, other in pairs)), None)


def _is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, abs_tol=1e-9)
    if isinstance(ours, str) and isinstance(theirs, date):
        return ours[:10] == theirs.isoformat()[:10]
    if isinstance(ours, str) and ours != theirs:
        try:
            return first_change(json.loads(ours), theirs) is None
        except ValueError:
            return False
    return bool(ours == theirs)


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
