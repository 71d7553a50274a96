"""Runs the plans of a run, and keeps count of what became of its rows.

All of these files run in the trainer's own process, except for `work.py`.

    dataloader.py         the public DataLoader, which wraps a step loader
    steps.py              the step loader, which joins the rest
    executor.py           runs any planner's plans on the worker pool
    work.py               what a worker does with rows
    prefetcher.py         runs tasks ahead of their use
    scanner.py            a pass over rows that makes no batches
    selfcheck.py          chooses how media is decoded
    background_sample.py  samples rare datasets while the run trains
    outages.py            waits for storage that is away
    stall_monitor.py      notices when training waits for data

    ranks.py              this process among the ranks, and the layout of a step
    agreement.py          has all ranks go on together or stop together
    run_stats.py          counts rows, and writes the summary
    ledger.py             writes a line for each row that was changed or skipped
    advice.py             warns of what the length limit costs

    checkpoint.py         the data state, and resuming from it
    repairs.py            finds a run's rows again in data that has changed
    record_sample.py      tells whether rows have moved, or differ between ranks
    migrations.py         opens the data states of earlier releases
"""
