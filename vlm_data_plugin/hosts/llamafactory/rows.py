"""From a record to a row through LLaMA-Factory's converter, and from a row to its processor's columns."""

import copy
import json
from collections import defaultdict
from functools import partial
from typing import Any

from llamafactory.data.converter import get_dataset_converter
from llamafactory.data.parser import DatasetAttr
from llamafactory.extras.constants import AUDIO_PLACEHOLDER, IMAGE_PLACEHOLDER, VIDEO_PLACEHOLDER
from llamafactory.hparams import DataArguments

from vlm_data_plugin.hosts.api import (
    KINDS,
    BadRow,
    Columns,
    Kind,
    Media,
    MediaFinder,
    Message,
    Reason,
    Record,
    Row,
    as_text,
    blaming_the_row,
    flatten_content,
    match_placeholders,
    read_media,
    reveal_placeholders,
    without_gaps,
)

PLACEHOLDERS: dict[Kind, str] = {"image": IMAGE_PLACEHOLDER, "video": VIDEO_PLACEHOLDER, "audio": AUDIO_PLACEHOLDER}


class ConverterReader:
    """Reads the records of one entry of dataset_info.json with the host's converter for its `formatting`.

    What the converter would drop or crash on is tidied where its meaning is plain, and otherwise raises BadRow.
    """

    def __init__(
        self, attributes: DatasetAttr, data_args: DataArguments, finder: MediaFinder, is_multimodal: bool
    ) -> None:
        self._attributes = attributes
        self._finder = finder
        self._is_multimodal = is_multimodal
        self._roots = [data_args.media_dir, ""] if attributes.load_from in ("file", "script") else [""]
        self._converter = get_dataset_converter(attributes.formatting, copy.copy(attributes), data_args)
        self._converter._find_medias = lambda column: column  # we look for the files, to say where we looked

    def __call__(self, record: Record, home: str = "") -> Row:
        inline: Columns = {}
        example = self._convert(self._tidied(record, inline))
        system = [{"role": "system", "content": example["_system"]}] if example["_system"] else []
        messages = (*system, *example["_prompt"], *example["_response"][:1])
        rejected = example["_response"][1:]
        if self._attributes.ranking and not rejected:
            raise self._no_pair()
        if not all(isinstance(message["content"], str) for message in (*messages, *rejected)):
            raise BadRow(Reason.MALFORMED_RECORD, "the content of a message is not text.")
        locate = partial(self._finder.find, roots=[*self._roots, home])
        media: list[Media] = []
        for kind in KINDS:
            media += read_media(kind, example[f"_{kind}s"], inline, PLACEHOLDERS[kind], locate)
        tools = example["_tools"] or ""
        row = Row(
            messages,
            tuple(media),
            fields={"tools": tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False)},
            rejected=tuple(rejected) if self._attributes.ranking else (),
        )
        if not self._is_multimodal and not media:  # a text model fills no placeholder
            return row
        return match_placeholders(row, PLACEHOLDERS, never_in="system")

    def reference(self, record: Record) -> str | None:
        answers = self._convert(self._tidied(record, {}))["_response"]
        return str(answers[0]["content"]) if answers else None

    def _tidied(self, record: Record, inline: Columns) -> Record:
        """The record as the converter needs it, with plain text for content. The media in that goes to `inline`."""
        attributes = self._attributes
        record = without_gaps(record)
        texts = (
            attributes.prompt,
            attributes.query,
            attributes.response,
            attributes.system,
            attributes.chosen,
            attributes.rejected,
        )
        record |= {column: as_text(record[column]) for column in texts if column in record}
        if attributes.ranking and not (attributes.chosen in record and attributes.rejected in record):
            raise self._no_pair()
        if attributes.formatting == "alpaca":
            if not attributes.prompt and not attributes.query:
                raise BadRow(Reason.MALFORMED_RECORD, "its `columns` in dataset_info.json name no `prompt`. Add that.")
            if attributes.prompt not in record and attributes.query not in record:
                raise BadRow(Reason.MALFORMED_RECORD, f"it has no {attributes.prompt!r}, only {list(record)!r:.200}.")
            return record
        return self._with_flat_messages(record, inline)

    def _with_flat_messages(self, record: Record, inline: Columns) -> Record:
        attributes = self._attributes
        messages, content = record.get(attributes.messages), attributes.content_tag
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise BadRow(
                Reason.MALFORMED_RECORD,
                f"it has no list of messages in {attributes.messages!r}. Its fields are {list(record)!r:.200}.",
            )

        def flattened(message: Message) -> Message:
            return {**message, content: flatten_content(message.get(content), PLACEHOLDERS, inline)}

        answers = [
            column for column in (attributes.chosen, attributes.rejected) if isinstance(record.get(column), dict)
        ]
        record |= {attributes.messages: list(map(flattened, messages))}
        return record | {column: flattened(record[column]) for column in answers}

    def _no_pair(self) -> BadRow:
        columns = f"{self._attributes.chosen!r} and {self._attributes.rejected!r}"
        return BadRow(Reason.MALFORMED_RECORD, f"it is no preference pair: it needs an answer in both {columns}.")

    def _convert(self, record: Record) -> dict[str, Any]:
        attributes = self._attributes
        with blaming_the_row(Reason.MALFORMED_RECORD):
            example: dict[str, Any] = self._converter(defaultdict(lambda: None, record))  # None, as in a table
        if not example["_prompt"]:
            roles = [message.get(attributes.role_tag) for message in record[attributes.messages]]
            turns = f"{attributes.user_tag!r} and {attributes.assistant_tag!r}"
            detail = f"its roles are {roles!r:.200}, but {turns} must take turns and end in an answer."
            if not (attributes.function_tag and attributes.observation_tag and attributes.system_tag):
                detail += " Other roles need `system_tag`, `function_tag` or `observation_tag` in dataset_info.json."
            raise BadRow(Reason.WRONG_ROLES, detail)
        return example


def to_columns(row: Row, media: Columns) -> dict[str, list[Any]]:
    """A batch of one, as `preprocess_dataset` takes it."""
    messages = [dict(message) for message in row.messages]
    system = reveal_placeholders(messages.pop(0)["content"]) if messages[0]["role"] == "system" else ""
    has_answer = len(messages) % 2 == 0  # a row for prediction may have none
    prompt_length = len(messages) - 1 if has_answer else len(messages)
    answers = [*messages[prompt_length:], *map(dict, row.rejected)]
    example = {"prompt": messages[:prompt_length], "response": answers, "system": system}
    example |= {"tools": row.fields.get("tools", ""), **{f"{kind}s": items for kind, items in media.items()}}
    return {f"_{name}": [value] for name, value in example.items()}
