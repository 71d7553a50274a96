"""The fields of a record, in the many shapes that users give them."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.types import KINDS, ImageCell, Kind, Media, Record

Locate = Callable[[str], Any]  # finds what a string names
Columns = dict[Kind, list[Any]]

_EMBEDDED = {"image": (bytes, Image.Image), "video": (bytes,), "audio": (bytes, np.ndarray)}


def without_gaps(record: Record) -> Record:
    """null, and the NaN that pandas writes, both mean that a field is absent."""
    return {key: value for key, value in record.items() if not _is_gap(value)}


def as_text(value: Any) -> Any:
    """An answer such as 42 or true is often stored without its quotes."""
    return json.dumps(value) if isinstance(value, int | float) and not _is_gap(value) else value


def flatten_content(content: Any, placeholders: Mapping[Kind, str], inline: Columns) -> Any:
    """A list of typed parts becomes text with placeholders, and the media that it names is added to `inline`."""
    parts = [content] if isinstance(content, Mapping) and "type" in content else content
    if not isinstance(parts, list) or not all(isinstance(part, str | Mapping) for part in parts):
        return as_text(content)
    text = ""
    for part in parts:
        label = "text" if isinstance(part, str) else str(part.get("type"))
        name = label.removeprefix("input_").removeprefix("output_").removesuffix("_url")
        if name == "text" and isinstance(words := part if isinstance(part, str) else as_text(part.get("text")), str):
            text += words
        elif kind := next((kind for kind in KINDS if kind == name), None):
            text += placeholders[kind]
            inline.setdefault(kind, []).extend(_listed(_media_of(part, label, kind)))
        else:
            raise BadRow(
                Reason.MALFORMED_RECORD, f"a message has a part of type {label!r} that is neither text nor media."
            )
    return text


def _media_of(part: Mapping[str, Any], label: str, kind: Kind) -> Any:
    value = next((part[key] for key in (label, kind, f"{kind}_url", "url", "path") if part.get(key) is not None), None)
    if isinstance(value, Mapping) and (value.get("url") or value.get("data")):
        return value.get("url") or f"data:;base64,{value['data']}"
    return [value] if isinstance(value, list) else value  # a list is the frames of one clip


def read_media(kind: Kind, column: Any, inline: Columns, placeholder: str, locate: Locate) -> list[Media]:
    if _listed(column) and inline.get(kind):
        raise BadRow(Reason.MALFORMED_RECORD, f"it has {kind}s both in its messages and in a column.")
    items = _listed(column) or inline.get(kind, [])
    media = [Media(kind, _source(kind, item, locate), placeholder, number) for number, item in enumerate(items)]
    cells = [_listed(item)[0] for item in items]  # of a list of frames, the first
    return [
        replace(item, follows_exif=True, mode=cell.mode) if isinstance(cell, ImageCell) else item
        for item, cell in zip(media, cells, strict=True)
    ]


def _listed(column: Any) -> list[Any]:
    def is_empty(item: Any) -> bool:
        return _is_gap(item) or (isinstance(item, str) and not item)

    return [item for item in (column if isinstance(column, list) else [column]) if not is_empty(_unwrapped(item))]


def _unwrapped(item: Any) -> Any:
    while isinstance(item, Mapping) and item.keys() & {"bytes", "path", "url"}:
        item = item.get("bytes") or item.get("path") or item.get("url")
    return item


def _source(kind: Kind, item: Any, locate: Locate) -> Any:
    item = _unwrapped(item)
    if isinstance(item, str | os.PathLike):
        return locate(os.fspath(item))
    if isinstance(item, _EMBEDDED[kind]):
        return item
    if kind == "video" and isinstance(item, list) and _listed(item):
        return [_source("image", frame, locate) for frame in _listed(item)]
    raise BadRow(Reason.MALFORMED_RECORD, f"its {kind}s hold a {type(item).__name__} where a path is expected.")


def _is_gap(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
