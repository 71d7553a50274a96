"""Converts a record to a row, and a row to the messages that a chat template takes, without a host."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.fitting.placeholders import match_placeholders, reveal_placeholders
from vlm_data_plugin.hosts.chat.turns import PLACEHOLDERS, TEMPLATE_KEYS, take_messages
from vlm_data_plugin.hosts.media_columns import ColumnCheck
from vlm_data_plugin.hosts.records import flatten_content, read_media, without_nulls
from vlm_data_plugin.media.finding import MediaFinder
from vlm_data_plugin.media.images import render_image
from vlm_data_plugin.media.render import as_path, render_video
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import Columns, Decoding, Kind, Media, MediaSource, Record, Row, text_of


@dataclass(frozen=True)
class ChatReader:
    """The `RowReader` of `open_dataset`.

    Attributes:
        finder: Finds media files.
        media_dir: The first folder in which relative media paths are looked up.
        convert: The user's function that converts a record to the form that `read_row` takes.
        config: The options of this dataset.
        reads_all_media: Whether the encoder gets only the media that this reader finds. If so, a record with media in
            any other column is a bad row. A user's own encoder may read such a column from `Row.fields`.
    """

    finder: MediaFinder
    media_dir: str
    convert: Callable[[Record], Record]
    config: Config
    reads_all_media: bool

    @property
    def media_roots(self) -> list[str]:
        """The folders that a relative media path may start from, apart from the folder of the record's file."""
        return [self.media_dir]

    def __call__(self, record: Record, home: str) -> Row:
        read = partial(read_row, self.finder, self.media_dir, home=home)
        if not self.reads_all_media and not self.config.text_only:
            return read(self.convert(record))
        locate = partial(self.finder.find, roots=[self.media_dir, home])
        return ColumnCheck(self.config, _how_to_read).read(read, self.convert(record), locate)


def _how_to_read(column: str, kind: Kind) -> str:
    return f"Rename the column to `{kind}s` in your `convert` function."


def read_row(finder: MediaFinder, media_dir: str, record: Record, home: str) -> Row:
    """Returns the row of a record in Hugging Face's conversation format. Media files are located, but not opened.

    Relative media paths are looked up in `media_dir` and then in `home`, the folder or archive that holds the record.
    Columns other than the messages and the media become `Row.fields`.

    Raises:
        BadRow: If the record is malformed, a media file is missing, or the placeholders do not match the media.
    """
    record = without_nulls(record)
    inline: Columns = {}
    messages = take_messages(record, inline)
    locate = partial(finder.find, roots=[media_dir, home])
    media = []
    for kind, placeholder in PLACEHOLDERS.items():
        column = record.pop(f"{kind}s", None) or record.pop(kind, None)
        media += read_media(kind, column, inline, placeholder, locate)
    return match_placeholders(Row(messages, tuple(media), fields=record), PLACEHOLDERS)


@dataclass(frozen=True)
class Samples:
    """The `SampleFormat` of `open_dataset`. A user's transform gets `messages` and the record's other fields."""

    finder: MediaFinder
    media_dir: str
    optional_keys = ("system", "tools")
    optional_message_keys = TEMPLATE_KEYS

    def to_sample(self, row: Row) -> Record:
        return {**row.fields, "messages": list(map(dict, row.messages))}

    def to_row(self, sample: Record, home: str) -> Row:
        return read_row(self.finder, self.media_dir, sample, home)


def with_system_prompt(row: Row) -> Row:
    """Returns the row with the record's `system` column as its first message.

    As in the hosts, a row that already starts with a system message is returned unchanged.

    Raises:
        BadRow: If the `system` column is not text.
    """
    system = row.fields.get("system")
    if not system or row.messages[0]["role"] == "system":
        return row
    text = flatten_content(system, PLACEHOLDERS, {})
    if not isinstance(text, str):
        raise BadRow(Reason.MALFORMED_RECORD, "the row's `system` field is not text.")
    prompt = match_placeholders(Row(({"role": "system", "content": text},)), PLACEHOLDERS, never_in="system")
    return replace(row, messages=(*prompt.messages, *row.messages))


def chat_messages(row: Row, *, image_paths: bool = False) -> list[dict[str, Any]]:
    """Converts a row to Hugging Face chat messages, for use in your own `Encoder.encode`.

    Args:
        row: The row that `encode` received.
        image_paths: Whether images are file paths instead of PIL images. A path may name a temporary file, which exists
            only as long as you keep a reference to that string.

    Returns:
        One dictionary for each message, with `role`, `content` and any keys for the template, such as `tool_calls`.
        `content` is a list of typed parts, such as `{"type": "text", "text": ...}` and `{"type": "image", "image":
        ...}`. Images, and videos that are lists of frames, have the size that fitting chose. Video and audio files are
        paths, and a video file keeps its original size.

    Raises:
        BadRow: If an image cannot be read or decoded. Let this error propagate, so that the row is recorded in the
            ledger and skipped.
    """
    return messages_with(row, partial(open_media, image_paths=image_paths))


def messages_with(row: Row, opener: Callable[[Media], MediaSource]) -> list[dict[str, Any]]:
    """Converts a row to Hugging Face chat messages. `opener` returns the value of each image, video or audio part."""
    media = {placeholder: iter(row.of_kind(kind)) for kind, placeholder in PLACEHOLDERS.items()}

    def part(piece: str) -> dict[str, Any]:
        if piece not in media:
            return {"type": "text", "text": reveal_placeholders(piece)}
        item = next(media[piece])
        return {"type": item.kind, item.kind: opener(item)}

    splitter = re.compile(f"({'|'.join(media)})")
    return [
        {"role": message["role"], "content": [part(piece) for piece in splitter.split(text_of(message)) if piece]}
        | {key: message[key] for key in TEMPLATE_KEYS if key in message}
        for message in row.messages
    ]


def open_media(media: Media, how: Decoding | None = None, *, image_paths: bool = False) -> MediaSource:
    """Returns an image, video or audio file in the form that a part of a chat message holds.

    Args:
        media: The item to open.
        how: Which faster paths may be used to decode a PIL image.
        image_paths: Whether to return an image as a path. An image that is not an unchanged file is written to a
            temporary file.

    Returns:
        An RGB PIL image, a list of frames, or a path.
    """
    if media.kind == "video":
        return render_video(media)
    if media.kind == "audio":
        return as_path(media.source)
    if not image_paths:
        return render_image(media, how).convert("RGB")
    if isinstance(media.source, str) and not media.target and not media.blank:
        return media.source
    path = ScratchPath(on_disk=True)
    render_image(media).convert("RGB").save(path.file, "BMP")
    path.file.flush()
    return path
