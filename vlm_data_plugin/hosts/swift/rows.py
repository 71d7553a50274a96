"""Converts between records, rows and template inputs for ms-swift.

`PreprocessorReader` turns a record into a row with ms-swift's preprocessor, and `to_inputs` turns a row into the input
of a template. `Samples` shows a row to a user's transform as a record in ms-swift's standard format.
"""

import base64
import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from types import SimpleNamespace

import numpy as np

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, MissingMedia, Reason
from vlm_data_plugin.fitting.placeholders import match_placeholders
from vlm_data_plugin.hosts.media_columns import ColumnCheck
from vlm_data_plugin.hosts.pairs import rejected_of
from vlm_data_plugin.hosts.records import (
    as_answer,
    as_text,
    clean_role,
    flatten_content,
    flatten_result,
    in_current_form,
    read_media,
    without_nulls,
)
from vlm_data_plugin.hosts.swift.boxes import marks_of, objects_of
from vlm_data_plugin.hosts.swift.pairs import read_pair, with_rejected_side
from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.versions import IS_3, SftArguments, maps_columns, stage_of
from vlm_data_plugin.hosts.swift.versions import dataset as host
from vlm_data_plugin.hosts.swift.videos import settings_of
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.media.finding import MediaFinder
from vlm_data_plugin.types import Columns, ImageCell, Kind, Media, MediaSource, Message, Record, Row, text_of

PLACEHOLDERS: dict[Kind, str] = {"image": "<image>", "audio": "<audio>", "video": "<video>"}

_ROLES = ("system", "user", "assistant", "tool_call", "tool_response", "tool")
_TEXT_COLUMNS = ("system", "query", "response", "instruction", "input", "output", "rejected_response")
_ANSWERS = ("response", "answer", "output")
_READ_AS = dict.fromkeys(_TEXT_COLUMNS, as_text) | dict.fromkeys(("response", "output"), as_answer)
_MEDIA = ("images", "videos", "audios")
_SIDES = ("rejected_", "positive_", "negative_")  # the prefixes of the columns of a row's further sequences
_LAST_RESORTS = ("text", "content")  # other columns that ms-swift accepts as the answer
_MARKED = ("bbox", "image_id", "ref")  # the keys of `objects` that become the row's marks
_INLINE_IMAGE = re.compile("<img>(.+?)</img>")
_SHORTEST_BASE64 = 64  # a shorter string that names no file counts as a wrong path, even if it is valid base64


class PreprocessorReader:
    """A `RowReader` that runs ms-swift's preprocessor on one record of a dataset at a time.

    A record that the preprocessor would drop raises BadRow.

    Args:
        preprocessor: The dataset's preprocessor, or None if the records are already in the standard format.
        name: The dataset's path or ID, which ms-swift 4 adds to each record as `dataset`.
        args: ms-swift's arguments.
        finder: Finds the media files that records name.
        config: The options of this dataset.
    """

    def __init__(
        self,
        preprocessor: host.RowPreprocessor | None,
        name: str,
        args: SftArguments,
        finder: MediaFinder,
        config: Config,
    ) -> None:
        self._preprocessor = preprocessor
        self._name = name
        self._args = args
        self._finder = finder
        self._config = config
        media = {*_MEDIA, *(side + name for side in _SIDES for name in _MEDIA if config.text_only)}
        self._check = ColumnCheck(config, _how_to_map, set(host.RowPreprocessor.standard_keys) - media)
        self._choose = cache(self._preprocessor_for)

    def __call__(self, record: Record, home: str = "") -> Row:
        def read(record: Record) -> Row:
            return self.row_of(self.standardise(record), home)

        if not self._args.remove_unused_columns and not self._config.text_only:  # the template gets every column
            return read(record)
        return self._check.read(read, record, partial(self._locate, home=home))

    def reference(self, record: Record) -> str | None:
        """Returns the record's final answer, or None if the last message is not from the assistant."""
        last = self.standardise(record)["messages"][-1]
        return text_of(_flattened(last, {})) if last["role"] == "assistant" else None

    def row_of(self, fields: Record, home: str) -> Row:
        """Returns the row for a record in the standard format, and may remove keys from `fields`.

        `home` is the folder or archive that holds the record, and is one of the locations searched for media files.
        """
        if stage_of(self._args) != "sft":  # checked first, since a reward model is seq_cls too but needs no label
            return read_pair(fields, partial(self.side_of, home=home), self._config)
        if fields.get("positive_messages") and fields["messages"][-1]["role"] == "user":
            detail = "the row has `positive_messages`, which are read only with --task_type embedding or reranker."
            raise BadRow(Reason.NO_LABELS, detail)
        if self._args.task_type == "seq_cls" and fields.get("label") is None:
            raise BadRow(Reason.NO_LABELS, "the row has no `label`.")
        return self.side_of({name: value for name, value in fields.items() if not name.startswith("rejected_")}, home)

    def side_of(self, fields: Record, home: str) -> Row:
        """Returns one conversation with its media, from fields that have no prefix such as `rejected_`."""
        is_multimodal = self._args.model_meta.is_multimodal
        inline: Columns = {}
        messages = tuple(_flattened(message, inline) for message in fields.pop("messages"))
        columns = {kind: fields.pop(f"{kind}s", None) for kind in PLACEHOLDERS}
        row = Row(messages, media_settings=fields.pop("chat_template_kwargs", None) or {}, fields=fields)
        if is_multimodal and not columns["image"] and not inline.get("image"):
            columns["image"] = [path for text in row.texts() for path in _INLINE_IMAGE.findall(text)]
            row = row.with_text(lambda message: _INLINE_IMAGE.sub("<image>", text_of(message)))
        locate = partial(self._locate, home=home)
        media: list[Media] = []
        for kind, placeholder in PLACEHOLDERS.items():
            media += read_media(kind, columns[kind], inline, placeholder, locate)
        marks = marks_of(fields.get("objects"), sum(item.kind == "image" for item in media))
        if marks:
            # Boxes in `marks` are scaled with their image. A copy left in `fields` would be mistaken for coordinates
            # that cannot be scaled.
            fields["objects"] = {name: value for name, value in fields["objects"].items() if name not in _MARKED}
        row = replace(row, media=tuple(media), marks=marks)
        if not is_multimodal and not media:
            return row
        # <video> and <audio> are also HTML tags, so they are placeholders only if the row has such media. An <image>
        # without an image always means that an image was lost.
        meant = {kind: tag for kind, tag in PLACEHOLDERS.items() if kind == "image" or row.of_kind(kind)}
        return match_placeholders(row, meant, adds_any_missing=True)

    def standardise(self, record: Record) -> Record:
        """Returns the record in ms-swift's standard format, as ms-swift's own table would hold the record.

        Raises:
            BadRow: If the preprocessor rejects the record, or the result has no messages.
        """
        if self._preprocessor:
            record = self._preprocess(record)
        if self._args.remove_unused_columns:
            record = {key: value for key, value in record.items() if key in host.RowPreprocessor.standard_keys}
        if not record.get("messages"):
            raise BadRow(Reason.MALFORMED_RECORD, "the row has no messages.")
        return record if IS_3 else {**record, "dataset": self._name}

    def _preprocess(self, record: Record) -> Record:
        """Runs the steps of the preprocessor's `__call__` on one record. `__call__` itself takes only a whole table."""
        record = renamed(record, self._args.columns or {})
        null_columns = record.keys() - without_nulls(record).keys()
        is_unanswered = any(key.lower() in _ANSWERS for key in null_columns)
        record = without_nulls(record)
        if isinstance(self._preprocessor, host.AutoPreprocessor):
            record = renamed(record, self._preprocessor.columns)
        preprocessor = self._choose(tuple(record))
        kept = {"solution": record["solution"]} if "solution" in record else {}
        record = renamed(record, preprocessor.origin_columns)
        if maps_columns(self._args):
            # If the answer is null, a column such as `text` must not be used as the answer instead.
            barred = _LAST_RESORTS if is_unanswered else ()
            record = renamed(record, {old: new for old, new in preprocessor.columns.items() if old not in barred})
        for name in "images", "rejected_images":  # ms-swift decodes lists of images, but not a single image
            if isinstance(record.get(name), ImageCell):
                record[name] = dict(record[name])
        for name in "messages", "rejected_messages", "rejected_response":
            if isinstance(record.get(name), list):
                record[name] = [_with_clean_role(message, preprocessor) for message in record[name]]
        if not record:
            raise BadRow(Reason.MALFORMED_RECORD, "the row is empty.")
        if not any(key in record for key in ("messages", "history", *_TEXT_COLUMNS)):
            raise BadRow(
                Reason.MALFORMED_RECORD,
                f"the row has only the columns {list(record)!r:.200}. "
                "Use --columns to map the column with the conversation to `messages`.",
            )
        has_question = record.keys() & {"messages", "history", "query", "instruction", "input"}
        unread = [key for key in record.keys() - _TEXT_COLUMNS if isinstance(record[key], str) and " " in record[key]]
        unread = [key for key in unread if key not in host.RowPreprocessor.standard_keys]
        if unread and not has_question and getattr(self._args, "use_chat_template", True):
            raise BadRow(
                Reason.UNREAD_COLUMN,
                f"the row has no question, and its column {min(unread)!r} is not read. Use --columns to map the "
                "question's column to `query`. If there is no question, list the unread column in the option "
                "ignore_columns.",
            )
        columns = {key: [_READ_AS.get(key, lambda value: value)(value)] for key, value in record.items()}
        with blaming_the_row(Reason.MALFORMED_RECORD):
            columns = preprocessor.batched_preprocess(columns, strict=True, ignore_max_length_error=False)
        return kept | {key: values[0] for key, values in columns.items() if values}

    @property
    def media_roots(self) -> list[str]:
        """The folders that a relative media path may start from, apart from the folder of the record's file."""
        return ["", os.environ.get("ROOT_IMAGE_DIR", "")]

    def _locate(self, name: str, home: str) -> MediaSource:
        """Returns the media file that `name` refers to. As in ms-swift, `name` may also be a file's bytes in base64."""
        try:
            return self._finder.find(name, [*self.media_roots, home])
        except MissingMedia:
            if len(name) >= _SHORTEST_BASE64:
                with contextlib.suppress(ValueError):
                    return base64.b64decode("".join(name.split()), validate=True)
            raise

    def _preprocessor_for(self, columns: tuple[str, ...]) -> host.RowPreprocessor:
        """Returns the preprocessor for records with these columns, with the plugin's patches applied."""
        preprocessor: host.RowPreprocessor = self._preprocessor
        if isinstance(preprocessor, host.AutoPreprocessor):
            preprocessor = preprocessor._get_preprocessor(SimpleNamespace(features=columns))
        if "_check_messages" not in vars(preprocessor):  # patch once, though several column sets may share it
            Patches.CHECK_MESSAGES.wrap(check_messages, on=preprocessor)
            Patches.CHECK_REJECTED.wrap(lambda stock, record: None, on=preprocessor)
        preprocessor.random_state = np.random  # seeded for each row, whichever worker loads the row
        return preprocessor


def _how_to_map(column: str, kind: Kind) -> str:
    """Returns advice on mapping a column to ms-swift's column for this kind of media."""
    side = next((side for side in _SIDES if column.startswith(side)), "")
    return f"Pass --columns '{json.dumps({column: f'{side}{kind}s'})}'."


def _with_clean_role(message: object, preprocessor: host.RowPreprocessor) -> object:
    """Returns the message with a normalized role and tool calls, and with `weight: 0` turned into `loss: False`."""
    if not isinstance(message, dict):
        return message
    groups = ("user_roles", "assistant_roles", "tool_call_roles", "tool_response_roles")
    known = [getattr(preprocessor, "system_role", "system"), *_ROLES]
    known += [role for group in groups for role in getattr(preprocessor, group, ())]
    keys = message.keys() & getattr(preprocessor, "role_keys", ["role"])
    masked = {"loss": False} if message.get("weight") == 0 else {}  # OpenAI's way to mask a message in the loss
    return in_current_form(message) | masked | {key: clean_role(message[key], known) for key in keys}


def check_messages(stock: Callable[[Record], None], record: Record) -> None:
    """Checks the roles and tool calls of a record's messages, and then runs ms-swift's own check, `stock`.

    Raises:
        BadRow: If a message has an unknown role, which gets its own reason in the ledger, or still has `tool_calls`.
    """
    for message in record.get("messages", ()):
        if message.get("role") not in _ROLES:
            raise BadRow(
                Reason.WRONG_ROLES, f"a message has the role {message.get('role')!r}, not one of {', '.join(_ROLES)}."
            )
        if message.get("tool_calls"):  # ms-swift's check would silently drop this key
            detail = "this version of ms-swift drops `tool_calls`. Upgrade it, or give each call the role tool_call."
            raise BadRow(Reason.MALFORMED_RECORD, detail)
    stock(record)


def renamed(record: Record, names: Mapping[str, str]) -> Record:
    """Returns the record with its columns renamed by `names`.

    As in ms-swift, matching ignores case, and columns that would get the same new name keep their old names.
    """
    targets = {old.lower(): new for old, new in names.items()}
    claims = Counter(targets.get(key.lower()) for key in record)
    result = {}
    for key, value in record.items():
        target = targets.get(key.lower())
        result[target if target and claims[target] == 1 else key] = value
    return result


def _flattened(message: Message, inline: Columns) -> Message:
    """Returns the message with its content as plain text, and adds any media in the content to `inline`."""
    content = message.get("content")
    if message["role"] == "tool_call":  # the content may be any JSON, and is serialized as the template would
        return message if isinstance(content, str) else {**message, "content": json.dumps(content, ensure_ascii=False)}
    flatten = flatten_result if message["role"].startswith("tool") else flatten_content
    return {**message, "content": flatten(content, PLACEHOLDERS, inline)}


def to_inputs(row: Row, media: Columns) -> Record:
    """Returns the input of `Template.encode` for a row. `media` holds the row's opened media, by kind."""
    inputs = {**row.fields, "messages": [dict(message) for message in row.messages]}
    inputs |= {f"{kind}s": items for kind, items in media.items() if items}
    if row.media_settings:
        inputs["chat_template_kwargs"] = settings_of(row)
    inputs.pop("objects", None)
    if row.marks:
        inputs["objects"] = objects_of(row)
    return with_rejected_side(inputs, rejected_of(row)) if rejected_of(row) else inputs


@dataclass(frozen=True)
class Samples:
    """The `SampleFormat` for ms-swift, which shows a row to a user's transform as a record in the standard format.

    In a preference pair, `rejected_response` holds the rejected reply: as text if the reply is one plain assistant
    message, and otherwise as a list of messages.
    """

    reader: PreprocessorReader
    optional_keys = tuple(host.RowPreprocessor.standard_keys)
    optional_message_keys = ("loss", "loss_scale", "name")

    def to_sample(self, row: Row) -> Record:
        sample = {**row.fields, "messages": list(map(dict, row.messages))}
        if row.media_settings:
            sample["chat_template_kwargs"] = dict(row.media_settings)
        if row.marks:
            sample["objects"] = objects_of(row)
        if rejected_of(row):
            reply = list(map(dict, rejected_of(row)))
            is_text = reply == [{"role": "assistant", "content": reply[0]["content"]}]
            sample["rejected_response"] = reply[0]["content"] if is_text else reply
        return sample

    def to_row(self, sample: Record, home: str) -> Row:
        with blaming_the_row(Reason.MALFORMED_RECORD):
            check_messages(host.RowPreprocessor._check_messages, sample)
        return self.reader.row_of(sample, home)
