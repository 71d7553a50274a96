"""`vlm-stream compare`: the rows and splits of a config, through stock and through the plugin.

Stock is the host's own data path. It lives in `hosts/stock.py`, and answers from a process of its own. "Ours" is always
the plugin's side, and "theirs" is stock's.

All of these run in the command's own process, which loads rows itself and has no workers but the self-check's:
    run.py       the whole comparison, from top to bottom
    splits.py    whether the same rows train, and the same are held out
    rows.py      one row through both paths, and the verdict on it
    causes.py    which deliberate difference explains a row
    records.py   whether both sides read the same record
    details.py   the first difference between two tensors, in words
    findings.py  the verdicts added up, as text and as JSON
"""
