"""What the rank, the fork server and the workers send each other. All three use this module.

The states of a worker, where `>` marks a message from the rank and `<` one to it:

      > StartWorker
      < WorkerStarted                    < BeginAttempt
            |                               +-----+
            v                               |     v
        +------+       > RunTask          +---------+   < NeedMemory    +------------+
        |      | -----------------------> |         | ----------------> |  waiting   |
        | idle |                          | running |                   | for memory |
        |      | <----------------------- |         | <---------------- |            |
        +------+  < TaskDone, TaskFailed  +---------+   > GrantMemory   +------------+
            |                                  |                              |
            +----------------------------------+------------------------------+
                                               |  > EndWorker
                                               v  < WorkerEnded
                                           +-------+
                                           | ended |
                                           +-------+

The messages that start and end a worker are exchanged with the fork server, and the rest with the worker itself.
The rank ends a worker that has died, hung or leaked, or that is no longer wanted. Only a running one can time out.

A message has at most three integers, and may have a file descriptor as its last field. All sizes are in bytes.
"""

from collections.abc import Mapping
from typing import NamedTuple, get_args

from vlm_data_plugin.workers.task import Task


class RunTask(NamedTuple):
    """To an idle worker: run the `TaskPayload` that is in this buffer, and write the result over it."""

    granted: int  # what the task may use without asking
    may_keep: int  # the growth above which the worker returns its freed pages to the system afterwards
    size: int  # of the payload
    descriptor: int  # of the buffer


class TaskPayload(NamedTuple):
    """What the buffer of a `RunTask` holds."""

    task: Task
    fatal_attempts: Mapping[int, str]  # the ids that must not be tried again, each with how its last worker ended


class BeginAttempt(NamedTuple):
    """From a running worker: restart my timeout, and blame this attempt if I die. There is no reply."""

    attempt_id: int


class NeedMemory(NamedTuple):
    """From a running worker: the task needs more than it was granted, and waits for `GrantMemory`."""

    size: int  # in all


class GrantMemory(NamedTuple):
    """To a worker that waits for memory: go on."""

    size: int  # in all


class TaskDone(NamedTuple):
    """From a worker that is now idle: the result is in the buffer."""

    peak: int  # the most that the task used, its result included
    growth: int  # of the worker's private memory since it started
    size: int  # of what is in the buffer


class TaskFailed(NamedTuple):
    """Like `TaskDone`, but the buffer holds the exception that the task raised."""

    peak: int
    growth: int
    size: int


class AddClient(NamedTuple):
    """To the fork server: also answer a pool's requests on this channel, until it is closed. There is no reply."""

    place: int  # among the server's works, of the one that the pool's workers run
    descriptor: int  # of the server's end


class StartWorker(NamedTuple):
    """To the fork server: fork a worker."""

    descriptor: int  # of the worker's end of a new channel to the rank


class WorkerStarted(NamedTuple):
    """The fork server's reply to `StartWorker`."""

    pid: int


class EndWorker(NamedTuple):
    """To the fork server: kill this worker if it still runs, and reap it."""

    pid: int


class WorkerEnded(NamedTuple):
    """The fork server's reply to `EndWorker`."""

    status: int  # as `forking.kill_and_reap` returns it


ToWorker = RunTask | GrantMemory
FromWorker = BeginAttempt | NeedMemory | TaskDone | TaskFailed
ToForkServer = AddClient | StartWorker | EndWorker
FromForkServer = WorkerStarted | WorkerEnded
Message = ToWorker | FromWorker | ToForkServer | FromForkServer

MESSAGE_TYPES: tuple[type[Message], ...] = get_args(Message)
