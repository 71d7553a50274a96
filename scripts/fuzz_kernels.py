"""Fuzzes a build of kernels.c for longer than the tests do. `make fuzz-kernels` runs it under the sanitizers.

python -m scripts.fuzz_kernels CPU_SECONDS [LIBRARY [SEED]]
"""

import sys
import time
from pathlib import Path

import numpy as np

from tests.support.kernel_fuzzing import check_look_up, check_resize, try_bad_arguments
from vlm_data_plugin.media.kernels import LIBRARY, Kernels

if __name__ == "__main__":
    library = Path(sys.argv[2]).resolve() if len(sys.argv) > 2 else LIBRARY
    kernels = [Kernels(library, portable) for portable in (False, True)]
    deadline = time.process_time() + float(sys.argv[1])
    random = np.random.default_rng(int(sys.argv[3]) if len(sys.argv) > 3 else 0)
    rounds = 0
    while time.process_time() < deadline:
        check_resize(kernels, random, most_pixels=20_000_000 if rounds % 500 == 0 else 100_000)
        check_look_up(kernels, random)
        try_bad_arguments(kernels, random)
        rounds += 1
    print(f"{rounds:,} rounds, with no crash or disagreement.")
