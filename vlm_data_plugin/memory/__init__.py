"""Readings of memory, and a pure policy that turns them into a worker count."""
