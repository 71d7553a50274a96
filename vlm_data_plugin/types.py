"""What the packages pass to each other, in the order in which a row meets it.

A `Record` is read and becomes a `Row` with its `Media`. That is `Encoded`, and its `Features` join a `Batch`. An
`Outcome` tells the rank what became of it, with a `LedgerEntry` if it was changed or skipped.
"""

import itertools
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

Record = dict[str, Any]  # as it is stored
Message = Mapping[str, Any]  # `role`, `content`, and whatever else the host keeps
Features: TypeAlias = Any  # one row as the collator takes it, as a rule a dictionary
Batch: TypeAlias = Any  # whatever the collator returns, as a rule a dictionary of tensors
Collate = Callable[[list[Any]], Batch]
MediaSource: TypeAlias = Any  # a path, bytes, a PIL image, a list of frames, or anything else that the host takes
Kind = Literal["image", "video", "audio"]
Columns = dict[Kind, list[MediaSource]]  # the media of one row, by kind
Split = Literal["train", "eval"]
Decoding = Literal["host", "exact", "fast"]  # `host` takes no shortcut at all

KINDS: tuple[Kind, ...] = ("image", "video", "audio")
CALL_ROLES = ("function", "tool_call")  # their content is JSON, which a cut would break
IGNORED_LABEL = -100

_BLURRING_SCALE = 0.5  # an image that is left with less of each side is likely to have lost its detail


@dataclass(frozen=True)
class Location:
    """Where a person finds a record. `row` counts from 0 within the file, and `line` from 1."""

    source: str
    row: int
    line: int | None = None

    def __str__(self) -> str:
        line = f" (line {self.line})" if self.line else ""
        return f"{self.source} row {self.row}{line}"


class Draw(NamedTuple):
    """One position in the order of a run. A position past the end of its epoch is padding, and wraps round."""

    epoch: int
    position: int


class Blocks(NamedTuple):
    """For a source that is cheap to read only by runs of `rows`, and only `at_once` of those at a time."""

    rows: int
    at_once: int


class ImageCell(dict[str, Any]):
    """The `bytes` or `path` of an image that `datasets` would decode, which turns it upright and sets its mode."""

    mode: str | None = None


class ClassNumber(int):
    """The value of a `ClassLabel` column of `datasets`. It is a number as a label, and its `name` as text."""

    name: str | None  # None for a row that has no class

    @classmethod
    def among(cls, names: Sequence[str], number: int) -> "ClassNumber":
        value = cls(number)
        value.name = names[number] if 0 <= number < len(names) else None
        return value


class Shape(NamedTuple):
    """The size of an image or a video, in pixels and in time."""

    width: int
    height: int
    frames: int = 1
    seconds: float = 0  # from the first frame to the last
    start: float = 0  # the time of the first frame, where a row asks for a segment of the file
    has_audio: bool = False  # which some models hear

    def share_of(self, original: "Shape") -> float:
        """Returns the share of the original's width or height that this has, whichever is less."""
        return min(self.width / original.width, self.height / original.height)


@dataclass(frozen=True, eq=False)
class Media:
    """One image, video or sound of a row, and the size at which the model is to see it. It holds no decoded pixels."""

    kind: Kind
    source: MediaSource
    placeholder: str  # what stands for it in the text
    number: int = 0  # among the record's media of this kind
    shape: Shape | None = None  # from its header; None for what cannot be resized, such as audio
    target: Shape | None = None  # None leaves it as it is; a video keeps all its frames
    blank: bool = False  # it is only being measured, so any pixels will do
    scale: float = 1  # the share of each side that `target` leaves, of the file or of the host's size if smaller
    follows_exif: bool = False  # whatever the options say, since its dataset has it decoded so
    mode: str | None = None  # that such a dataset converts it to

    @property
    def is_frame_list(self) -> bool:
        return isinstance(self.source, list)

    @property
    def is_video_file(self) -> bool:
        return self.kind == "video" and not self.is_frame_list

    @property
    def max_pixels(self) -> int | None:
        """The limit for each frame that gives a video its target. The host applies it as it reads the video."""
        return self.target.width * self.target.height if self.target else None

    def resized(self, target: Shape) -> "Media":
        return replace(self, target=target)


def describe(source: MediaSource) -> str:
    """A name for it that is short, and safe to show."""
    name = getattr(source, "label", source)
    if not isinstance(name, str):
        return "an embedded file"
    # Always a plain string, since a subclass may hold a file, which cannot be sent to the rank.
    return "".join(name) if len(name) <= 300 else f"{name[:60]}..."


@dataclass(frozen=True)
class Row:
    """One conversation with its media, in a form that every host converts to and from.

    The text has one placeholder for each of `media`, in order. Fitting makes smaller rows and never changes one.
    """

    messages: tuple[Message, ...]
    media: tuple[Media, ...] = ()
    # Other values that fill placeholders in order, such as ms-swift's boxes.
    marks: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # Fields of the host that change how media is processed, and those that do not.
    media_settings: Mapping[str, Any] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)
    # Other replies to the last question, by name. Each is a sequence that shares the prompt and its media.
    replies: Mapping[str, tuple[Message, ...]] = field(default_factory=dict)
    # Further sequences, by name. Each has its own media, and is fitted to the length limit by itself.
    others: Mapping[str, "Row"] = field(default_factory=dict)

    def all_media(self) -> list[Media]:
        """Returns the media of all its sequences."""
        return [media for row in (self, *self.others.values()) for media in row.media]

    def of_kind(self, kind: Kind) -> list[Media]:
        return [media for media in self.media if media.kind == kind]

    def texts(self) -> list[str]:
        return [text_of(message) for message in self.messages]

    def all_texts(self) -> list[str]:
        return [text_of(message) for message in itertools.chain(self.messages, *self.replies.values())]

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
        """Returns the system message and these turns, with the media and marks that they hold."""
        numbers = [*range(self.turns()[0].start), *itertools.chain(*turns)]
        return replace(self._with_media_of(set(numbers)), messages=tuple(self.messages[i] for i in numbers))

    def without_media_from(self, first: int, stand_in: str) -> "Row":
        """Returns the row with `stand_in` in place of the media and marks of message `first` and all later ones."""
        placeholders = {*self.marks, *(item.placeholder for item in self.media)}
        if not placeholders:
            return self
        pattern = re.compile("|".join(map(re.escape, placeholders)))
        later = Row(self.messages[first:]).with_text(lambda message: pattern.sub(stand_in, text_of(message)))
        return replace(self._with_media_of(range(first)), messages=(*self.messages[:first], *later.messages))

    def _with_media_of(self, numbers: Container[int]) -> "Row":
        """Returns the same text with only the media and marks of these messages. The caller fixes the text."""
        texts = self.texts()

        def surviving(placeholder: str, values: Sequence[Any]) -> list[Any]:
            owners = [i for i, text in enumerate(texts) for _ in range(text.count(placeholder))]
            return [value for value, owner in zip(values, owners, strict=False) if owner in numbers]

        media: list[Media] = []
        for placeholder in dict.fromkeys(item.placeholder for item in self.media):
            media += surviving(placeholder, [item for item in self.media if item.placeholder == placeholder])
        marks = {placeholder: surviving(placeholder, values) for placeholder, values in self.marks.items()}
        return replace(self, media=tuple(media), marks=marks)

    def without_media(self) -> "Row":
        """The text alone."""
        if not self.media:
            return self
        placeholders = re.compile("|".join({re.escape(item.placeholder) for item in self.media}))
        return replace(self.with_all_text(lambda message: placeholders.sub("", text_of(message))), media=(), marks={})

    def with_all_text(self, change: Callable[[Message], str]) -> "Row":
        """Returns the row with new text in its messages and in its other replies."""
        replies = {name: Row(reply).with_text(change).messages for name, reply in self.replies.items()}
        return replace(self.with_text(change), replies=replies)

    def with_text(self, change: Callable[[Message], str]) -> "Row":
        changed = (
            {**message, "content": change(message)} if text_of(message) else message for message in self.messages
        )
        return replace(self, messages=tuple(changed))


def text_of(message: Message) -> str:
    content = message.get("content")
    return content if isinstance(content, str) else ""


class Tokenized(NamedTuple):
    """One sequence as the host encoded it."""

    tokens: Sequence[int]
    labels: Sequence[int] | None = None  # one for each token; None where they cannot be seen
    weights: Sequence[float] | None = None  # None weighs every label as 1
    name: str = ""  # where a row has several sequences

    def weight(self, position: int) -> float:
        """Returns the weight of a token in the loss, which is 0 if it is masked. Nothing predicts the first token."""
        if self.labels is None or position == 0 or self.labels[position] == IGNORED_LABEL:
            return 0
        return 1 if self.weights is None else self.weights[position]

    def labelled_positions(self) -> Iterator[int]:
        return filter(self.weight, range(len(self.tokens)))


class Encoded(NamedTuple):
    """What an encoder made of a row. Only a single sequence with labels can be cut."""

    tokens: Sequence[int]  # all that count against the length limit
    has_labels: bool
    load: Callable[[], Features]  # decodes whatever media counting did not need
    labels: Sequence[int] | None = None  # one for each token, with -100 where the token is masked
    sides: Sequence[Tokenized] = ()  # in place of `labels`, where there are weights or several sequences

    @classmethod
    def of_sides(cls, sides: Sequence[Tokenized], has_labels: bool, load: Callable[[], Features]) -> "Encoded":
        """Returns the encoding of a row with several replies, whose length is that of its longest sequence."""
        return cls(max((side.tokens for side in sides), key=len), has_labels, load, sides=sides)

    @property
    def other_tokens(self) -> int:
        """The tokens of all the sequences but the longest."""
        return sum(len(side.tokens) for side in self.sides) - len(self.tokens) if len(self.sides) > 1 else 0

    def tokenized(self) -> Sequence[Tokenized]:
        """Labels that do not line up with their tokens, as in an encoder-decoder model, cannot be seen."""
        sides = self.sides or [Tokenized(self.tokens, self.labels)]
        if all(side.labels is not None and len(side.labels) == len(side.tokens) for side in sides):
            return sides
        return [Tokenized(side.tokens, name=side.name) for side in sides]


class EstimatedTokens(int):
    """A number of tokens that was worked out from an excerpt of the text."""


def format_tokens(tokens: int) -> str:
    return f"about {tokens:,}" if isinstance(tokens, EstimatedTokens) else f"{tokens:,}"


@dataclass(frozen=True)
class LedgerEntry:
    """A row that was changed or skipped. `facts` are the further keys of its line in the ledger."""

    where: Location
    action: Literal["fitted", "skipped"]
    reason: str
    facts: dict[str, Any]

    @property
    def tokens_before(self) -> int:
        """The length of the whole row, or 0 where a fault kept it from being counted."""
        return self.facts.get("tokens_before") or 0

    def __str__(self) -> str:
        return f"{self.where}: {self.facts.get('detail') or self.reason}"


class Outcome(NamedTuple):
    """What became of one position of an epoch."""

    dataset: str  # the name of the dataset that has this position
    position: int
    tokens: int  # 0 if it was left out
    entry: LedgerEntry | None = None
    prompt: Sequence[int] | None = None
    other_tokens: int = 0  # of all its sequences but the longest
    text_tokens: int = 0
    kinds: frozenset[Kind] = frozenset()  # of the media that reach the model
    substitute_entry: LedgerEntry | None = None  # if the row that took its place was itself fitted
    image_scales: Sequence[float] = ()  # of each image and video that reaches the model; 1 is the host's own size
    failed_substitutes: Sequence[LedgerEntry] = ()  # these are counted, but get their lines when their own turn comes

    @property
    def blurred(self) -> int:
        """The images and videos that lost over half of each side."""
        return sum(scale < _BLURRING_SCALE for scale in self.image_scales)

    @property
    def entries(self) -> list[LedgerEntry]:
        return [entry for entry in (self.entry, self.substitute_entry) if entry]


class LoadedBatch(NamedTuple):
    """A collated micro-batch, as a worker sends it to its rank."""

    batch: Batch
    outcomes: list[Outcome]  # of the positions that are not padding
