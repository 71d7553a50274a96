"""Runs any callable in worker processes, in order, within a memory budget, and outlives their deaths.

The rank (the trainer's process) forks a fork server, which forks the workers of one pool or of several.

In reading order:

    file                 runs in              what it holds
    task.py              rank, worker         the contract between the pool and the callable
    pool.py              rank                 the entry point, and what may start when
    reorder_buffer.py    rank                 tasks and results in order, and the deaths on each
    worker_group.py      rank                 the live workers
    messages.py          all three            what they send each other, and a worker's states
    worker.py            worker               its main loop
    fork_server.py       rank, fork server    the process that forks the workers, and the requests to it
    ipc.py               all three            how messages, tasks and results travel
    buffers.py           rank                 the reused memory files for tasks and results
    memory_guard.py      rank                 how many workers the memory allows
    memory_monitor.py    rank                 how much memory is in use, and of what limit
    memory_margin.py     rank                 how much of a limit is kept free
    cgroups.py           rank                 the limits and the use of control groups
    cpus.py              rank                 the default worker count
"""
