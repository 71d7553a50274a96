"""Decides which row trains at each position, as a pure function of seed, epoch and position, with no stored list.

    permutation.py   computes a shuffle without storing it, and derives the keys that select a shuffle
    subset.py        selects the rows of one source that take part in a run
    blocks.py        decides which parquet datasets are shuffled by blocks
    cursor.py        orders the rows of one source, pass after pass
    phases.py        decides which source fills each position
    mixture.py       maps an epoch and a position to a source and a row
    rank_slice.py    decides which positions each rank loads

`rank_slice` runs in the rank (the trainer's process). The other modules run both in the rank and in its workers.
Nothing here has state, so all processes compute the same order without communicating.

Checkpoints do not store the order, so they depend on this exact arithmetic and on the labels passed to `derive_key`.
Changing the arithmetic or a label requires a new version of the data state.
"""
