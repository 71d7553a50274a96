"""Hashes records, so that a run can recognize its rows later.

Checkpoints store these hashes, so the way in which they are computed must not change.
"""

import json
import os
from typing import NamedTuple

import xxhash


class RecordHash(NamedTuple):
    """Two hashes of a record, neither of which depends on the format of the file that stores the record.

    Attributes:
        whole: The hash of all fields.
        text: The hash of the longest field, which stays the same when an export renumbers ids or paths.
    """

    whole: int
    text: int | None = None


def hash_record(record: object, with_media: bool = False) -> RecordHash | None:
    """Returns the hashes of a record, or None if the record is not a dictionary or is nested too deeply.

    Null fields are left out, because a table adds a null for each key that only other rows have. Embedded bytes are
    hashed only if `with_media` is true.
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
    """Returns `value` in a form that does not depend on the file format or on the node that read it."""
    if isinstance(value, bytes):
        return xxhash.xxh3_64_hexdigest(value) if with_media else None
    if isinstance(value, list):
        return [_portable(item, with_media) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"bytes", "path"} and isinstance(value["path"], str):
        value = value | {"path": os.path.basename(value["path"])}  # `datasets` prepends a folder of this node
    fields = {key: _portable(inner, with_media) for key, inner in value.items()}
    return {key: inner for key, inner in fields.items() if inner is not None}
