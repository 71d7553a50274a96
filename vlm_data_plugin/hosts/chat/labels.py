"""Finds the answers among a processor's tokens, for chat templates that do not say where the answers are.

Marker characters are put around each answer before the template is applied. The markers show where the answers are in
the rendered text, and are removed before that text is tokenized.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.types import IGNORED_LABEL

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPEN, _CLOSE = "\ufdd1", "\ufdd2"  # surround an answer; these are Unicode noncharacters, so no real text has them
# Marks a turn that is in the loss as a whole, because the template writes more than the message's content for that
# turn: tool calls or reasoning. The marker may be anywhere in the turn.
_TURN = "\ufdd3"
# Templates strip whitespace from answers and remove their reasoning. So every position at which the rendered answer
# could start gets an opening marker.
_STARTS = re.compile(r"\A\s*(<think>\s*)?|</think>\s*")
_REASONING = ("reasoning_content", "thinking")
_TRIAL = ("user", "?"), ("assistant", _TURN)
_CONTEXT_TOKENS = 3
_TOKENS_TO_END_OF_TURN = 2


def with_answers_marked(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the messages with markers around the text of each answer, and in its reasoning and tool calls.

    The markers pass through the chat template, and so show where each answer is in the rendered text.
    """
    marked = []
    for message in messages:
        if message["role"] == "assistant":
            message = message | {"content": [_marked(part) for part in message["content"]]}
            message |= {key: _TURN + message[key].lstrip() for key in _REASONING if isinstance(message.get(key), str)}
            if "tool_calls" in message:
                message["tool_calls"] = list(map(_marked_call, message["tool_calls"]))
        marked.append(message)
    return marked


def _marked(part: dict[str, Any]) -> dict[str, Any]:
    text = part.get("text", "").rstrip()
    if not text:
        return part
    opened = _STARTS.sub(lambda start: start[0] + _OPEN, text)
    trailing_space = part["text"][len(text) :]
    return part | {"text": opened + _CLOSE + trailing_space}


def _marked_call(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"name": _TURN + call["function"]["name"]}}


class TurnFrame(NamedTuple):
    """The text that a chat template writes before and after each answer."""

    opening: str
    closing: str

    @classmethod
    def of(cls, render: Callable[..., str]) -> "TurnFrame":
        """Finds a template's opening and closing by rendering a trial conversation. `render` applies the template."""
        question, answer = ({"role": role, "content": [{"type": "text", "text": text}]} for role, text in _TRIAL)
        whole, asked = render([question, answer]), render([question])
        opening = common_start(render([question], add_generation_prompt=True), whole)[len(asked) :]
        return cls(opening.partition("<think>")[0], whole.partition(_TURN)[2].strip())


def common_start(one: str, other: str) -> str:
    """Returns the longest common prefix of two strings."""
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return one[: sum(1 for _ in pairs)]


def has_whole_turns(messages: Sequence[dict[str, Any]]) -> bool:
    """Returns whether any message has tool calls or reasoning, and so needs `with_whole_turns_marked`."""
    return any(key in message for message in messages for key in ("tool_calls", *_REASONING))


def with_whole_turns_marked(text: str, messages: Sequence[dict[str, Any]], frame: TurnFrame) -> str:
    """Returns `text` with each turn that has tool calls or reasoning marked as one answer, from opening to closing.

    Args:
        text: The rendered text of the result of `with_answers_marked`.
        messages: The row's messages, which say how many tool calls `text` must have.
        frame: What the template writes before and after each answer.

    Raises:
        BadRow: If the template left out a tool call, or the start or the end of such a turn cannot be found.
    """
    if text.count(_TURN) < sum(len(message.get("tool_calls", ())) for message in messages):
        raise BadRow(
            Reason.REJECTED_BY_TEMPLATE,
            "the row calls tools, but the chat template leaves out its tool calls. Use a template that supports tools.",
        )
    while _TURN in text:
        mark = text.index(_TURN)
        start, stop = text.rfind(frame.opening, 0, mark) + len(frame.opening), text.find(frame.closing, mark)
        turn = text[start:stop]
        if not all(frame) or not len(frame.opening) <= start <= mark < stop or frame.opening in turn:
            raise BadRow(
                Reason.REJECTED_BY_TEMPLATE,
                "a turn with tool calls or reasoning cannot be labeled, because its start or end cannot be found in "
                "the chat template's output.",
            )
        text = f"{text[:start]}{_OPEN}{unmarked(turn)}{_CLOSE}{text[stop:]}"
    return text


def unmarked(text: str) -> str:
    """Returns `text` without any markers."""
    return text.replace(_OPEN, "").replace(_CLOSE, "").replace(_TURN, "")


def labels_for(
    tokens: Sequence[int], marked_text: str, tokenizer: "PreTrainedTokenizerBase", media_tokens: set[int]
) -> list[int]:
    """Returns one label for each of `tokens`: the token itself within an answer, and IGNORED_LABEL elsewhere.

    Args:
        tokens: The processor's tokens for the unmarked text. The processor expands media tokens, which shifts the
            answers but leaves the tokens of each answer unchanged.
        marked_text: The rendered conversation, with markers around each answer.
        tokenizer: The processor's tokenizer.
        media_tokens: The ids of the image, video and audio tokens.

    Raises:
        BadRow: If an answer is not found in `tokens`.
    """
    labels = [IGNORED_LABEL] * len(tokens)
    position = 0
    for context, answer in _answers(marked_text, tokenizer, media_tokens):
        sought = context + answer
        start = _find(sought, tokens, position)
        if start is None:
            raise BadRow(
                Reason.REJECTED_BY_TEMPLATE,
                "an answer cannot be labeled, because its tokens are not in the processor's output.",
            )
        position = start + len(sought)
        labels[position - len(answer) : position] = answer
    return labels


def _find(sought: list[int], tokens: Sequence[int], start: int) -> int | None:
    for position in range(start, len(tokens)):
        if tokens[position] == sought[0] and list(tokens[position : position + len(sought)]) == sought:
            return position
    return None


def _answers(
    marked_text: str, tokenizer: "PreTrainedTokenizerBase", media_tokens: set[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the few tokens before each answer, and the tokens of that answer.

    The tokens before an answer distinguish the answer from the same words in a question.
    """
    encoding = tokenizer(unmarked(marked_text), add_special_tokens=False, return_offsets_mapping=True)
    tokens = encoding["input_ids"]
    special = set(tokenizer.get_added_vocab().values()) - media_tokens
    for match in re.finditer(f"{_OPEN}[^{_CLOSE}]*{_CLOSE}", marked_text):
        first, last = (len(unmarked(marked_text[:end])) for end in match.span())
        inside = [i for i, (start, stop) in enumerate(encoding["offset_mapping"]) if start < last and stop > first]
        start, stop = inside[0], inside[-1] + 1
        following = tokens[stop : stop + _TOKENS_TO_END_OF_TURN]
        for distance, token in enumerate(following, 1):
            if token in special:  # this token ends the turn, and is in the loss too
                stop += distance
                break
        context = tokens[max(start - _CONTEXT_TOKENS, 0) : start]
        while media_tokens.intersection(context):  # the processor expands media tokens, so they would not match
            context = context[1:]
        yield context, tokens[start:stop]
