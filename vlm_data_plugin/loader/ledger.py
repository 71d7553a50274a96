"""Writes the ledger, which has one line for each fitted or skipped row. docs/fitting.md describes the format."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vlm_data_plugin.types import EstimatedTokens, LedgerEntry

FORMAT = 1

Line = dict[str, Any]


class Ledger:
    """One rank's file of JSON lines, whose name begins with `stem`. Call `start` before `write`.

    Every `write` closes the file, so a run that is killed keeps its lines. Lines that cannot be written are kept in
    memory until a later `write` succeeds.

    Attributes:
        unwritten: The bytes that are waiting to be written.
    """

    def __init__(self, folder: Path, rank: int, ranks: int, stem: str = "rows") -> None:
        self.path = folder / f"{stem}-rank{rank}.jsonl"
        self.pattern = self.path if ranks == 1 else folder / f"{stem}-rank*.jsonl"  # matches the files of all ranks
        self.unwritten = bytearray()
        self._prefix = f"{stem}-rank"
        self._rank = rank
        self._ranks = ranks

    def start(self, keep: Callable[[Line], bool]) -> None:
        """Creates the file, and removes the existing lines for which `keep` returns False.

        The caller drops the lines that this run will write again. If an earlier run had more ranks, this rank also
        filters its share of the files of those extra ranks.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.create()
        self.unwritten.clear()
        for path in self._own_files(self.path.parent):
            _filter(path, keep)

    def create(self) -> None:
        """Creates the file if it is missing. Raises OSError if the run's output folder is missing too."""
        self.path.parent.mkdir(exist_ok=True)
        self.path.touch()

    def copy_from(self, folder: Path) -> None:
        """Replaces this rank's files with copies from `folder`, the ledger folder of the run that is being resumed."""
        own_folder = self.path.parent
        own_folder.mkdir(parents=True, exist_ok=True)
        if not folder.is_dir() or folder.samefile(own_folder):
            return
        for path in self._own_files(own_folder):
            path.unlink()
        for path in self._own_files(folder):
            shutil.copyfile(path, own_folder / path.name)

    def _own_files(self, folder: Path) -> list[Path]:
        """Returns this rank's file, and this rank's share of the files of ranks that no longer exist."""
        numbers = {path: path.stem.removeprefix(self._prefix) for path in folder.glob(f"{self._prefix}*.jsonl")}
        return [
            path for path, number in numbers.items() if number.isdigit() and int(number) % self._ranks == self._rank
        ]

    def write(self, entries: Sequence[LedgerEntry], **when: str | int) -> None:
        """Appends a line for each entry to this rank's file. `when` is as in `append_lines`.

        Raises OSError if lines are left unwritten.
        """
        self.unwritten += _encode(entries, when)
        self.flush()

    def flush(self) -> None:
        """Appends the unwritten bytes to this rank's file. Raises OSError if bytes are left unwritten."""
        if not self.unwritten:
            return
        # The file is not created here. If the mount is gone, a new file would later be hidden under that mount.
        with open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as file:
            while self.unwritten:
                del self.unwritten[: file.write(bytes(self.unwritten))]


def append_lines(path: Path, entries: Sequence[LedgerEntry], **when: str | int) -> None:
    """Appends a JSON line for each entry. `when` holds extra keys for every line, such as the split and the step."""
    with path.open("ab") as file:
        file.write(_encode(entries, when))


def _encode(entries: Sequence[LedgerEntry], when: Line) -> bytes:
    lines = (json.dumps(line_of(entry) | when | {"format": FORMAT}, ensure_ascii=False) + "\n" for entry in entries)
    return "".join(lines).encode(errors="backslashreplace")


def line_of(entry: LedgerEntry) -> Line:
    """Returns the JSON object for an entry, without the keys whose value is None."""
    line = {**asdict(entry.where), "action": entry.action, "reason": entry.reason, **entry.facts}
    if isinstance(entry.tokens_before, EstimatedTokens):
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
