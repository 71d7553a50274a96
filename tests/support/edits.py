"""Random edits of a dataset between a checkpoint and its resume, in every format."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.data import dialogue, write, write_tar

FORMATS = ["jsonl", "json", "parquet", "tar"]
MUST_RESUME = {"repair", "append"}
EDITS = ["repair", "append", "insert", "delete", "swap", "move", "shuffle", "reverse"]


def record(tag):
    return dialogue("Which?", f"{tag}: yes")


def save(path, rows):
    """A tar file gets new keys, as from any exporter."""
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=64)
    elif path.suffix == ".tar":
        write_tar(path, {f"{key:06}.json": json.dumps(row).encode() for key, row in enumerate(rows)})
    else:
        write(path, rows)
    return path


def edited(rows, edits, rng):
    """A repaired record keeps its tag. All the repairs together change at most 5% of the rows."""
    rows, new = list(rows), (record(f"new-{number}") for number in range(10**6))
    most_repairs = len(rows) // 20
    for edit in dict.fromkeys(edits):
        here, there = rng.sample(range(len(rows)), 2)
        count = rng.choice([1, 1, 3, len(rows) // 4])
        if edit == "repair":
            block = range(len(rows))[here:][:most_repairs]
            for number in rng.choice([block, rng.sample(range(len(rows)), most_repairs)]):
                rows[number] = dialogue("Which one?", rows[number]["messages"][1]["content"])
        elif edit in ("append", "insert"):
            start = len(rows) if edit == "append" else here
            rows[start:start] = [next(new) for _ in range(count)]
        elif edit == "delete":
            del rows[here : here + count]
        elif edit == "swap":
            rows[here], rows[there] = rows[there], rows[here]
        elif edit == "move":
            rows.insert(there, rows.pop(here))
        elif edit == "shuffle":
            rng.shuffle(rows)
        else:
            rows.reverse()
    return rows
