"""Finds the least lossy version of a row that fits. It knows no model: it measures candidates."""
