"""Implements `vlm-stream compare`, which compares the rows and splits of a config with and without the plugin.

"Stock" is the host's own data path. `hosts/stock.py` runs it in a separate process. In the names in this package,
`ours` and `here` are the plugin's side, and `theirs` and `there` are stock's side.

These files run in the command's own process, which loads the rows itself. Only the self-check uses workers.
    run.py       runs the whole comparison
    splits.py    checks that both sides train on the same rows and hold out the same rows
    rows.py      loads one row on both sides, and returns a verdict that describes the first difference
    findings.py  counts the verdicts, and formats them as text and as JSON

`hosts/causes.py` decides which deliberate difference explains a row.
"""
