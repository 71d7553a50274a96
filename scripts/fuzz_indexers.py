"""Fuzzes the JSON indexers for longer than the tests do.

python -m scripts.fuzz_indexers SECONDS [SEED]
"""

import sys

from tests.support.fuzzing import fuzz

if __name__ == "__main__":
    seconds = float(sys.argv[1])
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    print(f"{fuzz(seconds, seed):,} files, with no crash, hang or disagreement.")
