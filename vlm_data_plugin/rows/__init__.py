"""A worker's job: from a position in the epoch to a row that fits, and from rows to a batch.

Training, evaluation, packing, `check`, `preview`, `scan` and `dataset[i]` all take a row down the same path:

    RowAttempts.fill -> LazyDataset.load -> RowLoader.load (read, transform, probe, encode, fit)

Made in the rank, and then used by its workers:
    component.py      one of the datasets that the user lists
    dataset.py        their mixture, with a length

Run in a worker:
    row_loader.py     one row, from its record to features that fit
    transform.py      the user's own function for it
    rough_count.py    its tokens alone, for far less
    attempts.py       one position, and the substitutes that are tried for a bad row
    batch_builder.py  the task of training and evaluation
    row_visitor.py    the task of all that looks at rows one by one
    decoding_check.py the task of the self-check

Pure, and used on both sides:
    policy.py         what a bad row leads to
    stats.py          counts of what became of rows
    matching.py       whether two batches are the same
    seeding.py        the global random generators
"""
