"""The hashes of a record, by which a run knows its rows again. Checkpoints store these, so they must not change."""

import json
import os
from typing import NamedTuple

import xxhash


class RecordHash(NamedTuple):
    """Two hashes that do not depend on how a file stores the record."""

    whole: int
    text: int | None = None  # of its longest field, which stays the same when an export renumbers ids or paths


def hash_record(record: object, with_media: bool = False) -> RecordHash | None:
    """Returns None for anything but a dictionary that is not nested too deeply.

    Nulls are left out, since a table adds them for the keys of other rows. Embedded bytes count only `with_media`.
    """
    try:
        portable = _portable(record, with_media)
        if not isinstance(portable, dict):
            return None
        longest = max((_dumped(portable[key]) for key in sorted(portable)), key=len, default=b"")
        return RecordHash(xxhash.xxh32_intdigest(_dumped(portable)), xxhash.xxh32_intdigest(longest))
    except RecursionError:
        return None


def _dumped(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()


def _portable(value: object, with_media: bool) -> object:
    if isinstance(value, bytes):
        return xxhash.xxh3_64_hexdigest(value) if with_media else None
    if isinstance(value, list):
        return [_portable(item, with_media) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"bytes", "path"} and isinstance(value["path"], str):
        value = value | {"path": os.path.basename(value["path"])}  # `datasets` puts this node's folder in front
    fields = {key: _portable(inner, with_media) for key, inner in value.items()}
    return {key: inner for key, inner in fields.items() if inner is not None}
