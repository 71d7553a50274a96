"""Speed and memory, measured through the real command lines. docs/benchmarks.md has the method."""
