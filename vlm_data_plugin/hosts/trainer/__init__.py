"""Connects lazy datasets to any transformers Trainer. Both host adapters build on this package.

All of this code runs in the training process, not in the workers. In reading order:
    attach.py        the entry point, `attach`
    settings.py      checks the Trainer's settings, and turns them into a `Schedule`
    trl.py           makes the datasets of TRL's `SFTTrainer` lazy
    context.py       holds the state that training and evaluation share, and moves batches to the device
    training.py      hooks into a training run to resume, log and save
    train_loader.py  the training loader that the Trainer iterates over
    row_loss.py      finds the loss of each row in the model's loss, and applies the row's weight
    dataset_losses.py  logs the loss of each dataset, and records the loss of each row
    earlier_runs.py  reads an earlier run's checkpoint, to keep trained rows out of validation
    extra_steps.py   adds steps for the rows that are left at the end of a packed run
    evaluation.py    the evaluation loader, and the hooks that count every usable row once
"""
