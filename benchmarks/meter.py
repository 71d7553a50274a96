"""Runs a job on one core, and measures its whole process tree from outside."""

import contextlib
import ctypes
import os
import resource
import time
from dataclasses import dataclass

import psutil

from tests.support.jobs import HOST, Job, Result

_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Measured:
    result: Result
    cpu: float  # seconds, from start to finish
    peak: int  # summed PSS

    @property
    def first_step(self) -> float:
        return self.result.batches()[0]["cpu"]

    @property
    def rows_per_second(self) -> float:
        times = [batch["time"] for batch in self.result.batches()]
        return (len(times) - 1) / (times[-1] - times[0])


def measure(job: Job) -> Measured:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that the time of orphans is counted too
    cores = sorted(os.sched_getaffinity(0))
    core = cores[0 if HOST == "llamafactory" else -1]  # the two hosts can be measured side by side
    job.arguments()
    before, peak = children_cpu(), 0
    process = job.start("taskset", "--cpu-list", str(core))
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True)))
        time.sleep(1)
    psutil.wait_procs(psutil.Process().children(), timeout=10)
    return Measured(Result(job.out, process.returncode).ok(), children_cpu() - before, peak)


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
