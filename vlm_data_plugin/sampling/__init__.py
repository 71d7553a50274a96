"""Which row goes where: pure functions of seed, epoch and position, in constant memory."""
