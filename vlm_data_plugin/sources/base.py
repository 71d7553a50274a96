"""What the pipeline needs from any store of records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

Record = dict[str, Any]


@dataclass(frozen=True)
class Location:
    """Where a person finds a record. `row` counts from 0 within the file, and `line` from 1."""

    source: str
    row: int
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.source} row {self.row}" + (f" (line {self.line})" if self.line else "")


class Blocks(NamedTuple):
    """For a source that is cheap to read only by runs of `rows`, and only `at_once` of those at a time."""

    rows: int
    at_once: int


class Correction(NamedTuple):
    """How a dataset differs from what version 0.1.0 made of it, whose checkpoints must still resume."""

    change: str  # for the warning
    old_fingerprint: Callable[[], str]


class ImageCell(dict[str, Any]):
    """The `bytes` or `path` of an image that `datasets` would decode, which turns it upright and sets its mode."""

    mode: str | None = None


class Source(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes with the content, and not with where it is stored."""

    def __len__(self) -> int: ...

    def read(self, row: int) -> Record:
        """Raises BadRow for a broken record."""

    def locate(self, row: int) -> Location: ...

    def home(self, row: int) -> str:
        """The folder or archive that holds the record, where its media may be too."""
