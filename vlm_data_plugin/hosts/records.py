"""The media columns of a record, in the many shapes that users give them."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.media.item import Kind, Media

Locate = Callable[[str], str | bytes]  # the host's rule for finding what a string names

_EMBEDDED = {"image": (bytes, Image.Image), "video": (bytes,), "audio": (bytes, np.ndarray)}


def read_media(kind: Kind, column: Any, placeholder: str, locate: Locate) -> list[Media]:
    items = [] if column is None else column if isinstance(column, list) else [column]
    return [Media(kind, _source(kind, item, locate), placeholder, number) for number, item in enumerate(items)]


def _source(kind: Kind, item: Any, locate: Locate) -> Any:
    if isinstance(item, Mapping) and (item.get("bytes") or item.get("path")):
        item = item.get("bytes") or item["path"]
    if isinstance(item, str | os.PathLike) and item != "":
        return locate(os.fspath(item))
    if isinstance(item, _EMBEDDED[kind]):
        return item
    if kind == "video" and isinstance(item, list) and item:
        return [_source("image", frame, locate) for frame in item]
    raise BadRow("malformed record", f"{item!r:.60} is not a path to {'a' if kind == 'video' else 'an'} {kind} file.")
