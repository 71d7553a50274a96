"""The three things that a host gives the loader: a source of records, a reader and an encoder.

    Source.read(number) -> Record    RowReader(record, home) -> Row    Encoder.encode(row) -> Encoded

All three are made in the rank and called in its workers, which get them by forking. They need not be picklable, and
what they change in a worker is never seen by the rank.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from vlm_data_plugin.config import MediaLimits
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.types import Batch, Decoding, Encoded, Features, Kind, Location, Media, Record, Row, Shape

_DECODED_BYTES = 8  # per pixel: Pillow's four, and one copy while resizing
_PROCESSED_BYTES = 72  # per pixel: three float32 channels, in about six copies from normalising to hand-over


class Source(Protocol):
    """Records by their number, from 0 up to `len`.

    A number gives the same record every time and in every process. Any row is cheap to reach, and no open file is
    kept across a fork. A source that is cheap only in runs of rows says so with a `blocks` attribute, a `Blocks`.
    One whose index has the bytes of each record gives them as `record_sizes(rows)`, which helps to count packs.
    One that can hash records faster than `read` does has `record_hashes(rows, with_media)`.
    """

    @property
    def fingerprint(self) -> str:
        """A digest of the content, or of as much as is cheap to read, and not of its place. Checkpoints keep it."""

    def __len__(self) -> int: ...

    def read(self, row: int) -> Record:
        """Raises BadRow for a broken record, and StreamError if the content has changed."""

    def locate(self, row: int) -> Location:
        """Where a person finds the record. It works for a broken one too."""

    def home(self, row: int) -> str:
        """The folder or archive that holds the record, where its media may be too."""


class RowReader(Protocol):
    """Turns a record into a row, or raises BadRow. It finds the media, starting from `home`, and opens none of it.

    The reader of a host that writes predictions also has `reference(record)`, which gives the last answer or None.
    """

    def __call__(self, record: Record, home: str, /) -> Row: ...


class SampleFormat(Protocol):
    """How a user's transform sees the rows of a reader: as records in the host's standard form."""

    @property
    def optional_keys(self) -> Collection[str]:
        """Those that a transform may add."""

    @property
    def optional_message_keys(self) -> Collection[str]:
        """Those that it may add to a message."""

    def to_sample(self, row: Row) -> Record:
        """All but its media."""

    def to_row(self, sample: Record, home: str) -> Row:
        """As a `RowReader`. The sample has its media again, some of it as `Media`."""


class Encoder(ABC):
    """Turns a row into model input. A subclass sets `limit` and writes `encode`, and the rest has defaults.

    `encode` may be called many times for one row, with smaller versions of it or with blanks for its media. So it
    has no side effects, and draws only from the global random generators, which are seeded for each row.
    """

    limit: int  # the most tokens that a row may have
    pack_length: int | None = None  # set if training rows are packed
    sequences_per_row = 1  # in a batch. Above 1, micro-batches keep their size, since trainers gather a figure per row
    scores_sequences = False  # whether outputs and labels have one entry for each sequence, and not for each row
    pads = True  # whether the rows of a batch are padded to the longest, or else lie end to end
    pad_multiple = 1  # that the longest is rounded up to
    decodes_to_count = False  # whether `encode` works on the pixels, so that a long row is better told by its headers
    drop_oldest = False  # whether the user has asked for left truncation, as `overflow: left` does
    grounds_in_pixels = True  # whether the model may give positions in pixels, and not on a scale up to 1000
    in_process = False  # whether encoding needs something that a worker cannot use, such as the model
    keeps_prompts = False  # whether the host writes the prompts next to its predictions
    frame_limit_setting: str | None = None  # the name of the host's limit on the frames of a video, if it has one
    most_video_seconds = math.inf  # beyond which a video gets no more frames
    audio_window = math.inf  # the seconds of audio that the feature extractor takes at once
    hears_videos = False  # whether the model gets the audio track of each video
    faster_kinds: tuple[Kind, ...] = ()  # the media that `shortcuts` and `decoding` make a difference to
    decoding: Decoding | None = None  # set by the self-check; until then, the host's own
    untried_kinds: frozenset[Kind] = frozenset()  # that the self-check met none of

    @abstractmethod
    def encode(self, row: Row) -> Encoded:
        """The row's true tokens, however many. It never truncates, and raises BadRow for a row that it cannot use."""

    def limit_setting(self, tokens: int) -> str:
        """Returns the setting and the value that give a row this many tokens, to follow "set" in a message."""
        return f"the length limit to {tokens}"

    def verify_row(self, row: Row, tokens: Sequence[int]) -> None:  # noqa: B027
        """Raises BadRow if any media of `row` is missing from its `tokens`, or is there only as text."""

    def verify(self, batch: Batch) -> None:  # noqa: B027
        """Raises BadRow if the media tokens of a collated batch do not match its features."""

    def join(self, row: Row, features: Mapping[str, Features]) -> Features:
        """Returns what the collator takes for a row that has `others`, given the features of each sequence by name."""
        return features

    def pack(self, rows: list[Features]) -> Features | list[Features]:
        """What the collator takes for one pack."""
        return rows

    def added_tokens(self, row: Row) -> int:
        """The most that the collator may add to this row, such as a dummy image in a batch that has none."""
        return 0

    def shown_shape(self, media: Media, row: Row) -> Shape | None:
        """The shape from its header, with the span of time that the host would show of it."""
        return media.shape

    def footprint(self, media: Media) -> int:
        """The bytes that loading this takes at its peak, going by its header."""
        if not media.shape:
            return 0
        return image_bytes(media.shape.width * media.shape.height, math.inf)

    def limited_to(self, limits: MediaLimits) -> AbstractContextManager[None]:
        """It holds while a row of a dataset with limits of its own is loaded, but not while that is collated."""
        names = ", ".join(limits.given())
        raise StreamError(f"A {type(self).__name__} cannot obey {names} in per_dataset. A transform can resize images.")

    def showing_at_most(self, frames: int) -> AbstractContextManager[None]:
        """Sets the host's `frame_limit_setting`, to find a value to suggest. No row is trained on meanwhile."""
        return nullcontext()

    def shortcuts(self) -> AbstractContextManager[None]:
        """Turns on the faster paths that the self-check allowed. It holds while rows are encoded and collated."""
        return nullcontext()

    def decoding_of(self, kind: Kind) -> Decoding | None:
        """How media of this kind may be decoded."""
        return "host" if kind in self.untried_kinds else self.decoding


def image_bytes(pixels: int, processed_pixels: float) -> int:
    """The memory that one image takes at its peak. `processed_pixels` is the most that the host gives the model."""
    return int(pixels * _DECODED_BYTES + min(pixels, processed_pixels) * _PROCESSED_BYTES)
