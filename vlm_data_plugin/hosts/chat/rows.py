"""Conversations outside a host: from a record to a row, and from a row to the messages of a chat template."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.fitting.placeholders import match_placeholders, reveal_placeholders
from vlm_data_plugin.hosts.records import Columns, flatten_content, read_media, without_gaps
from vlm_data_plugin.media.finding import MediaFinder
from vlm_data_plugin.media.images import render_image
from vlm_data_plugin.media.render import as_path, render_video
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import KINDS, Decoding, Kind, Media, MediaSource, Record, Row, text_of

_PLACEHOLDERS: dict[Kind, str] = {kind: f"<{kind}>" for kind in KINDS}
_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


def read_row(
    finder: MediaFinder, media_dir: str, convert: Callable[[Record], Record], record: Record, home: str
) -> Row:
    """A `RowReader`, once its first three arguments are bound."""
    record = without_gaps(convert(record))
    turns = record.pop("messages", None) or record.pop("conversations", None)
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise BadRow(Reason.MALFORMED_RECORD, "it has no list of messages in 'messages' or 'conversations'.")
    inline: Columns = {}
    messages = tuple(_message(turn, inline) for turn in turns)
    locate = partial(finder.find, roots=[media_dir, home])
    media = []
    for kind, placeholder in _PLACEHOLDERS.items():
        column = record.pop(f"{kind}s", None) or record.pop(kind, None)
        media += read_media(kind, column, inline, placeholder, locate)
    return match_placeholders(Row(messages, tuple(media), fields=record), _PLACEHOLDERS)


@dataclass(frozen=True)
class Samples:
    """A `SampleFormat`, which has the rest of the record beside its messages."""

    finder: MediaFinder
    media_dir: str
    optional_keys = ("system", "tools")

    def to_sample(self, row: Row) -> Record:
        return {**row.fields, "messages": list(map(dict, row.messages))}

    def to_row(self, sample: Record, home: str) -> Row:
        return read_row(self.finder, self.media_dir, dict, sample, home)


def _message(turn: Mapping[str, Any], inline: Columns) -> dict[str, Any]:
    role = turn.get("role", turn.get("from"))
    if not isinstance(role, str) or role not in _ROLES:
        raise BadRow(Reason.WRONG_ROLES, f"a message has the role {role!r:.50}, not one of {', '.join(_ROLES)}.")
    content = flatten_content(turn.get("content", turn.get("value")), _PLACEHOLDERS, inline)
    if not isinstance(content, str):
        raise BadRow(Reason.MALFORMED_RECORD, "the content of a message is not text.")
    return {"role": _ROLES[role], "content": content}


def with_system_prompt(row: Row) -> Row:
    """From the record's `system` column, unless it has a system message, as in the hosts."""
    system = row.fields.get("system")
    if not system or row.messages[0]["role"] == "system":
        return row
    text = flatten_content(system, _PLACEHOLDERS, {})
    if not isinstance(text, str):
        raise BadRow(Reason.MALFORMED_RECORD, "its `system` is not text.")
    prompt = match_placeholders(Row(({"role": "system", "content": text},)), _PLACEHOLDERS, never_in="system")
    return replace(row, messages=(*prompt.messages, *row.messages))


def chat_messages(row: Row, *, image_paths: bool = False) -> list[dict[str, Any]]:
    """The row as Hugging Face messages, whose typed parts hold its media at the size that fitting chose.

    Images are PIL images, or paths with `image_paths`. A path may name a temporary file, which lasts only as long
    as that string is kept.
    """
    return messages_with(row, partial(open_media, image_paths=image_paths))


def messages_with(row: Row, opener: Callable[[Media], MediaSource]) -> list[dict[str, Any]]:
    """The same, with what `opener` makes of each medium."""
    media = {placeholder: iter(row.of_kind(kind)) for kind, placeholder in _PLACEHOLDERS.items()}

    def part(piece: str) -> dict[str, Any]:
        if piece not in media:
            return {"type": "text", "text": reveal_placeholders(piece)}
        item = next(media[piece])
        return {"type": item.kind, item.kind: opener(item)}

    splitter = re.compile(f"({'|'.join(media)})")
    return [
        {"role": message["role"], "content": [part(piece) for piece in splitter.split(text_of(message)) if piece]}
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
