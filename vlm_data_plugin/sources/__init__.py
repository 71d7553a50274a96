"""Records by row number, read in place."""
