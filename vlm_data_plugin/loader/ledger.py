"""One line for every row that was changed or skipped, in a file for each rank. docs/fitting.md has the format."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vlm_data_plugin.types import (
    EstimatedTokens,
    LedgerEntry,
)

FORMAT = 1

Line = dict[str, Any]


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

    def write(self, notes: Sequence[LedgerEntry], **when: Any) -> None:
        if notes:
            write_notes(self.path, notes, **when)


def write_notes(path: Path, notes: Sequence[LedgerEntry], **when: Any) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(
            json.dumps(line_of(note) | when | {"format": FORMAT}, ensure_ascii=False) + "\n" for note in notes
        )


def line_of(note: LedgerEntry) -> Line:
    line = {**asdict(note.where), "action": note.action, "reason": note.reason, **note.facts}
    if isinstance(line.get("tokens_before"), EstimatedTokens):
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
