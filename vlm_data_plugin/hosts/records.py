"""Reads the text and the media of a record, in the many shapes that users give them."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.types import KINDS, ImageCell, Kind, Media, MediaSource, Record

Locate = Callable[[str], MediaSource]  # finds what a string names
Columns = dict[Kind, list[MediaSource]]  # the media of one row, by kind

_KINDS_BY_NAME: dict[str, Kind] = {kind: kind for kind in KINDS}
_EMBEDDED = {"image": (bytes, Image.Image), "video": (bytes,), "audio": (bytes, np.ndarray)}


def without_gaps(record: Record) -> Record:
    """null, and the NaN that pandas writes, both mean that a field is absent."""
    return {key: value for key, value in record.items() if not _is_gap(value)}


def as_text(value: Any) -> Any:
    """An answer such as 42 or true is often stored without its quotes."""
    return json.dumps(value) if isinstance(value, int | float) and not _is_gap(value) else value


def flatten_content(content: Any, placeholders: Mapping[Kind, str], inline: Columns) -> Any:
    """A list of typed parts becomes text with placeholders, and the media that it names is added to `inline`.

    Other content only goes through `as_text`, so the caller has to check that it got text.
    """
    parts = [content] if isinstance(content, Mapping) and "type" in content else content
    if not isinstance(parts, list) or not all(isinstance(part, str | Mapping) for part in parts):
        return as_text(content)
    text = ""
    for part in parts:
        if isinstance(part, str):
            text += part
            continue
        label = str(part.get("type"))
        name = label.removeprefix("input_").removeprefix("output_").removesuffix("_url")
        words = as_text(part.get("text")) if name == "text" else None
        if isinstance(words, str):
            text += words
        elif name in _KINDS_BY_NAME:
            kind = _KINDS_BY_NAME[name]
            text += placeholders[kind]
            inline.setdefault(kind, []).extend(_listed(_media_of(part, label, kind)))
        else:
            raise BadRow(
                Reason.MALFORMED_RECORD, f"a message has a part of type {label!r} that is neither text nor media."
            )
    return text


def _media_of(part: Mapping[str, Any], label: str, kind: Kind) -> MediaSource:
    """What a typed part names, in the form of a media column."""
    keys = (label, kind, f"{kind}_url", "url", "path")
    value = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(value, Mapping):
        if value.get("url"):
            return value["url"]
        if value.get("data"):
            return f"data:;base64,{value['data']}"
    return [value] if isinstance(value, list) else value  # a list is the frames of one video


def read_media(kind: Kind, column: object, inline: Columns, placeholder: str, locate: Locate) -> list[Media]:
    """A record's media of one kind, from its column or else from its messages. None of it is opened."""
    in_column, in_messages = _listed(column), inline.get(kind, [])
    if in_column and in_messages:
        raise BadRow(Reason.MALFORMED_RECORD, f"it has {kind}s both in its messages and in a column.")
    found = []
    for number, item in enumerate(in_column or in_messages):
        if isinstance(item, Media):  # as a transform has left it
            found.append(replace(item, number=number))
            continue
        media = Media(kind, _source(kind, item, locate), placeholder, number)
        cell = _listed(item)[0]  # of a list of frames, the first
        if isinstance(cell, ImageCell):
            media = replace(media, follows_exif=True, mode=cell.mode)
        found.append(media)
    return found


def _listed(column: object) -> list[MediaSource]:
    """The items of a column, which may hold one or a list, less those that are empty."""
    items = column if isinstance(column, list) else [column]
    return [item for item in items if not _is_empty(_unwrapped(item))]


def _is_empty(item: object) -> bool:
    return _is_gap(item) or (isinstance(item, str) and not item)


def _unwrapped(item: MediaSource) -> MediaSource:
    """Tables store a file as a dictionary of its bytes and its path."""
    while isinstance(item, Mapping) and item.keys() & {"bytes", "path", "url"}:
        item = item.get("bytes") or item.get("path") or item.get("url")
    return item


def _source(kind: Kind, item: MediaSource, locate: Locate) -> MediaSource:
    item = _unwrapped(item)
    if isinstance(item, str | os.PathLike):
        return locate(os.fspath(item))
    if isinstance(item, _EMBEDDED[kind]):
        return item
    if kind == "video" and isinstance(item, list) and _listed(item):
        return [_source("image", frame, locate) for frame in _listed(item)]
    raise BadRow(Reason.MALFORMED_RECORD, f"its {kind}s hold a {type(item).__name__} where a path is expected.")


def _is_gap(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
