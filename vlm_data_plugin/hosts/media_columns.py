"""Detects a media column that the config does not read, so that a row never silently trains without its media."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, Reason, UnfilledPlaceholder, UnusableRow
from vlm_data_plugin.hosts.records import Locate, without_nulls
from vlm_data_plugin.types import KINDS, Kind, Record, Row

_USUAL_NAME = re.compile(r"(?P<side>rejected_|positive_|negative_)?(?P<kind>image|video|audio)s?(?P<number>_?\d+)?")
_TELLING_NAME = re.compile("image|img|photo|picture|screenshot|frame|video|clip|audio|sound|speech|wav", re.IGNORECASE)
_SEGMENT = ("video_start", "video_end")
_FILE_NAMES: dict[Kind, re.Pattern[str]] = {
    kind: re.compile(rf"[^\n]{{1,1000}}\.({extensions})(\?\S*)?$", re.IGNORECASE)
    for kind, extensions in zip(
        KINDS,
        (
            "avif|bmp|gif|heic|jpe?g|png|tiff?|webp",
            "avi|flv|m4v|mkv|mov|mp4|mpe?g|webm|wmv",
            "aac|flac|m4a|mp3|ogg|opus|wav",
        ),
        strict=True,
    )
}
_EMBEDDED: dict[Kind, tuple[str, ...]] = {
    "image": ("data:image/", "/9j/4", "iVBORw0KGgo"),  # a data URL, a JPEG in base64, or a PNG in base64
    "video": ("data:video/",),
    "audio": ("data:audio/",),
}


@dataclass(frozen=True)
class ColumnCheck:
    """Reads the records of one dataset, and refuses a record whose media would not all reach the model.

    Attributes:
        config: The options of the dataset.
        advice: Takes a column's name and a kind of media, and returns a sentence that tells the user how to make the
            host read that column.
        text_columns: Columns that the host reads as something other than media. They are not checked.
    """

    config: Config
    advice: Callable[[str, Kind], str]
    text_columns: Collection[str | None] = ()

    def read(self, read: Callable[[Record], Row], record: Record, locate: Locate) -> Row:
        """Converts a record to a row, without the columns that `ignore_columns` or `text_only` exclude.

        Args:
            read: Turns a record into a row. It may modify the record that it receives.
            record: The record as the source stores it.
            locate: Finds the file that a string names, or raises BadRow.

        Raises:
            BadRow: If a media column, `video_start` or `video_end` would be ignored, or if `read` refuses the record.
        """
        ignored = {name.strip() for name in self.config.ignore_columns.split(",")}
        record = {name: value for name, value in record.items() if name not in ignored}
        values = {
            name: _first_of(value) for name, value in without_nulls(record).items() if name not in self.text_columns
        }
        columns = {name: kind for name, value in values.items() if (kind := _kind_of(name, value))}
        if self.config.text_only:
            return _read_text(read, record, columns)
        try:
            row = read(record)
        except UnfilledPlaceholder as error:
            unread = [
                name
                for name, kind in columns.items()
                if kind not in error.found and (kind == error.kind or len(columns) == 1)
            ]
            if not unread:
                raise
            raise self._unread(unread[0], columns[unread[0]]) from None

        if row.of_kind("video") and values.keys() & _SEGMENT:
            raise BadRow(
                Reason.UNREAD_SETTING,
                "the row has `video_start` or `video_end`, which the trainer would ignore. Cut the video file to that "
                "segment. If the model should see the whole video, list those columns in the option ignore_columns.",
            )
        for name, kind in columns.items():
            if _is_missing_from(row, name, columns) and _is_media(name, values[name], row, locate):
                raise self._unread(name, kind)
        return row

    def _unread(self, column: str, kind: Kind) -> BadRow:
        return BadRow(
            Reason.UNREAD_COLUMN,
            f"the column {column!r} holds {kind} files, which would not reach the model. {self.advice(column, kind)} "
            "If the model does not need these files, list the column in the option ignore_columns, or set text_only "
            "to true.",
        )


def _is_missing_from(row: Row, column: str, columns: Mapping[str, Kind]) -> bool:
    """Returns whether the row lacks the media of `column`.

    A row that has media may have further columns of files, such as masks. Such a column counts as missing only if it
    has a standard media name, such as `video` or `image_2`.
    """
    usual = _USUAL_NAME.fullmatch(column)
    if usual and usual["side"] and (row.replies or row.others):
        return True
    if not usual or usual["side"] or not row.media:
        return not row.all_media()
    numbered = [match for name in columns if (match := _USUAL_NAME.fullmatch(name)) and match["number"]]
    wanted = sum(match["kind"] == usual["kind"] for match in numbered) if usual["number"] else 1
    return len(row.of_kind(columns[column])) < wanted


def _is_media(column: str, value: Any, row: Row, locate: Locate) -> bool:
    """Returns whether a column's value is media that is meant for the model.

    A value that looks like a file name may also be part of the text, or record where the text came from.
    """
    if not isinstance(value, str) or _embedded_kind(value):
        return True
    if any(value in text for text in row.all_texts()):
        return False
    if _TELLING_NAME.search(column) and any(names.match(value) for names in _FILE_NAMES.values()):
        return True
    try:
        return isinstance(locate(value), str | bytes)
    except UnusableRow:
        return False


def _read_text(read: Callable[[Record], Row], record: Record, columns: Mapping[str, Kind]) -> Row:
    """Reads a record without its media columns and placeholders, so that the media files need not exist."""
    placeholders = re.compile("|".join(f"<{kind}>\n?" for kind in {"image", *columns.values()}))

    def is_media_part(item: object) -> bool:
        return isinstance(item, dict) and any(kind in str(item.get("type")) for kind in KINDS)

    def without_media(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_media(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [without_media(item) for item in value if not is_media_part(item)]
        return placeholders.sub("", value) if isinstance(value, str) else value

    return read({name: without_media(value) for name, value in record.items() if name not in columns}).without_media()


def _first_of(value: Any) -> Any:
    while isinstance(value, list) and value:
        value = value[0]
    return value


def _kind_of(column: str, value: Any) -> Kind | None:
    """Returns the kind of media that a column may hold, judged by the column's name or else by its first value."""
    is_cell = (
        isinstance(value, Mapping)
        and value.keys() <= {"bytes", "path", "array", "sampling_rate"}
        and any(value.values())
    )
    if not (is_cell or isinstance(value, Image.Image) or (isinstance(value, str | bytes) and value)):
        return None
    usual = _USUAL_NAME.fullmatch(column)
    name = value.get("path") if is_cell else value
    for kind in KINDS:
        if usual["kind"] == kind if usual else isinstance(name, str) and _FILE_NAMES[kind].match(name):
            return kind
    if isinstance(value, str):
        return _embedded_kind(value)
    return "image" if isinstance(value, Image.Image) or (is_cell and value.get("bytes")) else None


def _embedded_kind(text: str) -> Kind | None:
    return next((kind for kind, starts in _EMBEDDED.items() if text.startswith(starts)), None)
