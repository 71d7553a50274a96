"""Conversations outside a host: from a record to a row, and from a row to the messages of a chat template."""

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
from vlm_data_plugin.hosts.records import flatten_content, read_media, without_gaps
from vlm_data_plugin.media.finding import MediaFinder
from vlm_data_plugin.media.images import render_image
from vlm_data_plugin.media.render import as_path, render_video
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import Columns, Decoding, Kind, Media, MediaSource, Record, Row, text_of


@dataclass(frozen=True)
class ChatReader:
    """A `RowReader`. With `reads_all_media`, no encoder will look for media among the other fields of a record."""

    finder: MediaFinder
    media_dir: str
    convert: Callable[[Record], Record]
    config: Config
    reads_all_media: bool

    def __call__(self, record: Record, home: str) -> Row:
        read = partial(read_row, self.finder, self.media_dir, home=home)
        if not self.reads_all_media and not self.config.text_only:
            return read(self.convert(record))
        locate = partial(self.finder.find, roots=[self.media_dir, home])
        return ColumnCheck(self.config, _how_to_read).read(read, self.convert(record), locate)


def _how_to_read(column: str, kind: Kind) -> str:
    return f"Have `convert` rename it to {kind}s."


def read_row(finder: MediaFinder, media_dir: str, record: Record, home: str) -> Row:
    """Returns the row of a record that has the columns of a Hugging Face dataset."""
    record = without_gaps(record)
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
    """A `SampleFormat`, which has the rest of the record beside its messages."""

    finder: MediaFinder
    media_dir: str
    optional_keys = ("system", "tools")
    optional_message_keys = TEMPLATE_KEYS

    def to_sample(self, row: Row) -> Record:
        return {**row.fields, "messages": list(map(dict, row.messages))}

    def to_row(self, sample: Record, home: str) -> Row:
        return read_row(self.finder, self.media_dir, sample, home)


def with_system_prompt(row: Row) -> Row:
    """From the record's `system` column, unless it has a system message, as in the hosts."""
    system = row.fields.get("system")
    if not system or row.messages[0]["role"] == "system":
        return row
    text = flatten_content(system, PLACEHOLDERS, {})
    if not isinstance(text, str):
        raise BadRow(Reason.MALFORMED_RECORD, "its `system` is not text.")
    prompt = match_placeholders(Row(({"role": "system", "content": text},)), PLACEHOLDERS, never_in="system")
    return replace(row, messages=(*prompt.messages, *row.messages))


def chat_messages(row: Row, *, image_paths: bool = False) -> list[dict[str, Any]]:
    """The row as Hugging Face messages, whose typed parts hold its media at the size that fitting chose.

    Images are PIL images, or paths with `image_paths`. A path may name a temporary file, which lasts only as long
    as that string is kept.
    """
    return messages_with(row, partial(open_media, image_paths=image_paths))


def messages_with(row: Row, opener: Callable[[Media], MediaSource]) -> list[dict[str, Any]]:
    """The same, with what `opener` makes of each medium."""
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
