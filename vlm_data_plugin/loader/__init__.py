"""Loads the planned steps of a run on the worker pool, and records what happened to each row.

All of this code runs in the trainer's own process, except for `work.py` and the task in `background_sample.py`.

Loading:
    dataloader.py         the public DataLoader, which wraps a step loader
    steps.py              the step loader, which connects the other modules of this package
    executor.py           runs the plans of any planner on the worker pool
    work.py               the tasks that a worker runs: measuring, loading and visiting rows
    prefetcher.py         runs tasks before their results are needed
    scanner.py            iterates over rows without making batches
    selfcheck.py          chooses how images and videos are decoded
    background_sample.py  checks samples of rarely drawn datasets and of evaluation datasets during training
    outages.py            waits for storage that is unavailable
    stall_monitor.py      warns when training waits for data

Coordinating the ranks, and reporting:
    ranks.py              the ranks of a run, and how a step is divided between them
    agreement.py          makes all ranks continue together or stop together
    run_stats.py          counts rows, and writes the summary
    ledger.py             writes a line for each row that was fitted or skipped
    step_record.py        writes and reads the rows of every step, with their losses
    advice.py             warns when the length limit or skipped rows cost much of a dataset

Resuming:
    checkpoint.py         saves the data state, and resumes from it
    changes.py            carries the datasets over to a changed mixture
    repairs.py            finds a checkpoint's datasets and rows again, although their files have changed
    record_sample.py      detects records that have moved, or that differ between ranks
    migrations.py         reads the data states of earlier releases
"""
