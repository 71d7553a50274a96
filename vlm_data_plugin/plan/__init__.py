"""Decides which rows each rank loads together. Every planner is a pure function of its position and of row lengths.

So all ranks come to the same plans, a checkpoint needs only the position, and `check` and `preview` can plan a run
without training it.

    planner.py        what all planners have in common, and the two planners that need no lengths
    choice.py         picks the planner of a training run
    moves.py          how far the loss allows rows to move

    balanced.py       the planner that rearranges the rows of a step by their lengths
    cost.py           what a micro-batch costs, and how much of a step is useful
    regroup.py        makes micro-batches of unequal size

    packed.py         the planner that joins rows into packs
    packer.py         which rows go into one pack
    pack_schedule.py  how many packs each micro-batch has, and how full they are
    pack_estimate.py  how many packs an epoch needs
"""
