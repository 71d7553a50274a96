"""The contract between the pool and the callable that the pool runs.

    work(task, progress) -> result

A worker inherits `work` through the fork, so `work` need not be picklable. Tasks and results are pickled. A task starts
again if its worker ends or its result is dropped, so a task must return the same result every time.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Task: TypeAlias = Any  # the pool never looks inside a task or a result
Result: TypeAlias = Any
Work = Callable[[Task, "Progress"], Result]

NO_ATTEMPT = -1  # the attempt id while no particular attempt could be blamed for a worker's death


class Progress:
    """Lets a running task tell the pool what the task is about to do. Only the thread that runs the task may call it.

    An attempt is a part of a task that can be blamed separately for a worker's death, such as loading one row. The task
    chooses the attempt ids, and must use the same id for an attempt every time that the task starts again.

    This base class does nothing. It serves tasks that run in the trainer's own process.
    """

    def begin(self, attempt_id: int) -> None:
        """Starts an attempt: restarts the timeout, and makes the pool blame this attempt if the worker dies.

        Raises:
            FatalAttempt: If this attempt has already ended several workers.
        """

    def reserve(self, size: int) -> None:
        """Waits until the task may use `size` bytes of memory in total."""


class FatalAttempt(Exception):
    """Workers keep ending in this attempt, so the task should continue without the attempt.

    The message says how the last of those workers ended.
    """
