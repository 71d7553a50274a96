"""Seeds and restores the global random generators, which the hosts use while they encode a row."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_globals(seed: int) -> None:
    """Seeds Python, NumPy and torch's CPU generator, so that a row does not depend on the process that loads it."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch = sys.modules.get("torch")
    if torch:
        torch.default_generator.manual_seed(seed)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Restores the global random generators on exit.

    Use this context when loading rows in the trainer's own process, where the same generators drive dropout.
    """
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
