"""Which row trains where: pure functions of seed, epoch and position, in constant memory.

    permutation.py   a shuffle that is computed, and the keys that pick one
    subset.py        the rows of one source that take part
    mixture.py       from an epoch and a position to a source and a row
    rank_slice.py    the positions that each rank loads

`rank_slice` runs in the rank (the trainer's process). The others run both there and in its workers, which agree
without talking, since nothing here has state.

Checkpoints store no order, and so depend on this exact arithmetic and on the labels given to `derive_key`. A change
to either needs a new data state version.
"""
