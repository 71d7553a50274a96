"""The adapter for LLaMA-Factory."""
