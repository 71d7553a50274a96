"""A conversation with its media, in a form that both hosts convert to and from."""

import bisect
import itertools
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vlm_data_plugin.media.item import Kind, Media

Message = Mapping[str, Any]  # `role`, `content`, and whatever else the host keeps

CALL_ROLES = ("function", "tool_call")  # their content is JSON, which a cut would break


@dataclass(frozen=True)
class Row:
    messages: tuple[Message, ...]
    media: tuple[Media, ...] = ()
    # Other values that fill placeholders in order, such as ms-swift's boxes.
    marks: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # Fields of the host that change how media is processed, and those that do not.
    media_settings: Mapping[str, Any] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)
    # In a preference pair, the worse reply to the last question. `messages` ends with the better one.
    rejected: tuple[Message, ...] = ()

    def of_kind(self, kind: Kind) -> list[Media]:
        return [media for media in self.media if media.kind == kind]

    def texts(self) -> list[str]:
        return [text_of(message) for message in self.messages]

    def all_texts(self) -> list[str]:
        return [text_of(message) for message in (*self.messages, *self.rejected)]

    def characters(self) -> int:
        return sum(map(len, self.all_texts()))

    def count(self, placeholder: str) -> int:
        return sum(text.count(placeholder) for text in self.texts())

    def turns(self) -> list[range]:
        """Message numbers from each question to the next, so that tool calls stay with their results."""
        roles = [message["role"] for message in self.messages]
        first = int(roles[0] == "system")
        later = [i for i in range(first + 1, len(roles)) if roles[i] == "user" and roles[i - 1] != "user"]
        return [range(start, stop) for start, stop in itertools.pairwise([first, *later, len(roles)])]

    def has_media_in(self, turn: range) -> bool:
        placeholders = {item.placeholder for item in self.media}
        return any(placeholder in text_of(self.messages[i]) for i in turn for placeholder in placeholders)

    def keeping(self, turns: Sequence[range]) -> "Row":
        """The system message and these turns, with the media and marks that they refer to.

        A turn with no media of its own is likely to be about the latest that was shown. If that was in a turn which
        is dropped, it moves to the front of this one.
        """
        texts, start = self.texts(), self.turns()[0].start
        placeholders = dict.fromkeys(item.placeholder for item in self.media)
        with_media = [i for i, text in enumerate(texts) if any(placeholder in text for placeholder in placeholders)]
        messages = {i: self.messages[i] for i in itertools.chain(range(start), *turns)}
        lenders = set()
        for turn in turns:
            earlier = with_media[: bisect.bisect_left(with_media, turn.stop)]
            if earlier and earlier[-1] not in messages and earlier[-1] not in lenders:
                lenders.add(earlier[-1])
                moved = "".join(re.findall("|".join(map(re.escape, placeholders)), texts[earlier[-1]]))
                messages[turn.start] = {**messages[turn.start], "content": moved + texts[turn.start]}

        def surviving(placeholder: str, values: Sequence[Any], kept: Container[int]) -> list[Any]:
            owners = [i for i, text in enumerate(texts) for _ in range(text.count(placeholder))]
            return [value for value, owner in zip(values, owners, strict=False) if owner in kept]

        media: list[Media] = []
        for placeholder in placeholders:
            items = [item for item in self.media if item.placeholder == placeholder]
            media += surviving(placeholder, items, lenders.union(messages))
        marks = {placeholder: surviving(placeholder, values, messages) for placeholder, values in self.marks.items()}
        return replace(self, messages=tuple(messages.values()), media=tuple(media), marks=marks)

    def without_media(self) -> "Row":
        """The text alone."""
        if not self.media:
            return self
        placeholders = re.compile("|".join({re.escape(item.placeholder) for item in self.media}))
        return replace(self.with_text(lambda message: placeholders.sub("", text_of(message))), media=(), marks={})

    def with_text(self, change: Callable[[Message], str]) -> "Row":
        changed = (
            {**message, "content": change(message)} if text_of(message) else message for message in self.messages
        )
        return replace(self, messages=tuple(changed))


def is_answer(message: Message) -> bool:
    return message["role"] in ("assistant", *CALL_ROLES)


def text_of(message: Message) -> str:
    content = message.get("content")
    return content if isinstance(content, str) else ""
