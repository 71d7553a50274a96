"""The rank's side of loading. Every file here runs in the trainer's own process, and none loads a row itself.

dataloader.py     the public DataLoader, which joins the rest
streams.py        which task makes each batch of the run
pack_stream.py    the same, in a packed run
balanced_stream.py  the same, where steps are arranged by the lengths of their rows
prefetcher.py     runs tasks ahead of their use, in a pool of workers
scanner.py        a pass over rows that makes no batches
selfcheck.py      chooses how media is decoded
ranks.py          this process's place among the ranks
outages.py        waits for storage that is away
agreement.py      what the ranks tell each other before a step
run_stats.py      counts rows on all ranks, and stops the run when too many are bad
ledger.py         a line for each row that was changed or skipped
advice.py         warnings about what the length limit costs
checkpoint.py     the data state, and whether a run can resume from it
repairs.py        resuming on data that has changed
record_sample.py  tells whether rows have moved, or differ between ranks
stall_monitor.py  notices when training waits for data
"""
