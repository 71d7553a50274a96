"""Reads the text and the media of a record, in the many formats that datasets use.

A "typed part" is one item of a message's content, such as `{"type": "image", "url": "cat.jpg"}`.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.media.audio import wav_of
from vlm_data_plugin.types import KINDS, ClassNumber, Columns, ImageCell, Kind, Media, MediaSource, Message, Record

Locate = Callable[[str], MediaSource]  # finds the file that a path or URL names

_KINDS_BY_NAME: dict[str, Kind] = {kind: kind for kind in KINDS}
_FRAME = re.compile(r"\.(bmp|jpe?g|png)$", re.IGNORECASE)
_EMBEDDED = {"image": (bytes, Image.Image), "video": (bytes,), "audio": (bytes, np.ndarray)}
# Settings in a typed part that qwen-vl-utils or transformers would obey. No trainer passes these settings on.
_SETTINGS = {
    "audio_end", "audio_start", "fps", "max_frames", "max_pixels", "min_frames", "min_pixels", "nframes", "num_frames",
    "raw_fps", "resized_height", "resized_width", "sample_fps", "total_pixels", "video_end", "video_start",
}  # fmt: skip


def without_nulls(record: Record) -> Record:
    """Returns the record without its absent fields. Both null and the NaN that pandas writes mean "absent"."""
    return {key: value for key, value in record.items() if not _is_gap(value)}


def as_text(value: Any) -> Any:
    """Converts a number or a boolean to text, and a class number to the class's name. Other values are unchanged.

    Datasets often store an answer such as 42 or true without quotes, and a class as its number.
    """
    if isinstance(value, ClassNumber):
        return value.name
    return json.dumps(value) if isinstance(value, int | float) and not _is_gap(value) else value


def as_answer(value: Any) -> Any:
    """Converts the value of an answer column to text, or to a list if the column holds several answers.

    A list of numbers, such as a box, or a dictionary that is not a typed part becomes JSON text.

    Raises:
        BadRow: If the answer is a list of several classes.
    """
    is_numbers = (
        isinstance(value, list) and value and not any(isinstance(each, str | dict | ClassNumber) for each in value)
    )
    if is_numbers or (isinstance(value, dict) and not is_typed_part(value)):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, list) and any(isinstance(each, ClassNumber) for each in value) and len(value) > 1:
        raise BadRow(Reason.MALFORMED_RECORD, "the row's answer is a list of classes. Save the answer as text.")
    if isinstance(value, list):  # VQAv2 has a dictionary for each annotator's answer
        return [as_text(each.get("answer", each) if isinstance(each, dict) else each) for each in value]
    return as_text(value)


def in_current_form(message: Message) -> Record:
    """Returns a copy of an OpenAI message with parsed `tool_calls`, converting the older `function_call` too.

    Raises:
        BadRow: If a tool call is not valid JSON or has no name.
    """
    current = dict(message)
    if current.get("function_call"):
        current["tool_calls"] = [parsed_json(current.pop("function_call"), "a message's `function_call`")]
    if current.get("tool_calls"):
        current["tool_calls"] = parse_tool_calls(current)
    if current.get("role") == "tool" and current.get("content") is None:
        current["content"] = ""
    return current


def clean_role(role: Any, known: Iterable[str]) -> Any:
    """Returns the known role that differs from `role` only in case or in spaces, or else `role`."""
    names = list(known)
    role = "system" if role == "developer" and role not in names else role  # OpenAI's newer name for "system"
    alike = (name for name in names if isinstance(role, str) and name.strip().lower() == role.strip().lower())
    return role if role in names else next(alike, role)


def parsed_json(value: Any, what: str) -> Any:
    """Parses `value` as JSON if it is a string, and otherwise returns it unchanged.

    Tables store a value as JSON text if the value has no fixed schema.

    Raises:
        BadRow: If the string is not valid JSON. The message calls the value `what`.
    """
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise BadRow(Reason.MALFORMED_RECORD, f"{what} is not valid JSON.") from None


def parse_tool_calls(message: Message) -> list[Record]:
    """Returns a message's `tool_calls` with their arguments as dictionaries. OpenAI's API returns them as JSON text.

    Raises:
        BadRow: If a tool call is not valid JSON or has no name.
    """
    given = parsed_json(message.get("tool_calls") or [], "a message's `tool_calls`")
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function") or call if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise BadRow(Reason.MALFORMED_RECORD, "one of the row's `tool_calls` has no name.")
        arguments = parsed_json(function.get("arguments") or {}, "the `arguments` of one of the row's `tool_calls`")
        outer = {"type": "function"} if function is call else call
        calls.append({**outer, "function": {**function, "arguments": arguments}})
    return calls


def is_typed_part(value: object) -> bool:
    """Returns whether a value is a typed part: a text, image, video or audio item of a message.

    A tool's result may be any JSON that has a `type` key, so a value with unknown keys does not count as a part.
    """
    if not isinstance(value, Mapping):
        return False
    label = str(value.get("type"))
    kind = _name_of(label)
    known = {"type", "text", "index", "url", "path", "data", "mimeType", label, *KINDS, *_SETTINGS}
    known |= {f"{each}_url" for each in KINDS}
    return kind in ("text", *KINDS) and known.issuperset(without_nulls(dict(value)))


def flatten_result(content: Any, placeholders: Mapping[Kind, str], inline: Columns) -> Any:
    """Returns a tool's result as text. Typed parts go through `flatten_content`, and other values become JSON text."""
    parts = content if isinstance(content, list) else [content]
    if parts and all(map(is_typed_part, parts)):
        return flatten_content(parts, placeholders, inline)
    return content if isinstance(content, str | None) else json.dumps(content, ensure_ascii=False, default=str)


def flatten_content(content: Any, placeholders: Mapping[Kind, str], inline: Columns) -> Any:
    """Converts a message's typed parts to text with a placeholder for each image, video or audio file.

    Args:
        content: A typed part, or a list of typed parts and strings. Any other content only goes through `as_text`, so
            the caller must check that the result is a string.
        placeholders: The placeholder to write for each kind of media.
        inline: Collects the files that the parts name, by kind. This function appends to it.

    Raises:
        BadRow: If a part is neither text nor media, or has a setting that the trainer would ignore.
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
        name = _name_of(label)
        words = as_text(part.get("text")) if name == "text" else None
        if isinstance(words, str):
            text += words
        elif name in _KINDS_BY_NAME:
            kind = _KINDS_BY_NAME[name]
            _refuse_settings(part, kind)
            text += placeholders[kind]
            inline.setdefault(kind, []).extend(_listed(_media_of(part, label, kind)))
        elif "role" in part:
            raise BadRow(
                Reason.MALFORMED_RECORD, "the row has messages where a text is expected. Map that column as messages."
            )
        else:
            raise BadRow(
                Reason.MALFORMED_RECORD, f"a message has a part of type {label!r} that is neither text nor media."
            )
    return text


def _name_of(label: str) -> str:
    return label.removeprefix("input_").removeprefix("output_").removesuffix("_url")


def _refuse_settings(part: Mapping[str, Any], kind: Kind) -> None:
    settings = sorted(_SETTINGS.intersection(without_nulls(dict(part))))
    if settings:
        raise BadRow(
            Reason.UNREAD_SETTING,
            f"a message's {kind} part has {', '.join(settings)}, which the trainer would ignore. Cut or resize the "
            "file, set media limits in per_dataset, or in ms-swift use `chat_template_kwargs`. Then remove the "
            "ignored keys from the part.",
        )


def _media_of(part: Mapping[str, Any], label: str, kind: Kind) -> MediaSource:
    """Returns the file that a typed part names, in the form that a media column would have."""
    keys = (label, kind, f"{kind}_url", "url", "path")
    value = next((part[key] for key in keys if part.get(key) is not None), None)
    if value is None and part.get("data"):  # the format that MCP servers use
        value = part
    if isinstance(value, Mapping):
        if value.get("url"):
            return value["url"]
        if value.get("data"):
            return f"data:;base64,{value['data']}"
    return [value] if isinstance(value, list) else value  # a list holds the frames of one video


def read_media(kind: Kind, column: object, inline: Columns, placeholder: str, locate: Locate) -> list[Media]:
    """Returns a record's media of one kind, from its media column or from its messages. No file is opened.

    Args:
        kind: The kind of media to read.
        column: The value of the record's column for this kind: one item, a list of items, or None.
        inline: The files that `flatten_content` collected from the record's messages.
        placeholder: The placeholder that marks this kind of media in the text.
        locate: Finds the file that a path or URL names.

    Raises:
        BadRow: If both the column and the messages have files, an item has the wrong type, or `locate` fails.
    """
    in_column, in_messages = _listed(column), inline.get(kind, [])
    if kind == "video" and in_column and all(isinstance(item, str) and _FRAME.search(item) for item in in_column):
        in_column = [in_column]  # the frames of one video
    if in_messages and not all(isinstance(item, Media) for item in in_column):
        raise BadRow(Reason.MALFORMED_RECORD, f"the row has {kind}s both in its messages and in a column.")
    found = []
    for number, item in enumerate([*in_column, *in_messages]):
        if isinstance(item, Media):  # already read: it comes from a transform, or from the other side of a pair
            found.append(replace(item, number=number))
            continue
        media = Media(kind, _source(kind, item, locate), placeholder, number)
        cell = _listed(item)[0]  # the item itself, or the first frame of a list of frames
        if isinstance(cell, ImageCell):
            media = replace(media, follows_exif=True, mode=cell.mode)
        found.append(media)
    return found


def _listed(column: object) -> list[MediaSource]:
    """Returns the non-empty items of a column, which may hold a single item or a list."""
    items = column if isinstance(column, list) else [column]
    return [item for item in items if not _is_empty(_unwrapped(item))]


def _is_empty(item: object) -> bool:
    return _is_gap(item) or (isinstance(item, str) and not item)


def _unwrapped(item: MediaSource) -> MediaSource:
    """Returns the bytes, path or URL inside the dictionary in which a table stores a file. Audio samples become WAV."""
    if isinstance(item, Mapping) and item.get("array") is not None and item.get("sampling_rate"):
        return wav_of(item["array"], item["sampling_rate"])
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
    raise BadRow(Reason.MALFORMED_RECORD, f"the row's {kind}s hold a {type(item).__name__} where a path is expected.")


def _is_gap(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
