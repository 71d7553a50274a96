"""Finds the answers among a processor's tokens, for chat templates that do not say where they are."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.types import IGNORED_LABEL

_OPEN, _CLOSE = "\ufdd1", "\ufdd2"  # noncharacters, which no text holds
# Templates strip answers and cut their reasoning out, so each place where one may come to start is marked.
_STARTS = re.compile(r"\A\s*(<think>\s*)?|</think>\s*")
_CONTEXT_TOKENS = 3
_TOKENS_TO_END_OF_TURN = 2


def with_answers_marked(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    def mark(part: dict[str, Any]) -> dict[str, Any]:
        if not (text := part.get("text", "").rstrip()):
            return part
        return part | {"text": _STARTS.sub(lambda start: start[0] + _OPEN, text) + _CLOSE + part["text"][len(text) :]}

    return [m | {"content": list(map(mark, m["content"]))} if m["role"] == "assistant" else m for m in messages]


def unmarked(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def labels_for(tokens: Sequence[int], marked_text: str, tokenizer: Any, media_tokens: set[int]) -> list[int]:
    """`tokens` are those of the text after its media was expanded, which moves the answers but leaves them whole."""
    labels, place = [IGNORED_LABEL] * len(tokens), 0
    for context, answer in _answers(marked_text, tokenizer, media_tokens):
        sought = context + answer
        starts = (i for i in range(place, len(tokens)) if tokens[i] == sought[0])
        if (start := next((i for i in starts if list(tokens[i : i + len(sought)]) == sought), None)) is None:
            raise BadRow(Reason.REJECTED_BY_TEMPLATE, "an answer is not among the tokens that the processor made.")
        place = start + len(sought)
        labels[place - len(answer) : place] = answer
    return labels


def _answers(marked_text: str, tokenizer: Any, media_tokens: set[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Each with the few tokens before it, which tell it from the same words in a question."""
    encoding = tokenizer(unmarked(marked_text), add_special_tokens=False, return_offsets_mapping=True)
    tokens, special = encoding["input_ids"], set(tokenizer.get_added_vocab().values()) - media_tokens
    for match in re.finditer(f"{_OPEN}[^{_CLOSE}]*{_CLOSE}", marked_text):
        first, last = (len(unmarked(marked_text[:end])) for end in match.span())
        inside = [i for i, (start, stop) in enumerate(encoding["offset_mapping"]) if start < last and stop > first]
        start, stop = inside[0], inside[-1] + 1
        following = tokens[stop : stop + _TOKENS_TO_END_OF_TURN]
        stop += next((i + 1 for i, token in enumerate(following) if token in special), 0)
        context = tokens[max(start - _CONTEXT_TOKENS, 0) : start]
        while media_tokens.intersection(context):
            context = context[1:]
        yield context, tokens[start:stop]
