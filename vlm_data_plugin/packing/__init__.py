"""Packs several rows into one sequence, with no pass over the data: rows are measured just ahead of their packs.

packer.py    which rows go together. Pure, like the next two, so `check` and `preview` use it too
schedule.py  how many packs each batch has, and how full they are
estimate.py  how many packs an epoch needs
planner.py   what to measure next, and when a pack can be planned. Runs in the rank
builder.py   measures rows, and loads the packs that were planned. Runs in a worker
"""
