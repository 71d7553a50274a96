"""The messages that the rank, the fork server and the workers send each other. All three use this module.

The diagram shows the states of a worker. `>` marks a message from the rank, and `<` marks a message to the rank.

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

The rank exchanges the messages that start and end a worker with the fork server, and all other messages with the worker
itself. The rank ends a worker that has died, hangs, sends `TaskBlocked`, leaks memory or is no longer needed. Only a
running worker can time out.

A message has at most three integers, and may have a file descriptor as its last field. All sizes are in bytes.
"""

from collections.abc import Mapping
from typing import NamedTuple, get_args

from vlm_data_plugin.workers.task import Task


class RunTask(NamedTuple):
    """Tells an idle worker to run the `TaskPayload` in a buffer, and to overwrite the buffer with the result."""

    granted: int  # the memory that the task may use without asking
    may_keep: int  # if the worker has grown by more than this after the task, it returns freed pages to the system
    size: int  # the size of the payload
    descriptor: int  # the file descriptor of the buffer


class TaskPayload(NamedTuple):
    """The contents of the buffer of a `RunTask`."""

    task: Task
    fatal_attempts: Mapping[int, str]  # for each attempt id that must not run again, how its last worker ended
    timeout: float  # the seconds after which the rank ends a worker that stays in one attempt


class BeginAttempt(NamedTuple):
    """Tells the rank to restart the worker's timeout, and to blame this attempt if the worker dies. It has no reply."""

    attempt_id: int


class NeedMemory(NamedTuple):
    """Tells the rank that a task needs more memory than it was granted. The worker then waits for `GrantMemory`."""

    size: int  # the total that the task needs, including what is already granted


class GrantMemory(NamedTuple):
    """Tells a worker that waits for memory to continue."""

    size: int  # the total that the task may now use


class TaskDone(NamedTuple):
    """Tells the rank that the result is in the buffer, and that the worker is idle."""

    peak: int  # the most memory that the task used, including its result
    growth: int  # how much the worker's private memory has grown since the worker started
    size: int  # the size of the payload in the buffer


class TaskFailed(NamedTuple):
    """Like `TaskDone`, but the buffer holds the exception that the task raised."""

    peak: int
    growth: int
    size: int


class TaskBlocked(NamedTuple):
    """Tells the rank that the task hangs in an outage. The buffer holds the Outage, and the worker must be ended."""

    size: int


class AddClient(NamedTuple):
    """Tells the fork server to answer one pool's requests on a new channel, while it is open. It has no reply."""

    place: int  # the index, in the server's `works`, of the work that the pool's workers run
    descriptor: int  # the server's end of the new channel


class StartWorker(NamedTuple):
    """Tells the fork server to fork a worker."""

    descriptor: int  # the worker's end of a new channel to the rank


class WorkerStarted(NamedTuple):
    """The fork server's reply to `StartWorker`."""

    pid: int


class EndWorker(NamedTuple):
    """Tells the fork server to kill a worker if the worker still runs, and to reap it."""

    pid: int


class WorkerEnded(NamedTuple):
    """The fork server's reply to `EndWorker`."""

    status: int  # the result of `fork_server.kill_and_reap`


ToWorker = RunTask | GrantMemory
FromWorker = BeginAttempt | NeedMemory | TaskDone | TaskFailed | TaskBlocked
ToForkServer = AddClient | StartWorker | EndWorker
FromForkServer = WorkerStarted | WorkerEnded
Message = ToWorker | FromWorker | ToForkServer | FromForkServer

MESSAGE_TYPES: tuple[type[Message], ...] = get_args(Message)
