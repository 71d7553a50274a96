"""Fuzzes the JSON indexers for longer than the tests do.

python -m scripts.fuzz_indexers SECONDS [SEED]
"""

import sys

from tests.support.fuzzing import fuzz

if __name__ == "__main__":
    print(f"{fuzz(float(sys.argv[1]), *map(int, sys.argv[2:])):,} files, with no crash, hang or disagreement.")
