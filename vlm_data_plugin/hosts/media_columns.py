"""Notices a column of media that a config does not read, which would otherwise train as text alone."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from PIL import Image

from vlm_data_plugin.errors import BadRow, Reason, UnfilledPlaceholder
from vlm_data_plugin.hosts.records import without_gaps
from vlm_data_plugin.types import KINDS, Kind, Record, Row

Advice = Callable[[str, Kind], str]  # says how to have the host read a column as media of a kind

_USUAL_NAMES: dict[str, Kind] = {name: kind for kind in KINDS for name in (kind, f"{kind}s")}
_EXTENSIONS: dict[Kind, str] = {
    "image": "avif|bmp|gif|heic|jpe?g|png|tiff?|webp",
    "video": "avi|flv|m4v|mkv|mov|mp4|mpe?g|webm|wmv",
    "audio": "aac|flac|m4a|mp3|ogg|opus|wav",
}
_FILE_NAMES = {
    kind: re.compile(rf"data:{kind}/|[^\n]{{1,1000}}\.({extensions})(\?\S*)?$", re.IGNORECASE)
    for kind, extensions in _EXTENSIONS.items()
}


def read_with_all_media(
    read: Callable[[Record], Row],
    record: Record,
    advice: Advice,
    *,
    is_text_only: bool,
    text_columns: Collection[str | None] = (),
    expected: Collection[Kind] = (),
) -> Row:
    """Returns `read(record)`, unless the row would lack media that the record has.

    A row that has media may have further columns of files, such as masks or the source of a frame.

    Args:
        read: Turns a record into a row.
        record: The record, which `read` may use up.
        advice: Ends the message of the error.
        is_text_only: Whether the user has asked to leave all media out.
        text_columns: Columns that are known to be read as text.
        expected: Kinds of media that the config reads from a column which this record lacks.

    Raises:
        BadRow: With the name of the column that is not read.
    """
    kinds = {name: _kind_of(name, value) for name, value in without_gaps(record).items() if name not in text_columns}
    columns = {name: kind for name, kind in kinds.items() if kind}
    if is_text_only:
        return _read_text(read, record, columns)
    values = {name: record[name] for name in columns}
    try:
        row = read(record)
    except UnfilledPlaceholder as error:
        fitting = [name for name, kind in columns.items() if f"<{kind}>" in error.detail or len(columns) == 1]
        unread = [name for name in fitting if columns[name] not in error.found]
        if not unread:
            raise
    else:
        found = {media.kind for media in row.media}
        unread = [
            name
            for name, kind in columns.items()
            if (not found or (kind in expected and kind not in found and name in _USUAL_NAMES))
            and not any(str(values[name]) in text for text in row.all_texts())
        ]
        if not unread:
            return row
    name, kind = unread[0], columns[unread[0]]
    raise BadRow(
        Reason.UNREAD_COLUMN,
        f"its column {name!r} holds {kind} files, which would not reach the model. {advice(name, kind)} To train on "
        "the text alone, set the option text_only to true.",
    )


def _read_text(read: Callable[[Record], Row], record: Record, columns: Mapping[str, Kind]) -> Row:
    """Drops the columns with their placeholders, so that the files need not exist."""
    placeholders = re.compile("|".join(f"<{kind}>\n?" for kind in {"image", *columns.values()}))

    def without_media(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_media(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [without_media(item) for item in value if not _is_media_part(item)]
        return placeholders.sub("", value) if isinstance(value, str) else value

    return read({name: without_media(value) for name, value in record.items() if name not in columns}).without_media()


def _is_media_part(item: object) -> bool:
    return isinstance(item, dict) and any(kind in str(item.get("type")) for kind in KINDS)


def _kind_of(name: str, value: Any) -> Kind | None:
    """Goes by the name of a column, or else by its first value."""
    while isinstance(value, list) and value:
        value = value[0]
    is_cell = isinstance(value, Mapping) and bool(value.get("bytes") or value.get("path")) and len(value) <= 2
    if not (is_cell or isinstance(value, Image.Image) or (isinstance(value, str | bytes) and value)):
        return None
    if name in _USUAL_NAMES:
        return _USUAL_NAMES[name]
    text = value.get("path") if is_cell else value
    kind = next((kind for kind, names in _FILE_NAMES.items() if isinstance(text, str) and names.match(text)), None)
    is_embedded = isinstance(value, Image.Image) or (is_cell and bool(value.get("bytes")))
    return kind or ("image" if is_embedded else None)
