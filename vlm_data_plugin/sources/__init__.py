"""Reads a record by its number, directly from the dataset's files. The contract is `protocols.Source`.

    files.py          joins several files into one source, and takes slices of a source
    folders.py        decides which files of a folder hold rows
    json_file.py      reads JSONL files and JSON arrays
    json_index.py     writes and reads the index of byte offsets for a JSON file
    json_scanners.py  finds where each record of a JSON file begins
    text.py           converts compressed files and other text encodings to plain UTF-8
    parquet_file.py   reads parquet files, and applies the features of `datasets`
    tar_shard.py      reads WebDataset shards
    table.py          reads a `datasets.Dataset` that the host loaded itself

The rank (the trainer's process) opens and indexes a source. Both the rank and the workers read from the source. A
worker builds an index only if the index was deleted or the timestamp of the indexed file changed.
"""
