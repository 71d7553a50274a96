"""Converts between rows and LLaMA-Factory's data formats.

`ConverterReader` converts a record to a row. `to_columns` converts a row to the input of the host's dataset processor.
`Samples` converts a row to and from the record that a user's transform gets.
"""

import copy
import json
import os
from collections import defaultdict
from functools import partial
from typing import Any

from llamafactory.data import Template
from llamafactory.data.converter import get_dataset_converter
from llamafactory.data.parser import DatasetAttr
from llamafactory.hparams import DataArguments

from vlm_data_plugin.config import Config
from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.fitting.placeholders import match_placeholders, reveal_placeholders
from vlm_data_plugin.hosts.llamafactory.messages import PLACEHOLDERS, Messages
from vlm_data_plugin.hosts.media_columns import ColumnCheck
from vlm_data_plugin.hosts.pairs import is_desirable, rejected_of
from vlm_data_plugin.hosts.records import as_answer, as_text, read_media, without_nulls
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.media.finding import MediaFinder
from vlm_data_plugin.types import KINDS, Columns, Kind, Media, MediaSource, Record, Row

_ALTERNATIVES = ("answers", "targets")  # in these columns, each item of a list is a correct answer
_ROLES = {"observation": "tool", "function": "tool_call"}
_COLUMNS = ("messages", "images", "videos", "audios", "tools", "chosen", "rejected")


class ConverterReader:
    """Reads the records of one entry of dataset_info.json with the host's converter for that entry's `formatting`.

    A record that the converter would drop or crash on is normalized first, if its meaning is unambiguous. Otherwise
    reading the record raises BadRow.
    """

    def __init__(
        self,
        attributes: DatasetAttr,
        data_args: DataArguments,
        finder: MediaFinder,
        template: Template,
        config: Config | None = None,
    ) -> None:
        self._attributes = attributes = copy.copy(attributes)
        # An entry that sets any tag loses the defaults of all other tags, but OpenAI's `tool_calls` need these two.
        attributes.function_tag = attributes.function_tag or DatasetAttr.function_tag
        attributes.observation_tag = attributes.observation_tag or DatasetAttr.observation_tag
        self._label_column, attributes.kto_tag = attributes.kto_tag, None  # the converter would hide a bad answer
        self._messages = Messages(attributes, template)
        self._finder = finder
        self._is_multimodal = any(getattr(template.mm_plugin, f"{kind}_token") for kind in KINDS)
        self._check = ColumnCheck(config or Config(), self._how_to_map, self._text_columns())
        self._roots = [data_args.media_dir, ""] if attributes.load_from in ("file", "script") else [""]
        origin = os.path.join(data_args.dataset_dir, attributes.dataset_name)
        # A dataset repository keeps its records in a subfolder, so media paths may start from its top folder.
        self._last_roots = [origin] if os.path.isdir(origin) else []
        self._converter = get_dataset_converter(attributes.formatting, attributes, data_args)
        # The plugin looks for media files itself, so that an error can list the paths that were tried.
        self._converter._find_medias = lambda column: column

    def __call__(self, record: Record, home: str = "") -> Row:
        return self._check.read(partial(self._read, home=home), record, partial(self._locate, home=home))

    @property
    def media_roots(self) -> list[str]:
        """The folders that a relative media path may start from, apart from the folder of the record's file."""
        return [*self._roots, *self._last_roots]

    def _locate(self, name: str, home: str) -> MediaSource:
        return self._finder.find(name, [*self._roots, home, *self._last_roots])

    def _how_to_map(self, column: str, kind: Kind) -> str:
        """Returns advice for an error message on how to make the host read `column` as media."""
        mapped = getattr(self._attributes, f"{kind}s")
        if column.startswith("rejected_"):
            return "LLaMA-Factory gives both sides of a pair the same media."
        instead = f", in place of {mapped!r}. Only one column is read, so it must hold all the files" if mapped else ""
        return f'Add "{kind}s": "{column}" to `columns` in dataset_info.json{instead}.'

    def _text_columns(self) -> list[str | None]:
        names = ("prompt", "query", "response", "system", "chosen", "rejected")
        return [getattr(self._attributes, name) for name in names]

    def _read(self, record: Record, home: str) -> Row:
        inline: Columns = {}
        example = self._convert(self._tidied(record, inline))
        system = [{"role": "system", "content": example["_system"]}] if example["_system"] else []
        messages = (*system, *example["_prompt"], *example["_response"][:1])
        rejected = example["_response"][1:]
        if self._attributes.ranking and not rejected:
            raise self._no_pair()
        if not all(isinstance(message["content"], str) for message in (*messages, *rejected)):
            raise BadRow(Reason.MALFORMED_RECORD, "the content of a message is not text.")
        locate = partial(self._locate, home=home)
        media: list[Media] = []
        for kind in KINDS:
            media += read_media(kind, example[f"_{kind}s"], inline, PLACEHOLDERS[kind], locate)
        tools = example["_tools"] or ""
        fields: Record = {"tools": tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False)}
        if self._label_column:
            fields["kto_tag"] = is_desirable(record.get(self._label_column), self._label_column)
        row = Row(
            messages,
            tuple(media),
            fields=fields,
            replies={"rejected": tuple(rejected)} if self._attributes.ranking else {},
        )
        if not self._is_multimodal and not media:  # for a text-only model, a tag such as <image> is plain text
            return row
        return match_placeholders(row, PLACEHOLDERS, never_in="system")

    def reference(self, record: Record) -> str | None:
        """Returns the last answer of a record, or None if there is none. Raises BadRow if the record is malformed."""
        answers = self._convert(self._tidied(record, {}))["_response"]
        return str(answers[0]["content"]) if answers else None

    def _tidied(self, record: Record, inline: Columns) -> Record:
        """Returns the record as the converter needs it, with plain text as content. Moves inline media to `inline`."""
        attributes = self._attributes
        record = without_nulls(record)
        if attributes.formatting == "alpaca" and attributes.response in record:
            record[attributes.response] = _one_answer(attributes.response, as_answer(record[attributes.response]))
        record |= {column: as_text(record[column]) for column in self._text_columns() if column and column in record}
        if attributes.ranking and not (attributes.chosen in record and attributes.rejected in record):
            raise self._no_pair()
        if attributes.formatting == "alpaca":
            if not attributes.prompt and not attributes.query:
                raise BadRow(
                    Reason.MALFORMED_RECORD,
                    "the dataset has no prompt column. Add `prompt` to `columns` in dataset_info.json.",
                )
            if attributes.prompt not in record and attributes.query not in record:
                raise BadRow(
                    Reason.MALFORMED_RECORD, f"the row has no {attributes.prompt!r}, only {list(record)!r:.200}."
                )
            return self._require_text_answers(record)
        return self._with_flat_messages(record, inline)

    def _with_flat_messages(self, record: Record, inline: Columns) -> Record:
        attributes = self._attributes
        better: Any = record.get(attributes.chosen)
        worse: Any = record.get(attributes.rejected)
        are_lists = attributes.ranking and isinstance(better, list) and isinstance(worse, list)
        if are_lists and self._messages.are_dialogues(better, worse):  # as in UltraFeedback
            record |= {attributes.messages: better[:-1], attributes.chosen: better[-1], attributes.rejected: worse[-1]}
        messages = record.get(attributes.messages)
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise BadRow(
                Reason.MALFORMED_RECORD,
                f"the row has no list of messages in {attributes.messages!r}. Its fields are {list(record)!r:.200}.",
            )
        tidy = self._messages
        flat = [tidy.flattened(message, inline) for message in tidy.in_order(messages)]
        record[attributes.messages] = tidy.with_calls_as_text(flat)
        for column in (attributes.chosen, attributes.rejected) if attributes.ranking else ():
            (record[column],) = tidy.with_calls_as_text(
                [tidy.flattened(tidy.answer_in(column, record[column]), inline)]
            )
        return record

    def _require_text_answers(self, record: Record) -> Record:
        """Returns the record, or raises BadRow if an answer of a pair is not text, which the alpaca format requires."""
        attributes = self._attributes
        for column in (attributes.chosen, attributes.rejected) if attributes.ranking else ():
            if not isinstance(record[column], str):
                detail = f"{column!r} must be text in the alpaca format. For messages, set `formatting` to sharegpt."
                raise BadRow(Reason.MALFORMED_RECORD, detail)
        return record

    def _no_pair(self) -> BadRow:
        columns = f"{self._attributes.chosen!r} and {self._attributes.rejected!r}"
        return BadRow(
            Reason.MALFORMED_RECORD, f"the row is not a preference pair: it needs an answer in both {columns}."
        )

    def _convert(self, record: Record) -> dict[str, Any]:
        attributes = self._attributes
        with blaming_the_row(Reason.MALFORMED_RECORD):
            # A missing column reads as None, as it does in the host's table.
            example: dict[str, Any] = self._converter(defaultdict(lambda: None, record))
        if not example["_prompt"]:
            roles = [message.get(attributes.role_tag) for message in record[attributes.messages]]
            turns = f"{attributes.user_tag!r} and {attributes.assistant_tag!r}"
            ending = "a question, before `chosen` and `rejected`" if attributes.ranking else "an answer"
            detail = f"the row's roles are {roles!r:.200}, but {turns} must take turns and end in {ending}."
            if not {attributes.user_tag, attributes.assistant_tag}.issuperset(map(str, roles)):
                detail += " Other roles need `system_tag`, `function_tag` or `observation_tag` in dataset_info.json."
            raise BadRow(Reason.WRONG_ROLES, detail)
        return example


def _one_answer(column: str, answer: Any) -> Any:
    """Returns the first item if `answer` is a list, and otherwise `answer` itself.

    A list may hold several correct answers, as in DocVQA, or one answer that has several items. So a list of several
    items raises BadRow, unless the name of the column shows that the items are alternatives.
    """
    if not isinstance(answer, list) or not answer:
        return answer
    if len(answer) > 1 and column not in _ALTERNATIVES:
        detail = (
            f"{column!r} is a list. Save the answer as text, or name the column `answers` if each item is a correct "
            "answer by itself."
        )
        raise BadRow(Reason.MALFORMED_RECORD, detail)
    return answer[0]


def to_columns(row: Row, media: Columns) -> dict[str, list[Any]]:
    """Returns a row and its opened `media` as a batch of one example, in the format of `preprocess_dataset`."""
    messages = [dict(message) for message in row.messages]
    system = reveal_placeholders(messages.pop(0)["content"]) if messages[0]["role"] == "system" else ""
    has_answer = len(messages) % 2 == 0  # a row for prediction may have no answer
    prompt_length = len(messages) - 1 if has_answer else len(messages)
    answers = [*messages[prompt_length:], *map(dict, rejected_of(row))]
    example = {"prompt": messages[:prompt_length], "response": answers, "system": system}
    example |= {"tools": row.fields.get("tools", ""), **{f"{kind}s": items for kind, items in media.items()}}
    return {f"_{name}": [value] for name, value in example.items()}


class Samples:
    """The `SampleFormat` for LLaMA-Factory. A transform gets a record in the sharegpt format, with OpenAI's names.

    For a preference pair, `messages` ends with the chosen answer, and `rejected` holds the rejected message. For
    KTO, `kto_tag` holds the label.
    """

    optional_keys = optional_message_keys = ()

    def __init__(self, listed: DatasetAttr, data_args: DataArguments, finder: MediaFinder, template: Template) -> None:
        attributes = DatasetAttr(
            listed.load_from,
            listed.dataset_name,
            "sharegpt",
            ranking=listed.ranking,
            kto_tag=listed.kto_tag and "kto_tag",
            role_tag="role",
            content_tag="content",
            **{f"{role}_tag": _ROLES.get(role, role) for role in ("system", "user", "assistant", *_ROLES)},
            **{name: name for name in _COLUMNS},
        )
        self._takes_pairs = listed.ranking
        self._read = ConverterReader(attributes, data_args, finder, template)

    def to_sample(self, row: Row) -> Record:
        messages, rejected = (
            [{"role": _ROLES.get(message["role"], message["role"]), "content": message["content"]} for message in side]
            for side in (row.messages, rejected_of(row))
        )
        return {"messages": messages, **row.fields} | ({"rejected": rejected[0]} if rejected else {})

    def to_row(self, sample: Record, home: str) -> Row:
        if self._takes_pairs and sample["messages"]:
            *prompt, chosen = sample["messages"]
            sample = sample | {"messages": prompt, "chosen": chosen}
        return self._read(sample, home)
