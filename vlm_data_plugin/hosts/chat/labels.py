"""Finds the answers among a processor's tokens, for chat templates that do not say where they are."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.types import IGNORED_LABEL

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPEN, _CLOSE = "\ufdd1", "\ufdd2"  # noncharacters, which no text holds
_TURN = "\ufdd3"  # anywhere in a turn that is learnt whole, since the template writes more of it than its content
# Templates strip answers and cut their reasoning out, so each place where one may come to start is marked.
_STARTS = re.compile(r"\A\s*(<think>\s*)?|</think>\s*")
_REASONING = ("reasoning_content", "thinking")
_TRIAL = ("user", "?"), ("assistant", _TURN)
_CONTEXT_TOKENS = 3
_TOKENS_TO_END_OF_TURN = 2


def with_answers_marked(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """With marks around the text of each answer, which come through the template and show where it went."""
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
    """What a chat template writes before and after each answer."""

    opening: str
    closing: str

    @classmethod
    def of(cls, render: Callable[..., str]) -> "TurnFrame":
        """`render` applies the template."""
        question, answer = ({"role": role, "content": [{"type": "text", "text": text}]} for role, text in _TRIAL)
        whole, asked = render([question, answer]), render([question])
        opening = common_start(render([question], add_generation_prompt=True), whole)[len(asked) :]
        return cls(opening.partition("<think>")[0], whole.partition(_TURN)[2].strip())


def common_start(one: str, other: str) -> str:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return one[: sum(1 for _ in pairs)]


def has_whole_turns(messages: Sequence[dict[str, Any]]) -> bool:
    """Whether `with_whole_turns_marked` has anything to do."""
    return any(key in message for message in messages for key in ("tool_calls", *_REASONING))


def with_whole_turns_marked(text: str, messages: Sequence[dict[str, Any]], frame: TurnFrame) -> str:
    """The marked text, in which a turn with tool calls or reasoning is one answer from its opening to its closing."""
    if text.count(_TURN) < sum(len(message.get("tool_calls", ())) for message in messages):
        raise BadRow(Reason.REJECTED_BY_TEMPLATE, "the chat template leaves out its tool calls. Use one that has them.")
    while _TURN in text:
        mark = text.index(_TURN)
        start, stop = text.rfind(frame.opening, 0, mark) + len(frame.opening), text.find(frame.closing, mark)
        turn = text[start:stop]
        if not all(frame) or not len(frame.opening) <= start <= mark < stop or frame.opening in turn:
            raise BadRow(Reason.REJECTED_BY_TEMPLATE, "it is not clear where a turn with tool calls or reasoning ends.")
        text = f"{text[:start]}{_OPEN}{unmarked(turn)}{_CLOSE}{text[stop:]}"
    return text


def unmarked(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "").replace(_TURN, "")


def labels_for(
    tokens: Sequence[int], marked_text: str, tokenizer: "PreTrainedTokenizerBase", media_tokens: set[int]
) -> list[int]:
    """`tokens` are those of the text after its media was expanded, which moves the answers but leaves them whole."""
    labels = [IGNORED_LABEL] * len(tokens)
    place = 0
    for context, answer in _answers(marked_text, tokenizer, media_tokens):
        sought = context + answer
        start = _find(sought, tokens, place)
        if start is None:
            raise BadRow(Reason.REJECTED_BY_TEMPLATE, "an answer is not among the tokens that the processor made.")
        place = start + len(sought)
        labels[place - len(answer) : place] = answer
    return labels


def _find(sought: list[int], tokens: Sequence[int], start: int) -> int | None:
    for place in range(start, len(tokens)):
        if tokens[place] == sought[0] and list(tokens[place : place + len(sought)]) == sought:
            return place
    return None


def _answers(
    marked_text: str, tokenizer: "PreTrainedTokenizerBase", media_tokens: set[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """Each with the few tokens before it, which tell it from the same words in a question."""
    encoding = tokenizer(unmarked(marked_text), add_special_tokens=False, return_offsets_mapping=True)
    tokens = encoding["input_ids"]
    special = set(tokenizer.get_added_vocab().values()) - media_tokens
    for match in re.finditer(f"{_OPEN}[^{_CLOSE}]*{_CLOSE}", marked_text):
        first, last = (len(unmarked(marked_text[:end])) for end in match.span())
        inside = [i for i, (start, stop) in enumerate(encoding["offset_mapping"]) if start < last and stop > first]
        start, stop = inside[0], inside[-1] + 1
        following = tokens[stop : stop + _TOKENS_TO_END_OF_TURN]
        for distance, token in enumerate(following, 1):
            if token in special:  # it ends the turn, and is learnt too
                stop += distance
                break
        context = tokens[max(start - _CONTEXT_TOKENS, 0) : start]
        while media_tokens.intersection(context):  # the processor expands those
            context = context[1:]
        yield context, tokens[start:stop]
