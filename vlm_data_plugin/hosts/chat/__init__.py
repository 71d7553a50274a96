"""Records and an encoder for a script of one's own, with no host.

datasets.py  `open_dataset` and `scan`. Runs in the rank
tables.py    a Hugging Face `Dataset` as a source. Made in the rank, and used by its workers
turns.py     the messages of a record. Runs in a worker
rows.py      from a record to a row, and from a row to Hugging Face's messages. Runs in a worker
encoder.py   `ChatEncoder`. Runs in a worker
collating.py joins rows into a batch or a pack. Runs in a worker
videos.py    samples a video's frames. Runs in a worker
labels.py    finds the answers among a processor's tokens. Runs in a worker
"""
