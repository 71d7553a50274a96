"""From a record to a row through LLaMA-Factory's converter, and from a row to its processor's columns."""

import copy
import os
from collections import defaultdict
from typing import Any

from llamafactory.data.converter import get_dataset_converter
from llamafactory.extras.constants import AUDIO_PLACEHOLDER, IMAGE_PLACEHOLDER, VIDEO_PLACEHOLDER

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.fit.placeholders import match_placeholders, reveal
from vlm_data_plugin.fit.row import Row
from vlm_data_plugin.hosts.records import read_media
from vlm_data_plugin.media.faults import find_file
from vlm_data_plugin.media.item import KINDS, Kind
from vlm_data_plugin.pipeline.encoder import blaming_the_row
from vlm_data_plugin.sources.base import Record

PLACEHOLDERS: dict[Kind, str] = {"image": IMAGE_PLACEHOLDER, "video": VIDEO_PLACEHOLDER, "audio": AUDIO_PLACEHOLDER}


class RowReader:
    def __init__(self, attributes: Any, data_args: Any, is_multimodal: bool) -> None:
        self._is_multimodal = is_multimodal
        self._attributes = attributes
        self._media_dir = data_args.media_dir if attributes.load_from in ("file", "script") else ""
        self._converter = get_dataset_converter(attributes.formatting, copy.copy(attributes), data_args)
        self._converter._find_medias = lambda column: column  # we look for the files, to say where we looked

    def __call__(self, record: Record) -> Row:
        attributes = self._attributes
        needed = [attributes.prompt, attributes.query] if attributes.formatting == "alpaca" else [attributes.messages]
        if all(record.get(column) is None for column in needed):
            raise BadRow("malformed record", f"it has no {needed[0]!r}, only {', '.join(map(repr, record))}.")
        with blaming_the_row("malformed record"):
            example = self._converter(defaultdict(lambda: None, record))  # as in a table, an absent column is None
        if not example["_prompt"]:
            roles = [message.get(attributes.role_tag) for message in record.get(attributes.messages) or []]
            turns = f"{attributes.user_tag!r} and {attributes.assistant_tag!r}"
            raise BadRow(
                "wrong roles", f"its roles are {roles!r:.200}, but {turns} must take turns and end in an answer."
            )
        system = [{"role": "system", "content": example["_system"]}] if example["_system"] else []
        messages = (*system, *example["_prompt"], *example["_response"])
        if not all(isinstance(message["content"], str) for message in messages):
            raise BadRow("malformed record", "the content of a message is not text.")
        media = [read_media(kind, example[f"_{kind}s"], PLACEHOLDERS[kind], self._locate) for kind in KINDS]
        row = Row(messages, tuple(item for items in media for item in items), fields={"tools": example["_tools"]})
        # No placeholder is filled in a system prompt, and none at all for a text model.
        return match_placeholders(row, PLACEHOLDERS, never_in="system") if self._is_multimodal or row.media else row

    def _locate(self, path: str) -> str:
        return find_file([os.path.join(self._media_dir, path), path])


def to_columns(row: Row, media: dict[Kind, list[Any]]) -> dict[str, list[Any]]:
    """A batch of one, as `preprocess_dataset` takes it."""
    messages = [dict(message) for message in row.messages]
    system = reveal(messages.pop(0)["content"]) if messages[0]["role"] == "system" else ""
    questions = len(messages) - 1 + len(messages) % 2  # a row for prediction may have no answer
    example = {"prompt": messages[:questions], "response": messages[questions:], "system": system}
    example |= {"tools": row.fields.get("tools", ""), **{f"{kind}s": items for kind, items in media.items()}}
    return {f"_{name}": [value] for name, value in example.items()}
