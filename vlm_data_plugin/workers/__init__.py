"""Runs any callable in worker processes, in order and within a memory budget, and replaces workers that die.

The rank (the trainer's process) forks a fork server. The fork server forks the workers of one pool or of several pools.

In reading order:

    file                 runs in              what the file holds
    task.py              rank, worker         the contract between the pool and the callable
    pool.py              rank                 the entry point, and the rules for when a task may start
    reorder_buffer.py    rank                 the tasks and results in order, and the worker deaths of each task
    worker_group.py      rank                 the live workers of a pool
    messages.py          all three            the messages between the processes, and the states of a worker
    worker.py            worker               the main loop of a worker
    fork_server.py       rank, fork server    the process that forks the workers, and the requests to that process
    ipc.py               all three            how messages, tasks and results are sent
    buffers.py           rank                 the reusable in-memory files that carry tasks and results
    memory_guard.py      rank                 how many workers the free memory allows
    memory_monitor.py    rank                 the memory limits, the memory in use, and the safety margin
    cgroups.py           rank                 the memory limits and memory use of control groups
    cpus.py              rank                 the default number of workers
"""
