"""Normalizes the messages of a record to the form that LLaMA-Factory's converters read correctly."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from llamafactory.data import Template
from llamafactory.data.parser import DatasetAttr
from llamafactory.extras.constants import AUDIO_PLACEHOLDER, IMAGE_PLACEHOLDER, VIDEO_PLACEHOLDER

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.hosts.records import clean_role, flatten_content, flatten_result, in_current_form, parse_tool_calls
from vlm_data_plugin.types import Columns, Kind, Message

PLACEHOLDERS: dict[Kind, str] = {"image": IMAGE_PLACEHOLDER, "video": VIDEO_PLACEHOLDER, "audio": AUDIO_PLACEHOLDER}

# The host's converter for the `openai` format joins the results of parallel tool calls with this text.
_BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"


class Messages:
    """Normalizes the messages of one dataset. The keys and roles come from its entry of dataset_info.json."""

    def __init__(self, attributes: DatasetAttr, template: Template) -> None:
        self._attributes = attributes
        self._role, self._content = attributes.role_tag, attributes.content_tag
        names = ("system", "user", "assistant", "function", "observation")
        self._roles = list(filter(None, (getattr(attributes, f"{name}_tag") for name in names)))
        # Templates that override `_encode`, such as Mistral's, accept only JSON in a tool call, with no text around it.
        self._call_words = template.tool_call_words if type(template)._encode is Template._encode else None

    def in_order(self, messages: Sequence[Message]) -> list[Message]:
        """Returns one message for each turn, with normalized roles, and with tool results in the order of their calls.

        Raises:
            BadRow: If a message has `weight` 0 or malformed tool calls.
        """
        tidy = [self._with_clean_role(each) for message in messages for each in self._turns_of(message)]
        for start, message in enumerate(tidy, 1):
            ids = [call.get("id") for call in parse_tool_calls(message)]
            results = tidy[start : start + len(ids)]
            by_id = {result.get("tool_call_id"): result for result in results}
            if ids and None not in by_id and by_id.keys() == set(ids) and len(by_id) == len(ids):
                tidy[start : start + len(ids)] = [by_id[each] for each in ids]
        return tidy

    def flattened(self, message: Message, inline: Columns) -> Message:
        """Returns the message with plain text as its content, and adds the media in that content to `inline`.

        Raises:
            BadRow: If the content is malformed, or an answer is a list of several strings.
        """
        is_result = message.get(self._role) in (self._attributes.observation_tag, "tool")
        content, is_answer = message.get(self._content), message.get(self._role) == self._attributes.assistant_tag
        if (
            is_answer
            and isinstance(content, list)
            and len(content) > 1
            and all(isinstance(each, str) for each in content)
        ):
            raise BadRow(Reason.MALFORMED_RECORD, "an answer is a list of strings. Save the answer as one string.")
        flatten = flatten_result if is_result else flatten_content
        return {**message, self._content: flatten(content, PLACEHOLDERS, inline)}

    def with_calls_as_text(self, messages: Sequence[Message]) -> list[Message]:
        """Converts OpenAI's `tool_calls` to the host's function messages, and merges consecutive tool results.

        The content of `messages` must already be plain text.

        Raises:
            BadRow: If a message has both text and tool calls, and the template cannot encode both.
        """
        if not any(message.get("tool_calls") for message in messages):
            return list(messages)
        observation = self._attributes.observation_tag
        converted: list[Message] = []
        for is_result, group in itertools.groupby(messages, lambda each: each.get(self._role) in (observation, "tool")):
            if is_result:
                texts = (result[self._content] or "" for result in group)
                converted.append({self._role: observation, self._content: _BETWEEN_RESULTS.join(texts)})
            else:
                converted += map(self._with_call_as_text, group)
        return converted

    def are_dialogues(self, better: Sequence[Any], worse: Sequence[Any]) -> bool:
        """Returns whether the two sides of a pair are whole conversations that differ only in their last message."""
        are_messages = all(isinstance(each, dict) and self._role in each for each in (*better, *worse))
        return are_messages and len(better) > 1 and better[:-1] == worse[:-1]

    def answer_in(self, column: str, value: Any) -> Message:
        """Returns the `value` of a preference pair's chosen or rejected column as one message.

        Raises:
            BadRow: If the value is a list of messages or strings that does not have exactly one item.
        """
        is_messages = isinstance(value, list) and any(isinstance(each, dict) and self._role in each for each in value)
        if is_messages or (isinstance(value, list) and all(isinstance(each, str) for each in value)):
            if len(value) != 1:
                raise BadRow(
                    Reason.MALFORMED_RECORD,
                    f"{column!r} must be one message or one string, but has {len(value)} items.",
                )
            value = value[0]
        if isinstance(value, dict) and self._role in value:
            return self._with_clean_role(value)
        return {self._role: self._attributes.assistant_tag, self._content: value}

    def _turns_of(self, message: Message) -> list[Message]:
        """Splits an entry that holds both a question and its answer, as in The Cauldron and FineVision, into two."""
        if self._role in message or not message.keys() >= {"user", "assistant"}:
            return [message]
        roles = {"user": self._attributes.user_tag, "assistant": self._attributes.assistant_tag}
        return [{self._role: role, self._content: message[key]} for key, role in roles.items()]

    def _with_clean_role(self, message: Message) -> Message:
        if message.get("weight") == 0:
            detail = "a message has `weight` 0, but LLaMA-Factory would train on it. Remove the key or the message."
            raise BadRow(Reason.UNREAD_SETTING, detail)
        return {**in_current_form(message), self._role: clean_role(message.get(self._role), [*self._roles, "tool"])}

    def _with_call_as_text(self, message: Message) -> Message:
        calls = [call["function"] for call in parse_tool_calls(message)]
        if not calls:
            return message
        text, sentence = json.dumps(calls, ensure_ascii=False), message.get(self._content)
        if isinstance(sentence, str) and sentence.strip():
            if not self._call_words:
                detail = "a message has both text and `tool_calls`, but this template accepts only a call with no text."
                raise BadRow(Reason.REJECTED_BY_TEMPLATE, f"{detail} Remove the text.")
            text = f"{sentence}\n{self._call_words[0]}{text}{self._call_words[1]}"
        return {self._role: self._attributes.function_tag, self._content: text}
