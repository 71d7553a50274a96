"""The contract between the pool and the callable that it runs.

    work(task, progress) -> result

`work` reaches a worker by forking, so it need not be picklable. Tasks and results are pickled. A task starts again
if its worker ends or its result is dropped, so it must give the same result every time.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Task: TypeAlias = Any  # the pool never looks inside either of these
Result: TypeAlias = Any
Work = Callable[[Task, "Progress"], Result]

NO_ATTEMPT = -1  # in place of an attempt's id, while nothing in particular could be blamed


class Progress:
    """How a running task tells the pool what it is about to do. Only the thread that runs the task may call it.

    An attempt is a part of a task that can be blamed by itself, such as loading one row. The task chooses the ids,
    and gives an attempt the same one every time that it starts again.

    This base does nothing, for tasks that run in the trainer's own process.
    """

    def begin(self, attempt_id: int) -> None:
        """Restarts the timeout, and blames this attempt if the worker dies. Raises FatalAttempt once that is clear."""

    def reserve(self, size: int) -> None:
        """Waits until the task may use `size` bytes in all."""


class FatalAttempt(Exception):
    """This attempt keeps ending workers, so the task should go on without it. The message says how the last ended."""
