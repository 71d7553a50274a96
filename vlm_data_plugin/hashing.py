"""The hash of a record, by which a run knows its rows again. Checkpoints store these, so they must not change."""

import json
import os

import xxhash


def hash_record(record: object) -> int | None:
    """Returns a hash that does not depend on how a file stores the record, or None if it is nested too deeply.

    Nulls are left out, since a table adds them for the keys of other rows. Embedded bytes are left out too, so that
    they need not be read.
    """
    try:
        return xxhash.xxh32_intdigest(json.dumps(_portable(record), sort_keys=True, default=str).encode())
    except RecursionError:
        return None


def _portable(value: object) -> object:
    if isinstance(value, list):
        return list(map(_portable, value))
    if isinstance(value, dict):
        if value.keys() == {"bytes", "path"} and isinstance(value["path"], str):
            return {"path": os.path.basename(value["path"])}  # `datasets` puts this node's folder in front
        return {key: _portable(inner) for key, inner in value.items() if not isinstance(inner, bytes | None)}
    return None if isinstance(value, bytes) else value
