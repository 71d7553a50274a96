"""Tiny models, workloads and launchers for the tests, the benchmarks and the demo."""
