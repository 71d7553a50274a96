"""From a record to a row through ms-swift's preprocessor, and from a row to what its template takes.

A row as a user's transform gets it: a record in ms-swift's standard format.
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
    without_gaps,
)
from vlm_data_plugin.hosts.swift.boxes import marks_of, objects_of
from vlm_data_plugin.hosts.swift.pairs import read_pair, with_rejected_side
from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.versions import IS_3, SftArguments, maps_columns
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
_LAST_RESORTS = ("text", "content")  # columns that ms-swift also takes for the answer
_MARKED = ("bbox", "image_id", "ref")  # the keys of `objects` that become the row's marks
_INLINE_IMAGE = re.compile("<img>(.+?)</img>")
_SHORTEST_BASE64 = 64  # a shorter name that is no file is a wrong path, even if it would decode


class PreprocessorReader:
    """Reads the records of one dataset with the host's preprocessor, run on one record at a time.

    `preprocessor` is None for records that are in the standard form already. What it would drop raises BadRow.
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
        media = {*_MEDIA, *(f"rejected_{name}" for name in _MEDIA if config.text_only)}
        self._check = ColumnCheck(config, _how_to_map, set(host.RowPreprocessor.standard_keys) - media)
        self._choose = cache(self._preprocessor_for)

    def __call__(self, record: Record, home: str = "") -> Row:
        def read(record: Record) -> Row:
            return self.row_of(self.standardise(record), home)

        if not self._args.remove_unused_columns and not self._config.text_only:  # the template gets every column
            return read(record)
        return self._check.read(read, record, partial(self._locate, home=home))

    def reference(self, record: Record) -> str | None:
        last = self.standardise(record)["messages"][-1]
        return text_of(_flattened(last, {})) if last["role"] == "assistant" else None

    def row_of(self, fields: Record, home: str) -> Row:
        """From a record in the standard form, which it uses up."""
        if hasattr(self._args, "rlhf_type"):  # a reward model is seq_cls too, and needs no label
            return read_pair(fields, partial(self.side_of, home=home), self._config)
        if self._args.task_type == "seq_cls" and fields.get("label") is None:
            raise BadRow(Reason.NO_LABELS, "it has no `label`.")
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
        if marks:  # boxes there follow their image, and must not count as coordinates that cannot
            fields["objects"] = {name: value for name, value in fields["objects"].items() if name not in _MARKED}
        row = replace(row, media=tuple(media), marks=marks)
        if not is_multimodal and not media:
            return row
        # <video> and <audio> are also tags of HTML, whereas a stray <image> means that an image was lost.
        meant = {kind: tag for kind, tag in PLACEHOLDERS.items() if kind == "image" or row.of_kind(kind)}
        return match_placeholders(row, meant, adds_any_missing=True)

    def standardise(self, record: Record) -> Record:
        """The record as ms-swift's own table would hold it."""
        if self._preprocessor:
            record = self._preprocess(record)
        if self._args.remove_unused_columns:
            record = {key: value for key, value in record.items() if key in host.RowPreprocessor.standard_keys}
        if not record.get("messages"):
            raise BadRow(Reason.MALFORMED_RECORD, "it has no messages.")
        return record if IS_3 else {**record, "dataset": self._name}

    def _preprocess(self, record: Record) -> Record:
        """The steps of the preprocessor's `__call__`, which takes only a whole table."""
        record = _renamed(record, self._args.columns or {})
        null_columns = record.keys() - without_gaps(record).keys()
        is_unanswered = any(key.lower() in _ANSWERS for key in null_columns)
        record = without_gaps(record)
        if isinstance(self._preprocessor, host.AutoPreprocessor):
            record = _renamed(record, self._preprocessor.columns)
        preprocessor = self._choose(tuple(record))
        kept = {"solution": record["solution"]} if "solution" in record else {}
        record = _renamed(record, preprocessor.origin_columns)
        if maps_columns(self._args):
            # Where the answer is null, a column such as `text` must not become the answer in its place.
            barred = _LAST_RESORTS if is_unanswered else ()
            record = _renamed(record, {old: new for old, new in preprocessor.columns.items() if old not in barred})
        for name in "images", "rejected_images":  # ms-swift decodes lists of images, but not single ones
            if isinstance(record.get(name), ImageCell):
                record[name] = dict(record[name])
        for name in "messages", "rejected_messages", "rejected_response":
            if isinstance(record.get(name), list):
                record[name] = [_with_clean_role(message, preprocessor) for message in record[name]]
        if not record:
            raise BadRow(Reason.MALFORMED_RECORD, "it is empty.")
        if not any(key in record for key in ("messages", "history", *_TEXT_COLUMNS)):
            raise BadRow(
                Reason.MALFORMED_RECORD, f"it has only {list(record)!r:.200}. Name its messages with --columns."
            )
        has_question = record.keys() & {"messages", "history", "query", "instruction", "input"}
        unread = [key for key in record.keys() - _TEXT_COLUMNS if isinstance(record[key], str) and " " in record[key]]
        unread = [key for key in unread if key not in host.RowPreprocessor.standard_keys]
        if unread and not has_question and getattr(self._args, "use_chat_template", True):
            raise BadRow(
                Reason.UNREAD_COLUMN,
                f"it has no question, and its column {min(unread)!r} is not read. Name the question with --columns, as "
                "`query`. If there is none, list that column in the option ignore_columns.",
            )
        columns = {key: [_READ_AS.get(key, lambda value: value)(value)] for key, value in record.items()}
        with blaming_the_row(Reason.MALFORMED_RECORD):
            columns = preprocessor.batched_preprocess(columns, strict=True, ignore_max_length_error=False)
        return kept | {key: values[0] for key, values in columns.items() if values}

    def _locate(self, name: str, home: str) -> MediaSource:
        """ms-swift also takes the bytes of a file as bare base64."""
        try:
            return self._finder.find(name, ["", os.environ.get("ROOT_IMAGE_DIR", ""), home])
        except MissingMedia:
            if len(name) >= _SHORTEST_BASE64:
                with contextlib.suppress(ValueError):
                    return base64.b64decode("".join(name.split()), validate=True)
            raise

    def _preprocessor_for(self, columns: tuple[str, ...]) -> host.RowPreprocessor:
        preprocessor: host.RowPreprocessor = self._preprocessor
        if isinstance(preprocessor, host.AutoPreprocessor):
            preprocessor = preprocessor._get_preprocessor(SimpleNamespace(features=columns))
        if "_check_messages" not in vars(preprocessor):  # one may serve several sets of columns
            Patches.CHECK_MESSAGES.wrap(check_messages, on=preprocessor)
            Patches.CHECK_REJECTED.wrap(lambda stock, record: None, on=preprocessor)
        preprocessor.random_state = np.random  # which is seeded for each row, whatever worker loads it
        return preprocessor


def _how_to_map(column: str, kind: Kind) -> str:
    return f"Pass --columns '{json.dumps({column: f'{kind}s'})}'."


def _with_clean_role(message: object, preprocessor: host.RowPreprocessor) -> object:
    if not isinstance(message, dict):
        return message
    groups = ("user_roles", "assistant_roles", "tool_call_roles", "tool_response_roles")
    known = [getattr(preprocessor, "system_role", "system"), *_ROLES]
    known += [role for group in groups for role in getattr(preprocessor, group, ())]
    keys = message.keys() & getattr(preprocessor, "role_keys", ["role"])
    masked = {"loss": False} if message.get("weight") == 0 else {}  # as OpenAI marks a message that must not train
    return in_current_form(message) | masked | {key: clean_role(message[key], known) for key in keys}


def check_messages(stock: Callable[[Record], None], record: Record) -> None:
    """The host's check, after one that gives a wrong role its own reason in the ledger."""
    for message in record.get("messages", ()):
        if message.get("role") not in _ROLES:
            raise BadRow(
                Reason.WRONG_ROLES, f"a message has the role {message.get('role')!r}, not one of {', '.join(_ROLES)}."
            )
        if message.get("tool_calls"):  # which the host's check would drop
            detail = "this version of ms-swift drops `tool_calls`. Upgrade it, or give each call the role tool_call."
            raise BadRow(Reason.MALFORMED_RECORD, detail)
    stock(record)


def _renamed(record: Record, names: Mapping[str, str]) -> Record:
    """ms-swift's rule: case does not matter, and columns that would get the same name keep their own."""
    targets = {old.lower(): new for old, new in names.items()}
    claims = Counter(targets.get(key.lower()) for key in record)
    renamed = {}
    for key, value in record.items():
        target = targets.get(key.lower())
        renamed[target if target and claims[target] == 1 else key] = value
    return renamed


def _flattened(message: Message, inline: Columns) -> Message:
    content = message.get("content")
    if message["role"] == "tool_call":  # its content is any JSON, which the template writes out like this
        return message if isinstance(content, str) else {**message, "content": json.dumps(content, ensure_ascii=False)}
    flatten = flatten_result if message["role"].startswith("tool") else flatten_content
    return {**message, "content": flatten(content, PLACEHOLDERS, inline)}


def to_inputs(row: Row, media: Columns) -> Record:
    """What `Template.encode` takes. `media` is the row's, opened."""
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
    """A `SampleFormat`. In a pair, `rejected_response` is the worse reply, as text or else as messages."""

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
