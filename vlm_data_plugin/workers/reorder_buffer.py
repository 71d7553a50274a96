"""The rank's record of the tasks, from the one that the consumer needs next to the furthest one started."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from vlm_data_plugin.errors import Outage, StreamError
from vlm_data_plugin.log import logger
from vlm_data_plugin.workers.fork_server import KILLED
from vlm_data_plugin.workers.task import NO_ATTEMPT, Result, Task

_DEATHS_TO_BLAME = 2
_KILLS_TO_BLAME = 4  # SIGKILL comes from outside, and often finds a bystander
_MOST_UNEXPLAINED_DEATHS = 20


@dataclass(eq=False)
class Job:
    """A task and what has become of it. One that is neither running nor done waits to be started, perhaps again."""

    number: int  # the task's place in the order
    task: Task
    running: bool = False  # in a worker, or being staged
    done: bool = False  # with a result or an error
    result: Result = None
    error: BaseException | None = None
    size: int = 0  # of the buffer that its result holds on to
    deaths: Counter[int] = field(default_factory=Counter)  # of its workers, by attempt id
    fatal_attempts: dict[int, str] = field(default_factory=dict)  # by id, each with how its last worker ended
    was_withheld: bool = False  # whether it has had to wait for memory
    outage_was_raised: bool = False  # to the consumer, who has yet to get anything else from it

    @property
    def failed_by_outage(self) -> bool:
        return isinstance(self.error, Outage)

    def reset(self) -> None:
        """Has a job that is done wait to be started again."""
        self.done, self.result, self.error, self.size = False, None, None, 0

    def record_death(self, attempt_id: int, cause: str) -> None:
        """A few deaths make an attempt fatal. Many that this does not stop make the whole job fail."""
        self.deaths[attempt_id] += 1
        deaths = self.deaths[attempt_id]
        enough_to_blame = _KILLS_TO_BLAME if cause == KILLED else _DEATHS_TO_BLAME
        if attempt_id != NO_ATTEMPT and deaths >= enough_to_blame:
            self.fatal_attempts[attempt_id] = cause
            logger.debug("Attempt %d of task %d ended %d workers, and is given up.", attempt_id, self.number, deaths)
        if deaths >= _MOST_UNEXPLAINED_DEATHS:
            self.done = True
            self.error = StreamError(
                f"{deaths} loader workers in a row ended on one batch, and no single row is to blame. "
                f"The last {cause}. If memory is short, lower the batch size or the pixel limits."
            )


class ReorderBuffer:
    """Jobs in the order of their tasks, whatever the order in which they finish.

    `tasks` may be endless, or have more after it has run out. It is advanced only when a job is asked for. A `depth`
    counts jobs from the head.
    """

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._upcoming: Iterator[Job] = itertools.starmap(Job, enumerate(tasks))
        self._jobs: deque[Job] = deque()

    def head(self) -> Job | None:
        """The job that the consumer needs next. None when it has taken them all."""
        return self._at(0)

    def pop(self) -> None:
        """If the head has outlasted an outage, the later jobs that failed in it are run again."""
        if not self._jobs.popleft().outage_was_raised:
            return
        for job in self._jobs:
            if job.failed_by_outage:
                logger.debug("Task %d failed in an outage that is over, and will run again.", job.number)
                job.reset()

    def next_to_start(self, depth: int) -> Job | None:
        """The first job within `depth` that waits to be started. None behind one that an outage holds up."""
        for place in range(depth):
            job = self._at(place)
            if job is None:
                break
            if not job.running and not job.done:
                return job
            if job.failed_by_outage or job.outage_was_raised:
                break
        return None

    def buffered_bytes(self) -> int:
        return sum(job.size for job in self._jobs)

    def drop_results_beyond(self, depth: int) -> None:
        """Frees their memory. They will be made again, to the same result."""
        for job in list(self._jobs)[depth:]:
            if job.done and not job.error:
                job.reset()

    def _at(self, place: int) -> Job | None:
        if place == len(self._jobs):
            job = next(self._upcoming, None)
            if job is not None:
                self._jobs.append(job)
        return self._jobs[place] if place < len(self._jobs) else None
