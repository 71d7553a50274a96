"""The reorder buffer: tasks from the one that the trainer needs next to the furthest one started."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.workers.fork_server import KILLED
from vlm_data_plugin.workers.worker import NO_ATTEMPT

_STRIKES = 2
_STRIKES_FOR_KILLS = 4  # SIGKILL comes from outside, and often finds a bystander
_MOST_UNEXPLAINED_DEATHS = 20


@dataclass(eq=False)
class Job:
    number: int
    task: Any
    running: bool = False
    done: bool = False
    result: Any = None
    error: BaseException | None = None
    size: int = 0
    deaths: Counter[int] = field(default_factory=Counter)
    deadly: dict[int, str] = field(default_factory=dict)

    def record_death(self, attempt_id: int, cause: str) -> None:
        self.deaths[attempt_id] += 1
        if attempt_id != NO_ATTEMPT and self.deaths[attempt_id] >= (
            _STRIKES_FOR_KILLS if cause == KILLED else _STRIKES
        ):
            self.deadly[attempt_id] = cause
        if self.deaths[attempt_id] >= _MOST_UNEXPLAINED_DEATHS:
            self.done = True
            self.error = StreamError(
                f"{self.deaths[attempt_id]} loader workers in a row ended on one batch, and no single row is to blame. "
                f"The last {cause}. If memory is short, lower the batch size or the pixel limits."
            )


class ReorderBuffer:
    def __init__(self, tasks: Iterable[Any]) -> None:
        self._upcoming: Iterator[Job] = (Job(number, task) for number, task in enumerate(tasks))
        self._jobs: deque[Job] = deque()

    def head(self) -> Job | None:
        """None when all tasks have been taken."""
        return self._at(0)

    def pop(self) -> None:
        self._jobs.popleft()

    def next_to_start(self, depth: int) -> Job | None:
        for place in range(depth):
            job = self._at(place)
            if job is None or not (job.running or job.done):
                return job
        return None

    def buffered_bytes(self) -> int:
        return sum(job.size for job in self._jobs)

    def drop_results_beyond(self, depth: int) -> None:
        """They will be made again, to the same result."""
        for job in list(self._jobs)[depth:]:
            if job.done and not job.error:
                job.done, job.result, job.size = False, None, 0

    def _at(self, place: int) -> Job | None:
        if place == len(self._jobs) and (job := next(self._upcoming, None)):
            self._jobs.append(job)
        return self._jobs[place] if place < len(self._jobs) else None
