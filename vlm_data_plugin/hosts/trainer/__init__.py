"""Joins lazy datasets to any transformers Trainer. Both host adapters build on this. All of it runs in the rank.

attach.py        the entry point
settings.py      what becomes of each of the Trainer's settings
trl.py           lazy datasets for TRL's `SFTTrainer`
context.py       what training and evaluation share
training.py      follows a run: resuming, logging and saving
train_loader.py  our DataLoader, as a Trainer drives it
extra_steps.py   steps for the rows that a packed run has left at its end
evaluation.py    follows each evaluation
eval_loader.py   its loader, under which every usable row counts once
transfer.py      moves batches to the device
"""
