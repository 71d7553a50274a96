"""The data types that the subpackages pass to each other, in the order in which loading a row uses them.

A `Record` is read from a source and converted to a `Row` with its `Media`. The encoder turns the row into an `Encoded`,
whose `Features` are collated into a `Batch`. An `Outcome` tells the rank what happened to the row, and includes a
`LedgerEntry` if the row was fitted or skipped.
"""

import itertools
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

Record = dict[str, Any]  # one row as its file or table stores it
Message = Mapping[str, Any]  # `role`, `content`, and any other keys that the host keeps
Features: TypeAlias = Any  # one row as the collator takes it, usually a dictionary
Batch: TypeAlias = Any  # whatever the collator returns, usually a dictionary of tensors
Collate = Callable[[list[Any]], Batch]
MediaSource: TypeAlias = Any  # a path, bytes, a PIL image, a list of frames, or anything else that the host takes
Kind = Literal["image", "video", "audio"]
Columns = dict[Kind, list[MediaSource]]  # the media of one row, by kind
Split = Literal["train", "eval"]
Decoding = Literal["host", "exact", "fast"]  # `host` uses none of the plugin's faster code paths

KINDS: tuple[Kind, ...] = ("image", "video", "audio")
CALL_ROLES = ("function", "tool_call")  # messages with these roles hold JSON, which truncation would break
IGNORED_LABEL = -100

_BLURRING_SCALE = 0.5  # an image that is shrunk below this fraction of each side has probably lost its detail


@dataclass(frozen=True)
class Location:
    """Where a user can find a record. `source` names the file, `row` counts from 0 within it, and `line` from 1."""

    source: str
    row: int
    line: int | None = None

    def __str__(self) -> str:
        line = f" (line {self.line})" if self.line else ""
        return f"{self.source} row {self.row}{line}"


class Draw(NamedTuple):
    """One position in the order of a run. A position past the end of the epoch is padding, and wraps to the start."""

    epoch: int
    position: int


class RowGroup(NamedTuple):
    """Consecutive rows that can only be unpacked together, as in a parquet file."""

    rows: int
    size: int  # in bytes, uncompressed


class ImageCell(dict[str, Any]):
    """The `bytes` or `path` of an image in a column that `datasets` would decode.

    `datasets` would apply the EXIF orientation, and convert the image to the Pillow `mode` if one is set.
    """

    mode: str | None = None


class ClassNumber(int):
    """The value of a `ClassLabel` column of `datasets`. A label uses the number, and text uses its `name`."""

    name: str | None  # None for a row that has no class

    @classmethod
    def among(cls, names: Sequence[str], number: int) -> "ClassNumber":
        """Returns `number` with its class name from `names`. A number that is out of range gets no name."""
        value = cls(number)
        value.name = names[number] if 0 <= number < len(names) else None
        return value


class Shape(NamedTuple):
    """The size of an image or a video, in pixels and in time."""

    width: int
    height: int
    frames: int = 1
    seconds: float = 0  # the time from the first frame to the last
    start: float = 0  # the time of the first frame, if the row asks for a segment of the file
    has_audio: bool = False  # whether the video has an audio track, which some models use

    def share_of(self, original: "Shape") -> float:
        """Returns this width or height as a fraction of the original's, whichever fraction is smaller."""
        return min(self.width / original.width, self.height / original.height)


@dataclass(frozen=True, eq=False)
class Media:
    """One image, video or audio file of a row, and the size at which the model should see it.

    It holds no decoded pixels.

    Attributes:
        kind: "image", "video" or "audio".
        source: Where the content comes from, such as a path, bytes or a list of frames.
        placeholder: The tag that stands for this item in the text, such as <image>.
        number: The index of this item among the record's media of the same kind.
        shape: The size from the file's header. None for media that cannot be resized, such as audio.
        target: The size to resize to, or None to keep the size. A resized video keeps all its frames.
        blank: Whether the item is only being measured, so that a blank image or blank video can replace it.
        scale: The fraction of each side that `target` leaves. It is relative to the size in the file, or to the size
            that the host would use if that is smaller.
        follows_exif: Whether the EXIF orientation is applied regardless of the options, because `datasets` would decode
            this image that way.
        mode: The Pillow mode that `datasets` would convert this image to, if any.
    """

    kind: Kind
    source: MediaSource
    placeholder: str
    number: int = 0
    shape: Shape | None = None
    target: Shape | None = None
    blank: bool = False
    scale: float = 1
    follows_exif: bool = False
    mode: str | None = None

    @property
    def is_frame_list(self) -> bool:
        """Whether this is a video that is given as a list of images."""
        return isinstance(self.source, list)

    @property
    def is_video_file(self) -> bool:
        """Whether this is a video that is given as one file."""
        return self.kind == "video" and not self.is_frame_list

    @property
    def max_pixels(self) -> int | None:
        """The limit on pixels per frame that gives a video its `target` size. The host applies it while reading."""
        return self.target.width * self.target.height if self.target else None

    def resized(self, target: Shape) -> "Media":
        """Returns a copy with this `target`. No pixels are resized yet."""
        return replace(self, target=target)


def describe(source: MediaSource) -> str:
    """Returns a short name for an image, video or audio file that is safe to show in a message."""
    name = getattr(source, "label", source)
    if not isinstance(name, str):
        return "an embedded file"
    # Return a plain `str`, because a subclass of `str` may hold a file, which cannot be sent to the rank.
    return "".join(name) if len(name) <= 300 else f"{name[:60]}..."


@dataclass(frozen=True)
class Row:
    """One conversation with its media, in a format that every host converts to and from.

    A row is immutable. Fitting creates smaller copies, and never changes the original.

    Attributes:
        messages: The messages in order. Each has a `role`, a `content`, and any other keys that the host keeps.
        media: The images, videos and audio files. The text has one placeholder for each item, in the same order.
        marks: Other values that fill placeholders in order, by placeholder, such as ms-swift's bounding boxes.
        media_settings: The fields of the record that change how the host processes media.
        fields: The remaining fields of the record. It is empty in rows that the plugin creates to measure media.
        replies: Alternative replies to the last question, by name, such as the rejected answer of a preference pair.
            Each reply forms a sequence that shares the prompt and its media.
        others: Additional sequences, by name. Each has its own media, and is fitted to the length limit separately.
        borrowed: The answer of another row, with which KTO estimates the KL divergence. Fitting ignores this answer.
    """

    messages: tuple[Message, ...]
    media: tuple[Media, ...] = ()
    marks: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    media_settings: Mapping[str, Any] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)
    replies: Mapping[str, tuple[Message, ...]] = field(default_factory=dict)
    others: Mapping[str, "Row"] = field(default_factory=dict)
    borrowed: str | None = None

    def all_media(self) -> list[Media]:
        """Returns the media of this row and of its `others`."""
        return [media for row in (self, *self.others.values()) for media in row.media]

    def of_kind(self, kind: Kind) -> list[Media]:
        """Returns the items of `media` that have this kind."""
        return [media for media in self.media if media.kind == kind]

    def texts(self) -> list[str]:
        """Returns the text of each message."""
        return [text_of(message) for message in self.messages]

    def all_texts(self) -> list[str]:
        """Returns the text of each message, followed by the text of each message in `replies`."""
        return [text_of(message) for message in itertools.chain(self.messages, *self.replies.values())]

    def characters(self) -> int:
        """Returns the number of characters in the messages and in `replies`."""
        return sum(map(len, self.all_texts()))

    def count(self, placeholder: str) -> int:
        """Returns how often `placeholder` occurs in the messages."""
        return sum(text.count(placeholder) for text in self.texts())

    def turns(self) -> list[range]:
        """Returns the range of message indexes of each turn. A leading system message belongs to no turn.

        A turn runs from one question up to the next, so tool calls stay together with their results.
        """
        roles = [message["role"] for message in self.messages]
        first = int(roles[0] == "system")
        later = [i for i in range(first + 1, len(roles)) if roles[i] == "user" and roles[i - 1] != "user"]
        return [range(start, stop) for start, stop in itertools.pairwise([first, *later, len(roles)])]

    def has_media_in(self, turn: range) -> bool:
        """Returns whether any message of this turn has a placeholder for the row's media."""
        placeholders = {item.placeholder for item in self.media}
        return any(placeholder in text_of(self.messages[i]) for i in turn for placeholder in placeholders)

    def keeping(self, turns: Sequence[range]) -> "Row":
        """Returns a copy with only the system message and these turns, and with their media and marks."""
        numbers = [*range(self.turns()[0].start), *itertools.chain(*turns)]
        return replace(self._with_media_of(set(numbers)), messages=tuple(self.messages[i] for i in numbers))

    def without_media_from(self, first: int, stand_in: str) -> "Row":
        """Returns a copy without the media and marks of the messages from index `first` on.

        The text `stand_in` replaces each placeholder in those messages.
        """
        placeholders = {*self.marks, *(item.placeholder for item in self.media)}
        if not placeholders:
            return self
        pattern = re.compile("|".join(map(re.escape, placeholders)))
        later = Row(self.messages[first:]).with_text(lambda message: pattern.sub(stand_in, text_of(message)))
        return replace(self._with_media_of(range(first)), messages=(*self.messages[:first], *later.messages))

    def _with_media_of(self, numbers: Container[int]) -> "Row":
        """Returns a copy with only the media and marks of these messages. The caller must update the text to match."""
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
        """Returns the row without its media and marks, and with the media placeholders removed from the text.

        A row that has no media is returned unchanged.
        """
        if not self.media:
            return self
        placeholders = re.compile("|".join({re.escape(item.placeholder) for item in self.media}))
        return replace(self.with_all_text(lambda message: placeholders.sub("", text_of(message))), media=(), marks={})

    def with_all_text(self, change: Callable[[Message], str]) -> "Row":
        """Returns a copy as `with_text` does, but also applies `change` to the messages in `replies`."""
        replies = {name: Row(reply).with_text(change).messages for name, reply in self.replies.items()}
        return replace(self.with_text(change), replies=replies)

    def with_text(self, change: Callable[[Message], str]) -> "Row":
        """Returns a copy in which `change(message)` is the content of each message that has text."""
        changed = (
            {**message, "content": change(message)} if text_of(message) else message for message in self.messages
        )
        return replace(self, messages=tuple(changed))


def text_of(message: Message) -> str:
    """Returns the content of a message, or an empty string if the content is not a string."""
    content = message.get("content")
    return content if isinstance(content, str) else ""


class Tokenized(NamedTuple):
    """One sequence as the host encoded it.

    Attributes:
        tokens: The token ids.
        labels: One label for each token, or None if the labels are not available per token.
        weights: The weight of each token in the loss. None gives every label a weight of 1.
        name: The name of the sequence, if the row has several sequences.
    """

    tokens: Sequence[int]
    labels: Sequence[int] | None = None
    weights: Sequence[float] | None = None
    name: str = ""

    def weight(self, position: int) -> float:
        """Returns the weight of a token in the loss. It is 0 for a masked token and for the first token.

        The first token is never in the loss, because no earlier token predicts it.
        """
        if self.labels is None or position == 0 or self.labels[position] == IGNORED_LABEL:
            return 0
        return 1 if self.weights is None else self.weights[position]

    @property
    def label_count(self) -> int:
        """The number of labels that a token predicts, or 0 if there are no labels."""
        predicted = list(self.labels or ())[1:]
        return len(predicted) - predicted.count(IGNORED_LABEL)

    def labelled_positions(self) -> Iterator[int]:
        """Returns an iterator over the positions of the tokens that are in the loss."""
        return filter(self.weight, range(len(self.tokens)))


class Encoded(NamedTuple):
    """The result of `Encoder.encode` for one row.

    Fitting can cut the text of a row only if the row is a single sequence with labels.

    Attributes:
        tokens: All the token ids that count towards the length limit, without truncation.
        has_labels: Whether any token is in the loss. If not, the row is skipped as bad.
        load: Returns the row as the collator takes it, and decodes any media that was not needed to count the tokens.
            It is called only for the version of the row that is kept.
        labels: One label for each token, with -100 where the token is masked.
        sides: The row's sequences. Set this in place of `labels` if there are loss weights or several sequences.
    """

    tokens: Sequence[int]
    has_labels: bool
    load: Callable[[], Features]
    labels: Sequence[int] | None = None
    sides: Sequence[Tokenized] = ()

    @classmethod
    def of_sides(cls, sides: Sequence[Tokenized], has_labels: bool, load: Callable[[], Features]) -> "Encoded":
        """Returns the encoding of a row with several replies. The longest sequence is used as `tokens`."""
        return cls(max((side.tokens for side in sides), key=len), has_labels, load, sides=sides)

    @property
    def other_tokens(self) -> int:
        """The number of tokens in all the sequences except the longest."""
        return sum(len(side.tokens) for side in self.sides) - len(self.tokens) if len(self.sides) > 1 else 0

    @property
    def label_count(self) -> int:
        """The number of labels that a token predicts, in all the sequences."""
        return sum(side.label_count for side in self.tokenized())

    def tokenized(self) -> Sequence[Tokenized]:
        """Returns each sequence of the row.

        If any sequence does not have one label for each token, as in an encoder-decoder model, all the sequences are
        returned without labels and weights.
        """
        sides = self.sides or [Tokenized(self.tokens, self.labels)]
        if all(side.labels is not None and len(side.labels) == len(side.tokens) for side in sides):
            return sides
        return [Tokenized(side.tokens, name=side.name) for side in sides]


class EstimatedTokens(int):
    """A number of tokens that was estimated from an excerpt of the text."""


def format_tokens(tokens: int) -> str:
    """Returns a number of tokens as text: "1,024", or "about 1,024" for an `EstimatedTokens`."""
    return f"about {tokens:,}" if isinstance(tokens, EstimatedTokens) else f"{tokens:,}"


@dataclass(frozen=True)
class LedgerEntry:
    """The record of a row that was fitted or skipped. `facts` holds the remaining keys of its line in the ledger."""

    where: Location
    action: Literal["fitted", "skipped"]
    reason: str
    facts: dict[str, Any]

    @property
    def tokens_before(self) -> int:
        """The length of the row before fitting, or 0 if an error prevented counting its tokens."""
        return self.facts.get("tokens_before") or 0

    def __str__(self) -> str:
        return f"{self.where}: {self.facts.get('detail') or self.reason}"


class Outcome(NamedTuple):
    """What happened to the row at one position of an epoch.

    If a substitute replaced the row, the token counts and the media are those of the substitute.

    Attributes:
        dataset: The name of the dataset that the position belongs to.
        position: The position in the epoch.
        tokens: The length after fitting, or 0 if the row was skipped without a substitute.
        entry: The ledger entry of the position's own row, if that row was fitted or skipped.
        prompt: The token ids of the prompt, if the encoder has `keeps_prompts`.
        other_tokens: The number of tokens in all the row's sequences except the longest.
        text_tokens: The number of text tokens before fitting, if they were counted.
        kinds: The kinds of media that reach the model.
        substitute_entry: The ledger entry of the substitute, if the substitute was fitted.
        image_scales: The `Media.scale` of each image and video that reaches the model. 1 is the host's own size.
        labels: The number of tokens that are in the loss.
        failed_substitutes: Rows that were tried as substitutes and were unusable too. They are counted now, but get
            their ledger lines only when the run reaches their own positions.
    """

    dataset: str
    position: int
    tokens: int
    entry: LedgerEntry | None = None
    prompt: Sequence[int] | None = None
    other_tokens: int = 0
    text_tokens: int = 0
    kinds: frozenset[Kind] = frozenset()
    substitute_entry: LedgerEntry | None = None
    image_scales: Sequence[float] = ()
    failed_substitutes: Sequence[LedgerEntry] = ()
    labels: int = 0

    @property
    def blurred(self) -> int:
        """The number of images and videos that lost over half of each side."""
        return sum(scale < _BLURRING_SCALE for scale in self.image_scales)

    @property
    def entries(self) -> list[LedgerEntry]:
        """The ledger entries of the row and of its substitute, where they exist."""
        return [entry for entry in (self.entry, self.substitute_entry) if entry]


class BatchRow(NamedTuple):
    """A row that is in a micro-batch.

    Attributes:
        component: The number of the row's dataset.
        record: The number of the row's record in that dataset's source.
        tokens: The length after fitting.
        media: The number of images, videos and audio files.
        labels: The number of the row's tokens that are in the loss, or 0 if that is not known.
        origin: The number of the step's micro-batch that the row was sampled into, or None if no row has moved.
        weight: The weight of each of those labels, if the trainer has to apply it. The rank sets this field.
    """

    component: int
    record: int
    tokens: int
    media: int
    labels: int
    origin: int | None = None
    weight: float | None = None


class LoadedBatch(NamedTuple):
    """A collated micro-batch, as a worker sends it to its rank."""

    batch: Batch
    outcomes: list[Outcome]  # one for each position that is not padding
    rows: Sequence[BatchRow] = ()  # in the order of their tokens, including any padding rows
    scale: float = 1  # the factor for a mean loss that gives all rows of a packed step one weight. The rank sets it.
