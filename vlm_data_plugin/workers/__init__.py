"""Runs any callable in worker processes, in order, within a memory budget, and outlives their deaths."""
