"""What the tests and the benchmarks share: datasets, tiny models, and a way to run the real hosts."""
