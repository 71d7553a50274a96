"""Connects lazy datasets to the training loop of Megatron-SWIFT, which does not use a transformers Trainer.

ms-swift's adapter describes the run, and this package loads that run. All of this code runs in the training process.
In reading order:
    training.py    loads each step before the pipeline schedule starts, and hooks into the run to resume, log and save
    evaluation.py  scores every validation row once, although Megatron evaluates only whole steps
    losses.py      hands a step's micro-batches to the schedule, and finds the loss and the weight of each row
    patches.py     lists everything that the plugin patches in Megatron-SWIFT
"""
