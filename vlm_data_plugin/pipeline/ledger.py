"""One line for every row that was changed or skipped, in a file for each rank. docs/fitting.md has the format."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vlm_data_plugin.sources.base import Location

FORMAT = 1
STRETCHED = "media stretched"

_BLURRING_SCALE = 0.5  # an image that is left with less of each side is likely to have lost its detail

Line = dict[str, Any]


class Estimate(int):
    """A number of tokens that was worked out from an excerpt of the text."""


def format_tokens(tokens: int) -> str:
    return f"about {tokens:,}" if isinstance(tokens, Estimate) else f"{tokens:,}"


@dataclass(frozen=True)
class Note:
    where: Location
    action: Literal["fitted", "skipped"]
    reason: str
    facts: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.where}: {self.facts.get('detail', self.reason)}"


class Outcome(NamedTuple):
    """What became of one position of an epoch."""

    position: int
    tokens: int  # 0 if it was left out
    note: Note | None = None
    prompt: Sequence[int] | None = None
    paired_tokens: int = 0
    text_tokens: int = 0
    has_clips: bool = False  # video or sound
    substitute_note: Note | None = None  # if the row that took its place was itself fitted
    image_scales: Sequence[float] = ()  # of each image and video that reaches the model; 1 is the host's own size

    @property
    def blurred(self) -> int:
        return sum(scale < _BLURRING_SCALE for scale in self.image_scales)

    @property
    def notes(self) -> list[Note]:
        return [note for note in (self.note, self.substitute_note) if note]


class Ledger:
    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self.path = folder / f"rows-rank{rank}.jsonl"
        self._rank = rank
        self._ranks = ranks

    def start(self, keep: Callable[[Line], bool]) -> None:
        """Keeps only the earlier lines that this run will not write again, also those of ranks that are gone."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        for path in list(self.path.parent.glob("rows-rank*.jsonl")):
            number = path.stem.removeprefix("rows-rank")
            if number.isdigit() and int(number) % self._ranks == self._rank:
                _filter(path, keep)

    def write(self, notes: Sequence[Note], **when: Any) -> None:
        if notes:
            write_notes(self.path, notes, **when)


def write_notes(path: Path, notes: Sequence[Note], **when: Any) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(
            json.dumps(line_of(note) | when | {"format": FORMAT}, ensure_ascii=False) + "\n" for note in notes
        )


def line_of(note: Note) -> Line:
    line = {**asdict(note.where), "action": note.action, "reason": note.reason, **note.facts}
    if isinstance(line.get("tokens_before"), Estimate):
        line["tokens_before_estimated"] = True
    return {key: value for key, value in line.items() if value is not None}


def _filter(path: Path, keep: Callable[[Line], bool]) -> None:
    draft = path.with_suffix(".part")
    with path.open("rb") as lines, draft.open("wb") as out:
        for line in lines:
            with contextlib.suppress(ValueError):  # a killed run may leave half a line
                if keep(json.loads(line)):
                    out.write(line)
    draft.replace(path)
