"""Transforms that the hosts import by the name of this file."""

import functools
import gc
import os
import time
from pathlib import Path

IMPORTED_BY = os.getpid()


def nothing(sample, rng):
    return sample


def slowly(sample, rng):
    time.sleep(0.5)
    return sample


def copies(sample, rng):
    return sample | {"images": [image.crop((0, 0, *image.size)) for image in sample["images"]]}


def rotate(sample, rng):
    """An angle near zero would move no pixel of a small image."""
    sample["images"] = [image.rotate(rng.uniform(5, 355)) for image in sample["images"]]
    return sample


def enlarge(sample, rng):
    side = int(rng.choice([56, 224, 448]))
    sample["images"] = [image.resize((side, side)) for image in sample["images"]]
    sample["messages"][0]["content"] += " Really?" * int(rng.integers(40))
    return sample


def lengthen(sample, rng):
    sample["messages"][0]["content"] += " Really?" * 12
    return sample


def report_forked_memory(sample, rng):
    """A worker sees the rank's memory as it was when the fork server was made."""
    _write_what_the_fork_holds(os.getpid())
    return sample


@functools.cache
def _write_what_the_fork_holds(pid):
    from torch.distributed.tensor import DTensor
    from transformers import Trainer

    if pid != IMPORTED_BY:
        gc.unfreeze()
        (trainer,) = [each for each in gc.get_objects() if Trainer in type(each).__mro__]
        is_sharded = all(isinstance(weight, DTensor) for weight in trainer.model.parameters())
        has_state = bool(trainer.optimizer and trainer.optimizer.state)
        with Path(os.environ["PROBE_OUT"], "forks.txt").open("a") as file:
            file.write(f"{is_sharded=} {has_state=}\n")


def one_in_100_is_slow(sample, rng):
    if int(sample["messages"][-1]["content"].partition(":")[0].partition("-")[2]) % 100 == 0:
        time.sleep(3)
    return sample
