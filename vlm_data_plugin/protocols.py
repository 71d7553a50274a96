"""The interfaces that a host's adapter implements for the loader: a source of records, a reader and an encoder.

    Source.read(number) -> Record    RowReader(record, home) -> Row    Encoder.encode(row) -> Encoded

All three objects are created in the rank's process and called in its workers, which inherit them by forking. They do
not need to be picklable, and the rank never sees what they change in a worker.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from vlm_data_plugin.config import MediaLimits
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.types import Batch, Decoding, Encoded, Features, Kind, Location, Media, Outcome, Record, Row, Shape

_DECODED_BYTES = 8  # per pixel: Pillow stores four bytes, and resizing makes one copy
_PROCESSED_BYTES = 72  # per pixel: three float32 channels, copied about six times from normalizing to sending


class Source(Protocol):
    """Random access to records by their number, from 0 to `len(source) - 1`.

    A number returns the same record every time and in every process. Every record must be cheap to reach, and no file
    may stay open across a fork. A source may also have these optional members:

        groups: Each `RowGroup`, for a source that is cheap to read only in runs of consecutive rows.
        record_sizes(rows): Returns the size in bytes of each record from the index, which helps to count packs.
        annotations(rows): Yields each record, without decoding or unpacking any embedded media.
        version: Text that changes whenever the content may have changed. It makes a filter's result cacheable.
        record_hashes(rows, with_media): Returns the hash of each record, if that is faster than calling `read`.
    """

    @property
    def fingerprint(self) -> str:
        """A digest of the content, or of the part that is cheap to read, but not of the path. Checkpoints store it."""

    def __len__(self) -> int: ...

    def read(self, row: int) -> Record:
        """Returns the record with this number.

        Raises:
            BadRow: If the record is broken.
            StreamError: If the content of the source has changed.
        """

    def locate(self, row: int) -> Location:
        """Returns the file and the row where a user can find the record, even if the record is broken."""

    def home(self, row: int) -> str:
        """Returns the folder or archive that holds the record. The record's media may be there too."""


class RowReader(Protocol):
    """Converts a record to a `Row`, or raises BadRow. It finds media files starting from `home`, but opens none.

    If the host writes predictions, its reader also has `reference(record)`, which returns the last answer or None.
    A reader may list in `media_roots` the other folders in which it looks for media, so that `report` finds it too.
    """

    def __call__(self, record: Record, home: str, /) -> Row: ...


class SampleFormat(Protocol):
    """Converts rows to and from the samples that a user's transform sees: records in the host's standard format."""

    @property
    def optional_keys(self) -> Collection[str]:
        """The keys that a transform may add to a sample."""

    @property
    def optional_message_keys(self) -> Collection[str]:
        """The keys that a transform may add to a message."""

    def to_sample(self, row: Row) -> Record:
        """Returns the row as a sample without media. The caller adds the media."""

    def to_row(self, sample: Record, home: str) -> Row:
        """Converts a sample to a row, like a `RowReader`. The sample includes its media, partly as `Media` objects."""


class Encoder(ABC):
    """Converts a row to model input. A subclass sets `limit` and implements `encode`. Everything else has a default.

    `encode` may be called many times for one row, with smaller versions of the row or with blank images and videos in
    place of its media. It must therefore have no side effects. It may draw random numbers only from the global
    generators, which the plugin seeds for each row.

    Attributes:
        limit: The maximum number of tokens in a row.
        pack_length: The maximum number of tokens in a pack, or None if training rows are not packed.
        sequences_per_row: The number of sequences that one row adds to a batch, such as 2 for a preference pair. Above
            1, balancing keeps the size of each micro-batch, because trainers gather one value per row.
        scores_sequences: Whether model outputs and labels have one entry per sequence instead of one per row.
        pads: Whether the rows of a batch are padded to the longest row. If not, the rows are concatenated.
        pad_multiple: The padded length of a batch is rounded up to a multiple of this number.
        sequence_multiple: Each sequence of a pack is padded to a multiple of this number.
        decodes_to_count: Whether `encode` processes the pixels. If so, it is cheaper to recognize a long row from the
            headers of its media files.
        drop_oldest: Whether the user has asked for left truncation. This has the same effect as `overflow: left`.
        never_cut: If fitting must not cut the end of a row, this phrase names such a row in messages.
        borrows_answers: Whether each row needs the answer of another row in `Row.borrowed`, as in KTO.
        grounds_in_pixels: Whether the model may output positions in pixels, rather than on a scale from 0 to 1000.
        in_process: Whether encoding needs something that a worker cannot use, such as the model.
        keeps_prompts: Whether the host writes the prompts next to its predictions.
        frame_limit_setting: The name of the host's setting that limits the frames of a video, if there is one.
        most_video_seconds: The duration beyond which a longer video gets no additional frames.
        audio_window: The seconds of audio that the feature extractor takes at once.
        hears_videos: Whether the model gets the audio track of each video.
        faster_kinds: The kinds of media that `shortcuts` and `decoding` affect.
        decoding: The decoding mode that the self-check chose. Until then it is None, and the host's decoding is used.
        untried_kinds: The kinds of media for which the self-check found no row. They keep the host's decoding.
    """

    limit: int
    pack_length: int | None = None
    sequences_per_row = 1
    scores_sequences = False
    pads = True
    pad_multiple = 1
    sequence_multiple = 1
    decodes_to_count = False
    drop_oldest = False
    never_cut = ""
    borrows_answers = False
    grounds_in_pixels = True
    in_process = False
    keeps_prompts = False
    frame_limit_setting: str | None = None
    most_video_seconds = math.inf
    audio_window = math.inf
    hears_videos = False
    faster_kinds: tuple[Kind, ...] = ()
    decoding: Decoding | None = None
    untried_kinds: frozenset[Kind] = frozenset()

    @abstractmethod
    def encode(self, row: Row) -> Encoded:
        """Encodes a row in full. Never truncate: the plugin calls again with a smaller row if the result is too long.

        Args:
            row: The conversation and its media. Each media item says at which size the model should see it.

        Returns:
            All the tokens of the row, even if there are more than `limit`, and a function that loads the features.

        Raises:
            BadRow: If the row cannot be used. The plugin records the row in the ledger and skips it.
        """

    def limit_setting(self, tokens: int) -> str:
        """Returns the words that follow "set" in a message that advises raising the length limit to `tokens`."""
        return f"the length limit to {tokens}"

    def verify_row(self, row: Row, tokens: Sequence[int]) -> None:  # noqa: B027
        """Checks that all the media of `row` is represented in its `tokens`. The default checks nothing.

        Raises:
            BadRow: If an image, video or audio file is missing from the tokens, or appears there only as text.
        """

    def verify(self, batch: Batch) -> None:  # noqa: B027
        """Checks a collated batch. The default checks nothing.

        Raises:
            BadRow: If the media tokens of the batch do not match its media features.
        """

    def answer_to_lend(self, row: Row) -> str | None:
        """Returns the text that another row may borrow from `row`, or None if its answer suits no other prompt."""
        return None

    def join(self, row: Row, features: Mapping[str, Features]) -> Features:
        """Returns the collator's input for a row that has `others`, given the features of each sequence by name."""
        return features

    def pack(self, rows: list[Features]) -> Features | list[Features]:
        """Returns the collator's input for one pack, given the features of the rows in the pack."""
        return rows

    def tokens_in_pack(self, outcome: Outcome) -> int:
        """Returns the tokens that a measured row takes in a pack, with all its sequences and their padding.

        The two sides of a pair may each be within the length limit and together overfill a pack. Such a pair counts as
        one whole pack, so that the pair trains alone and unchanged.
        """
        tokens = sum(each + -each % self.sequence_multiple for each in (outcome.tokens, outcome.other_tokens))
        return min(tokens, self.pack_length or tokens)

    def shares_media(self, row: Row) -> bool:
        """Returns whether each sequence of the row has all of the row's `media`, and no other media."""
        return True

    def order_in_pack(self, lengths: Sequence[int]) -> Sequence[int]:
        """Returns the indices of rows with these lengths, in the order in which `pack` joins their tokens."""
        return range(len(lengths))

    def added_tokens(self, row: Row) -> int:
        """Returns the most tokens that the collator may add to this row, such as for a dummy image in a text batch."""
        return 0

    def shown_shape(self, media: Media, row: Row) -> Shape | None:
        """Returns the shape from the header of `media`, limited to the time span that the host shows to the model."""
        return media.shape

    def footprint(self, media: Media) -> int:
        """Returns an estimate of the peak memory in bytes that loading `media` takes, based on its header."""
        if not media.shape:
            return 0
        return image_bytes(media.shape.width * media.shape.height, math.inf)

    def limited_to(self, limits: MediaLimits) -> AbstractContextManager[None]:
        """Returns a context manager that applies the media limits of one dataset in place of the host's limits.

        The context is active while a row of that dataset is loaded, but not while the row is collated.

        Raises:
            StreamError: If the encoder does not support these limits. The default supports none.
        """
        names = ", ".join(limits.given())
        raise StreamError(
            f"A {type(self).__name__} cannot obey {names} in per_dataset. "
            "Remove the setting. To resize the images of one dataset, use a transform."
        )

    def showing_at_most(self, frames: int) -> AbstractContextManager[None]:
        """Returns a context manager that sets the host's `frame_limit_setting` to `frames`.

        This is used only to find a value to suggest in a message. No row that is encoded inside it is trained on.
        """
        return nullcontext()

    def shortcuts(self) -> AbstractContextManager[None]:
        """Returns a context manager that enables the faster code paths that the self-check has approved.

        The context is active while rows are encoded and collated.
        """
        return nullcontext()

    def decoding_of(self, kind: Kind) -> Decoding | None:
        """Returns the decoding mode for this kind of media, or None if the self-check has not chosen a mode."""
        return "host" if kind in self.untried_kinds else self.decoding


def image_bytes(pixels: int, processed_pixels: float) -> int:
    """Returns an estimate of the peak memory in bytes that decoding and processing one image takes.

    Args:
        pixels: The width times the height of the image in its file.
        processed_pixels: The most pixels that the host passes to the model for one image.
    """
    return int(pixels * _DECODED_BYTES + min(pixels, processed_pixels) * _PROCESSED_BYTES)
