"""Adapters to the trainers. No other part of the package imports one."""
