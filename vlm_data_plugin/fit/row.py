"""A conversation with its media, in a form that both hosts convert to and from."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vlm_data_plugin.media.item import Kind, Media

Message = Mapping[str, Any]  # `role`, `content`, and whatever else the host keeps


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

    def count(self, placeholder: str) -> int:
        return sum(text.count(placeholder) for text in self.texts())

    def turns(self) -> list[range]:
        """Message numbers from each question to the next, so that tool calls stay with their results."""
        roles = [message["role"] for message in self.messages]
        first = int(roles[0] == "system")
        later = [i for i in range(first + 1, len(roles)) if roles[i] == "user" and roles[i - 1] != "user"]
        return [range(start, stop) for start, stop in itertools.pairwise([first, *later, len(roles)])]

    def keeping(self, turns: Sequence[range]) -> "Row":
        """The system message and these turns, with only the media and marks that they refer to."""
        kept = {*range(self.turns()[0].start), *itertools.chain(*turns)}

        def surviving(placeholder: str, values: Sequence[Any]) -> list[Any]:
            owners = [i for i, text in enumerate(self.texts()) for _ in range(text.count(placeholder))]
            return [value for value, owner in zip(values, owners, strict=False) if owner in kept]

        media: list[Media] = []
        for placeholder in dict.fromkeys(item.placeholder for item in self.media):
            media += surviving(placeholder, [item for item in self.media if item.placeholder == placeholder])
        return replace(
            self,
            messages=tuple(self.messages[i] for i in sorted(kept)),
            media=tuple(media),
            marks={placeholder: surviving(placeholder, values) for placeholder, values in self.marks.items()},
        )

    def with_text(self, change: Callable[[Message], str]) -> "Row":
        changed = (
            {**message, "content": change(message)} if text_of(message) else message for message in self.messages
        )
        return replace(self, messages=tuple(changed))


def text_of(message: Message) -> str:
    content = message.get("content")
    return content if isinstance(content, str) else ""
