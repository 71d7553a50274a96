"""Digests of a few records of each JSON file, by which a resumed run can tell that rows have moved.

A repair may change any record, so a landmark that is gone proves nothing. One that turns up at another row does.
"""

import itertools
import json
from collections.abc import Sequence
from functools import partial

import xxhash

from vlm_data_plugin.errors import BadRow
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.sources.files import Files
from vlm_data_plugin.storage.retries import with_retries

Landmarks = Sequence[Sequence[int]]  # of one file: a row's number in it, and the record's digest

_IN_ALL, _FEWEST_PER_FILE, _MOST_PER_FILE = 256, 2, 32
_SEARCHED_EACH_WAY = 16  # rows
_READ_BY_BLOCKS = (".parquet", ".tar")  # where one record may cost a download


def landmarks_of(source: Source) -> list[Landmarks]:
    """For each of its files. They are evenly spread, and the last is at the file's last row."""
    if not isinstance(source, Files):
        return []
    per_file = min(max(_IN_ALL // len(source.file_rows), _FEWEST_PER_FILE), _MOST_PER_FILE)
    landmarks: list[Landmarks] = []
    for (name, rows), start in zip(source.file_rows, starts_of(source), strict=False):
        numbers = sorted({rows * share // per_file - 1 for share in range(1, per_file + 1)} - {-1})
        digests = [] if name.lower().endswith(_READ_BY_BLOCKS) else [(n, _digest(source, start + n)) for n in numbers]
        landmarks.append([[number, digest] for number, digest in digests if digest is not None])
    return landmarks


def moved_row(source: Source, file: range, landmarks: Landmarks, added: int) -> tuple[int, int] | None:
    """Where in that file of the source a landmark was, and where it is now. The file has gained `added` rows."""
    for row, digest in landmarks:
        if _digest(source, file[row]) == digest:
            continue
        near = range(max(row - _SEARCHED_EACH_WAY, 0), min(row + _SEARCHED_EACH_WAY + 1, len(file)))
        for other in (row + added, *near):
            if _digest(source, file[other]) == digest:
                return row, other
    return None


def starts_of(source: Files) -> list[int]:
    """The first row of each file, and then the source's length."""
    return list(itertools.accumulate((rows for _, rows in source.file_rows), initial=0))


def _digest(source: Source, row: int) -> int | None:
    """The same however the file is laid out. None for a broken record."""
    try:
        record = with_retries(partial(source.read, row))
    except BadRow:
        return None
    return xxhash.xxh32_intdigest(json.dumps(record, sort_keys=True).encode())
