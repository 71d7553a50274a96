"""Feeds the JSON indexers damaged files, until one crashes, hangs or disagrees with stdlib `json`."""

import faulthandler
import gzip
import json
import random
import shutil
import tempfile
import time
from pathlib import Path

from vlm_data_plugin.errors import BadRow, StreamError
from vlm_data_plugin.sources import json_index
from vlm_data_plugin.sources.files import Files
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.types import Record

CHARACTERS = '"\\{}[],: \n\r\t\u2028\u0085\ufeffé图😀a0'
SPLINTERS = [b'"', b"\\", b"{", b"}", b"[", b"]", b",", b"\n", b"\r", b"\x00", b"\xff", b"\xef\xbb\xbf", b"[" * 3000]


def value(chance: random.Random, depth: int) -> object:
    kind = chance.randrange(5 if depth else 3)
    if kind < 3:
        text = "".join(chance.choices(CHARACTERS, k=chance.randrange(9)))
        return [text, chance.random(), None][kind]
    if kind == 3:
        return [value(chance, depth - 1) for _ in range(chance.randrange(3))]
    return record(chance, depth - 1)


def record(chance: random.Random, depth: int = 2) -> Record:
    return {str(value(chance, 0)): value(chance, depth) for _ in range(chance.randrange(1, 4))}


def check(chance: random.Random, folder: Path) -> None:
    """One file. If it is sound it must give its rows. If not, it may only raise our own errors."""
    rows = [record(chance) for _ in range(chance.randrange(1, 6))]
    style = {"indent": chance.choice([None, None, 0, 2, "\t"]), "ensure_ascii": chance.random() < 0.3}
    text = json.dumps(rows, **style) if chance.random() < 0.5 else "\n".join(json.dumps(row, **style) for row in rows)
    text = text.replace("\n", chance.choice(["\n", "\r\n", "\n\n", "\r"]))
    data = text.encode(chance.choice(["utf-8"] * 6 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))
    data = bytearray(gzip.compress(data) if chance.random() < 0.1 else data)
    damage = chance.choice([0, 0, 1, 1, 2, 5])
    for _ in range(damage):
        start = chance.randrange(len(data) + 1)
        data[start : start + chance.choice([0, 1, 1, 9, 999])] = chance.choice([b"", *SPLINTERS])
    if damage:
        rows = still_an_array_of_objects(bytes(data))
    (folder / "a.json").write_bytes(data)
    json_index._CHUNK_BYTES = chance.choice([7, 33, 200, 2**18])
    try:
        source = Files([str(folder / "a.json")], Cache(str(folder / "cache")))
    except StreamError:
        read = None
    else:
        read = [read_or_none(source, row) for row in range(len(source))]
    if rows is not None and read != rows:
        raise AssertionError(f"{bytes(data)!r} gave {read!r}")
    shutil.rmtree(folder / "cache", ignore_errors=True)


def still_an_array_of_objects(data: bytes) -> list[Record] | None:
    try:
        rows = json.loads(data.decode(json.detect_encoding(data)))
    except (ValueError, RecursionError):
        return None
    return rows if isinstance(rows, list) and all(isinstance(row, dict) for row in rows) else None


def read_or_none(source: Files, row: int) -> Record | None:
    source.locate(row)
    try:
        return source.read(row)
    except BadRow:
        return None


def fuzz(seconds: float, seed: int = 0) -> int:
    """Returns the number of files that were tried."""
    deadline, cases = time.monotonic() + seconds, 0
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < deadline:
            faulthandler.dump_traceback_later(120, exit=True)
            check(random.Random(f"{seed} {cases}"), Path(folder))
            cases += 1
    faulthandler.cancel_dump_traceback_later()
    return cases
