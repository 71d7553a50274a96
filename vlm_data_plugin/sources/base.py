"""What the pipeline needs from any store of records."""

from dataclasses import dataclass
from typing import Any, Protocol

Record = dict[str, Any]


@dataclass(frozen=True)
class Location:
    """Where a person finds a record. `row` counts from 0 within the file, and `line` from 1."""

    source: str
    row: int
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.source} row {self.row}" + (f" (line {self.line})" if self.line else "")


class Source(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes with the content, and not with where it is stored."""

    def __len__(self) -> int: ...

    def read(self, row: int) -> Record:
        """Raises BadRow for a broken record."""

    def locate(self, row: int) -> Location: ...
