"""What the pipeline needs from a host in order to turn a row into model input."""

import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from vlm_data_plugin.errors import BadRow, StreamError, UnusableRow
from vlm_data_plugin.fit.row import Row
from vlm_data_plugin.media.faults import is_never_the_rows_fault
from vlm_data_plugin.media.item import Decoding, Kind, Media
from vlm_data_plugin.memory.footprint import picture_bytes
from vlm_data_plugin.storage.retries import is_passing

Features = dict[str, Any]  # one row as the host's collator takes it

IGNORED_LABEL = -100

_PACKAGE = Path(__file__).parents[1]
_LONGEST_DETAIL = 400


class Encoded(NamedTuple):
    tokens: Sequence[int]  # all that count against the length limit
    has_labels: bool
    load: Callable[[], Features]  # decodes whatever media counting did not need
    paired_tokens: int = 0  # in the shorter side of a preference pair; `tokens` is the longer


class Encoder(ABC):
    """A subclass sets `limit` and writes `encode`. The rest has defaults."""

    limit: int
    pack_length: int | None = None  # set if training rows are packed
    drop_oldest = False  # which end of a conversation goes first
    in_process = False  # whether encoding needs something that a worker cannot use, such as the model
    keeps_prompts = False  # whether the host writes the prompts next to its predictions
    faster_kinds: tuple[Kind, ...] = ()  # the media that `shortcuts` and `decoding` make a difference to
    decoding: Decoding | None = None  # set by the trial; until then, the host's own

    def shortcuts(self) -> AbstractContextManager[None]:
        """Holds while rows are encoded and collated."""
        return nullcontext()

    @abstractmethod
    def encode(self, row: Row) -> Encoded:
        """Never truncates."""

    def footprint(self, media: Media) -> int:
        """The bytes that loading this takes at its peak, going by its header."""
        shape = media.shape
        return picture_bytes(shape.width * shape.height, math.inf) if shape else 0

    def verify(self, batch: Any) -> None:  # noqa: B027
        """Raises BadRow if the media tokens of a collated batch do not match its features."""

    def pack(self, rows: list[Features]) -> Any:
        """What the collator takes for one pack."""
        return rows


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
