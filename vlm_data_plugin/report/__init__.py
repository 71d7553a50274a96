"""What the command-line tools find out about the data of a run, and how they show it."""
