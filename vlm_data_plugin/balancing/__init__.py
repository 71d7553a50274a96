"""Arranges the rows of a step so that ranks pad little and wait little, from lengths that are measured just ahead.

Pure, so that all ranks come to the same plan, and `check` and `preview` too:
    moves.py      how far rows may move
    cost.py       what a micro-batch costs, and how much of a step is useful
    regroup.py    makes micro-batches of unequal size
    planner.py    which rows a step holds, and which of them each rank takes together

Runs in a worker:
    measuring.py  the task that measures rows
"""
