"""The global random generators, which hosts draw from while they encode a row."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_globals(seed: int) -> None:
    """A row must not depend on the process that loads it."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch = sys.modules.get("torch")
    if torch:
        torch.default_generator.manual_seed(seed)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """For loading in the trainer's own process, whose generators drive dropout."""
    torch = sys.modules.get("torch")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
