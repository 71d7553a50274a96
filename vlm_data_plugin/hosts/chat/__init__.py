"""The reader and the encoder behind the Python API, for a user's own training script that has no host.

datasets.py   `open_dataset` and `scan`. Runs in the rank.
turns.py      Extracts the messages of a record. Runs in a worker.
rows.py       Converts a record to a row, and a row to Hugging Face messages. Runs in a worker.
encoder.py    `ChatEncoder`, which converts a row to model input. Runs in a worker.
labels.py     Finds the answers among a processor's tokens, to label them. Runs in a worker.
collating.py  Joins rows into a padded batch or a pack. Runs in a worker.
"""
