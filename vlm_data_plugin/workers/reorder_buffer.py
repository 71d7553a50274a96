"""Keeps a pool's tasks in order, from the task that the consumer needs next to the last task that has started."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from vlm_data_plugin.errors import Outage, StreamError
from vlm_data_plugin.log import logger
from vlm_data_plugin.workers.fork_server import KILLED
from vlm_data_plugin.workers.task import NO_ATTEMPT, Result, Task

_DEATHS_TO_BLAME = 2  # an attempt is fatal once this many workers have died in it
_KILLS_TO_BLAME = 4  # higher, because SIGKILL comes from outside and often hits a worker that is not at fault
_MOST_UNEXPLAINED_DEATHS = 20


@dataclass(eq=False)
class Job:
    """A task and its current state. A job that is neither running nor done is waiting to start, or to start again."""

    number: int  # the task's index in the pool's order
    task: Task
    running: bool = False  # whether a worker runs the task
    is_unstaged: bool = False  # whether the job has a result that the pool has yet to stage
    done: bool = False  # whether the job has a result or an error
    result: Result = None
    error: BaseException | None = None
    size: int = 0  # the size of the buffer that the result keeps in use
    deaths: Counter[int] = field(default_factory=Counter)  # how many workers died, by attempt id
    fatal_attempts: dict[int, str] = field(default_factory=dict)  # by attempt id: how the last worker ended
    restarts: int = 0  # how often the fork server was restarted while the consumer waited for this job
    was_withheld: bool = False  # whether the job has had to wait for memory
    outage_was_raised: bool = False  # whether the consumer got an Outage from this job, and still waits for its result

    @property
    def failed_by_outage(self) -> bool:
        return isinstance(self.error, Outage)

    @property
    def is_ready(self) -> bool:
        """Whether the consumer can take the job's result or error."""
        return self.done and not self.is_unstaged

    def reset(self) -> None:
        """Discards the result or the error of a finished job, so that the job starts again."""
        self.done, self.result, self.error, self.size, self.is_unstaged = False, None, None, 0, False

    def record_death(self, attempt_id: int, cause: str) -> None:
        """Counts the death of a worker against one attempt of this job.

        A few deaths make the attempt fatal, so that the task skips the attempt. If workers still keep dying, the whole
        job fails with a StreamError.

        Args:
            attempt_id: The attempt that the worker was running, or NO_ATTEMPT.
            cause: How the worker ended, in words that can follow "The worker".
        """
        self.deaths[attempt_id] += 1
        deaths = self.deaths[attempt_id]
        enough_to_blame = _KILLS_TO_BLAME if cause == KILLED else _DEATHS_TO_BLAME
        if attempt_id != NO_ATTEMPT and deaths >= enough_to_blame:
            self.fatal_attempts[attempt_id] = cause
            logger.debug("Attempt %d of task %d has ended %d workers. Skipping it.", attempt_id, self.number, deaths)
        if deaths >= _MOST_UNEXPLAINED_DEATHS:
            self.done = True
            self.error = StreamError(
                f"{deaths} loader workers in a row ended on one batch, and no single row is to blame. "
                f"The last worker {cause}. If memory is short, lower the batch size or the pixel limits."
            )


class ReorderBuffer:
    """Holds jobs in the order of their tasks, whatever the order in which the jobs finish.

    `tasks` may be endless, and may yield more tasks after it was exhausted. It is advanced only when a job is
    requested. The head is the job that the consumer needs next, and a `depth` is a number of jobs counted from the
    head.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._upcoming: Iterator[Job] = itertools.starmap(Job, enumerate(tasks))
        self._jobs: deque[Job] = deque()

    def head(self) -> Job | None:
        """Returns the job that the consumer needs next, or None if the consumer has taken all jobs."""
        return self._at(0)

    def pop(self) -> None:
        """Removes the head. If the head had failed in an outage, later jobs that failed in an outage run again."""
        if not self._jobs.popleft().outage_was_raised:
            return
        for job in self._jobs:
            if job.failed_by_outage:
                logger.debug("Task %d failed in an outage that is over, and will run again.", job.number)
                job.reset()

    def next_to_start(self, depth: int) -> Job | None:
        """Returns the first job within `depth` that is waiting to start, or None.

        Jobs behind a job that an outage is delaying are not returned.
        """
        for job in itertools.islice(self._jobs, depth):
            if not job.running and not job.done:
                return job
            if job.outage_was_raised or (job.error and job.failed_by_outage):
                return None
        return self._at(len(self._jobs)) if len(self._jobs) < depth else None

    def unstaged(self, depth: int) -> list[Job]:
        """Returns the jobs within `depth` whose results have yet to be staged."""
        return [job for job in itertools.islice(self._jobs, depth) if job.is_unstaged]

    def buffered_bytes(self) -> int:
        """Returns the total size of the buffers that hold the jobs' results."""
        return sum(job.size for job in self._jobs)

    def drop_results_beyond(self, depth: int) -> None:
        """Frees the results after the first `depth` jobs. Those jobs run again later, with the same results."""
        for job in list(self._jobs)[depth:]:
            if job.done and not job.error:
                job.reset()

    def _at(self, index: int) -> Job | None:
        if index == len(self._jobs):
            job = next(self._upcoming, None)
            if job is not None:
                self._jobs.append(job)
        return self._jobs[index] if index < len(self._jobs) else None
