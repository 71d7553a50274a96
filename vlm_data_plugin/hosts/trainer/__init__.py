"""Joins a lazy dataset to any transformers Trainer. Both host adapters build on this."""
