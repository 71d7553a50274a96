"""Decides which rows each rank loads together. Every planner is a pure function of its state and of row lengths.

So all ranks compute the same plans, a checkpoint needs to store only that state, and `check` and `preview` can plan a
run without training.

In reading order:

    planner.py        what all planners have in common, and the two planners that need no lengths
    choice.py         chooses the planner of a training run
    stages.py         relates steps to the stream of rows, so that the mixture can change at a step
    moves.py          how far rows may move without changing the gradient

    balanced.py       the planner that rearranges the rows of a step by their lengths
    cost.py           what a micro-batch costs, and how much of a step goes to padding and waiting
    regroup.py        regroups the rows of a step into micro-batches of unequal size

    packed.py         the planner that joins rows into packs
    packer.py         which rows go into one pack
    pack_schedule.py  how many packs each micro-batch has, and how full the packs are
    pack_estimate.py  how many packs an epoch needs
"""
