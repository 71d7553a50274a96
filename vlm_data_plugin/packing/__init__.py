"""Packs several rows into one sequence, with no pass over the data: rows are measured just ahead of their packs.

packer.py   which rows go together. Pure, so `check` and `preview` use it too
planner.py  what to measure next, and when a pack can be planned. Runs in the rank
builder.py  measures rows, and loads the packs that were planned. Runs in a worker
"""
