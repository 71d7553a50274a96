"""What the pipeline needs from a host in order to turn a row into model input."""

import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from vlm_data_plugin.errors import BadRow, StreamError, UnusableRow
from vlm_data_plugin.fit.labels import Tokenized
from vlm_data_plugin.fit.row import Row
from vlm_data_plugin.media.faults import is_never_the_rows_fault
from vlm_data_plugin.media.item import Decoding, Kind, Media, Shape
from vlm_data_plugin.memory.footprint import picture_bytes
from vlm_data_plugin.storage.retries import is_passing

Features = dict[str, Any]  # one row as the host's collator takes it

SIDES = ("chosen", "rejected")  # of a preference pair, as the names of its features start

_PACKAGE = Path(__file__).parents[1]
_LONGEST_DETAIL = 400


class Encoded(NamedTuple):
    """What an encoder made of a row. Only with `labels` or `sides` can its answers be cut, or its fitting checked."""

    tokens: Sequence[int]  # all that count against the length limit
    has_labels: bool
    load: Callable[[], Features]  # decodes whatever media counting did not need
    paired_tokens: int = 0  # in the shorter side of a preference pair; `tokens` is the longer
    labels: Sequence[int] | None = None  # one for each token, -100 where nothing is learnt
    sides: Sequence[Tokenized] = ()  # in place of `labels`, where there are weights or a chosen and a rejected side

    @classmethod
    def of_pair(cls, sides: Sequence[Tokenized], has_labels: bool, load: Callable[[], Features]) -> "Encoded":
        shorter, longer = sorted((side.tokens for side in sides), key=len)
        return cls(longer, has_labels, load, len(shorter), sides=sides)

    def tokenized(self) -> Sequence[Tokenized]:
        """Labels that do not line up with their tokens, as in an encoder-decoder model, cannot be seen."""
        sides = self.sides or [Tokenized(self.tokens, self.labels)]
        if all(side.labels is not None and len(side.labels) == len(side.tokens) for side in sides):
            return sides
        return [Tokenized(side.tokens) for side in sides]


class Encoder(ABC):
    """A subclass sets `limit` and writes `encode`. The rest has defaults."""

    limit: int
    pack_length: int | None = None  # set if training rows are packed
    drop_oldest = False  # which end of a conversation goes first
    in_process = False  # whether encoding needs something that a worker cannot use, such as the model
    keeps_prompts = False  # whether the host writes the prompts next to its predictions
    frame_list_fps: float | None = None  # the rate at which the host takes a list of frames to have been sampled
    faster_kinds: tuple[Kind, ...] = ()  # the media that `shortcuts` and `decoding` make a difference to
    decoding: Decoding | None = None  # set by the trial; until then, the host's own
    untried_kinds: frozenset[Kind] = frozenset()  # that the trial met none of

    def decoding_of(self, kind: Kind) -> Decoding | None:
        return "host" if kind in self.untried_kinds else self.decoding

    def shortcuts(self) -> AbstractContextManager[None]:
        """Holds while rows are encoded and collated."""
        return nullcontext()

    @abstractmethod
    def encode(self, row: Row) -> Encoded:
        """Never truncates."""

    def shown_shape(self, media: Media, row: Row) -> Shape | None:
        """The shape from its header, with the span of time that the host would show of it."""
        if media.shape and isinstance(media.source, list) and self.frame_list_fps:
            return media.shape._replace(seconds=(media.shape.frames - 1) / self.frame_list_fps)
        return media.shape

    def footprint(self, media: Media) -> int:
        """The bytes that loading this takes at its peak, going by its header."""
        shape = media.shape
        return picture_bytes(shape.width * shape.height, math.inf) if shape else 0

    def verify(self, batch: Any) -> None:  # noqa: B027
        """Raises BadRow if the media tokens of a collated batch do not match its features."""

    def pack(self, rows: list[Features]) -> Any:
        """What the collator takes for one pack."""
        return rows


def encode_flat(encoder: Encoder, row: Row) -> Encoded:
    """With tokens and labels as plain lists. Processors give them as a batch of one."""
    encoded = encoder.encode(row)
    return Encoded(
        _flat(encoded.tokens),
        encoded.has_labels,
        encoded.load,
        encoded.paired_tokens,
        None if encoded.labels is None else _flat(encoded.labels),
        encoded.sides,
    )


def _flat(values: Any) -> Any:
    values = values.tolist() if hasattr(values, "tolist") else values
    is_batch = len(values) > 0 and (isinstance(values[0], list | tuple) or getattr(values[0], "ndim", 0) > 0)
    return _flat(max(values, key=len)) if is_batch else values


@contextmanager
def blaming_the_row(reason: str, media: str | None = None) -> Iterator[None]:
    """For calls into a host, which raises any type on bad input. What our own code raises stays a bug."""
    try:
        yield
    except (UnusableRow, StreamError):
        raise
    except Exception as error:
        origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if origin.is_relative_to(_PACKAGE) or is_passing(error) or is_never_the_rows_fault(error):
            raise
        detail = f"{type(error).__name__} in {origin.name}: {error}"
        raise BadRow(reason, detail[:_LONGEST_DETAIL], media) from error
