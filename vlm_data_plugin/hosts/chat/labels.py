"""Finds the answers among a processor's tokens, for chat templates that do not say where they are."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.types import IGNORED_LABEL

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPEN, _CLOSE = "\ufdd1", "\ufdd2"  # noncharacters, which no text holds
# Templates strip answers and cut their reasoning out, so each place where one may come to start is marked.
_STARTS = re.compile(r"\A\s*(<think>\s*)?|</think>\s*")
_CONTEXT_TOKENS = 3
_TOKENS_TO_END_OF_TURN = 2


def with_answers_marked(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """With marks around the text of each answer, which come through the template and show where it went."""
    marked = []
    for message in messages:
        if message["role"] == "assistant":
            message = message | {"content": [_marked(part) for part in message["content"]]}
        marked.append(message)
    return marked


def _marked(part: dict[str, Any]) -> dict[str, Any]:
    text = part.get("text", "").rstrip()
    if not text:
        return part
    opened = _STARTS.sub(lambda start: start[0] + _OPEN, text)
    trailing_space = part["text"][len(text) :]
    return part | {"text": opened + _CLOSE + trailing_space}


def unmarked(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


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
