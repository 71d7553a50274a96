"""Records and an encoder for a script of one's own, with no host.

datasets.py  `open_dataset` and `scan`. Runs in the rank
rows.py      from a record to a row, and from a row to Hugging Face's messages. Runs in a worker
encoder.py   `ChatEncoder`. Runs in a worker
videos.py    samples a video's frames. Runs in a worker
labels.py    finds the answers among a processor's tokens. Runs in a worker
"""
