"""A record by its number, read in place. The contract is `protocols.Source`.

    files.py          several files as one source, and slices of a source
    folders.py        which of a folder's files hold rows
    json_file.py      JSONL and JSON arrays
    json_index.py     their index of byte offsets
    json_scanners.py  finding where their records begin
    text.py           compression and text encodings
    parquet_file.py   parquet, with the features of `datasets`
    tar_shard.py      WebDataset shards
    table.py          whatever the host loaded by itself

A source is opened and indexed in the rank (the trainer's process), and read there and in the workers. A worker builds
an index only if it has vanished or its file was touched.
"""
