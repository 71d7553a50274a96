"""Turns a position in an epoch into an encoded row that fits the length limit.

Training, evaluation, packing, `check`, `preview`, `scan` and `dataset[i]` all load a row through the same calls:

    RowAttempts.fill -> LazyDataset.load -> RowLoader.load (read, transform, probe, encode, fit)

Created in the rank, and then used by its workers:
    component.py       one of the datasets that the user lists
    filtering.py       finds the records that the user's filter drops
    user_functions.py  imports and calls the user's transform, convert and filter
    dataset.py         the mixture of those datasets, which has a length

Run in a worker:
    row_loader.py      loads one row, from its record to features that fit
    transform.py       applies the user's transform to a row
    audio_check.py     finds audio that is empty, or that the model would cut
    rough_count.py     counts a row's tokens cheaply, without loading its media
    attempts.py        tries the row at one position, and then its substitutes
    decoding_check.py  compares faster decoding with the host's decoding, for the self-check
    rare_datasets.py   checks a sample of each dataset that the run reaches rarely or late

Used by both the rank and its workers:
    policy.py          decides when unusable rows stop the run
    stats.py           counts fitted and skipped rows
    matching.py        compares two batches
    seeding.py         seeds and restores the global random generators
"""
