"""A worker's main loop, which runs each task and sends back the result and the memory used. Runs only in workers."""

import contextlib
import ctypes
import os
import pickle
import re
import signal
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vlm_data_plugin.errors import Outage, StreamError
from vlm_data_plugin.storage.outages import WITNESS_SECONDS, ReadLog, logging_reads
from vlm_data_plugin.workers.ipc import Channel, read_payload, write_payload
from vlm_data_plugin.workers.messages import (
    BeginAttempt,
    GrantMemory,
    NeedMemory,
    RunTask,
    TaskBlocked,
    TaskDone,
    TaskFailed,
    TaskPayload,
)
from vlm_data_plugin.workers.task import NO_ATTEMPT, FatalAttempt, Progress, Work

_WATCH_SECONDS = 5.0  # how often the storage of a task that makes no progress is tested
_PR_SET_PDEATHSIG = 1  # from <sys/prctl.h>
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from <malloc.h>
_STATUS_LINE = re.compile(rb"\n(RssAnon|RssFile|VmHWM):\s*(\d+)")


def run_worker(channel: Channel, work: Work, fork_server_pid: int) -> None:
    """Runs tasks until the rank closes the channel or has the fork server kill this process."""
    channel.close_all_others()
    _die_with_parent()
    _volunteer_for_oom_kill()
    if os.getppid() != fork_server_pid:  # the fork server died before the parent-death signal was set up
        return
    _keep_freed_pages()
    baseline = _MemoryUsage.read().private
    watchdog = _Watchdog(channel)
    while True:
        request = channel.expect(RunTask)
        payload: TaskPayload = read_payload(memoryview(os.pread(request.descriptor, request.size, 0)))
        _reset_peak()
        reply_type, size = _run_task(channel, work, request, payload, watchdog)
        os.close(request.descriptor)

        usage = _MemoryUsage.read()
        peak = max(usage.peak - usage.file_backed - baseline, 0) + size
        growth = usage.private - baseline
        if growth > request.may_keep:
            _return_freed_pages()
            growth = _MemoryUsage.read().private - baseline
        channel.send(reply_type(peak, growth, size))


def _run_task(
    channel: Channel, work: Work, request: RunTask, payload: TaskPayload, watchdog: "_Watchdog"
) -> tuple[type[TaskDone | TaskFailed], int]:
    """Runs a task, and writes its result or error to the buffer. Returns the type of reply and the size written."""
    progress = _WorkerProgress(channel, request.granted, payload.fatal_attempts)
    try:
        with logging_reads() as log, watchdog.watching(_Watched(progress, log, request.descriptor), payload.timeout):
            result = work(payload.task, progress)
        channel.send(BeginAttempt(NO_ATTEMPT))  # a death while writing the result is not the last attempt's fault
        return TaskDone, write_payload(result, request.descriptor)
    except Exception as error:
        return TaskFailed, write_payload(_picklable(error), request.descriptor)


class _WorkerProgress(Progress):
    """Sends one task's progress to the rank."""

    def __init__(self, channel: Channel, granted: int, fatal_attempts: Mapping[int, str]) -> None:
        self._channel = channel
        self._granted = granted
        self._fatal_attempts = fatal_attempts
        self.latest = time.monotonic()  # when the current attempt began

    def begin(self, attempt_id: int) -> None:
        if attempt_id in self._fatal_attempts:
            raise FatalAttempt(self._fatal_attempts[attempt_id])
        self._channel.send(BeginAttempt(attempt_id))
        self.latest = time.monotonic()

    def reserve(self, size: int) -> None:
        if size > self._granted:
            self._channel.send(NeedMemory(size))
            self._granted = self._channel.expect(GrantMemory).size


class _Watched(NamedTuple):
    progress: _WorkerProgress
    log: ReadLog
    descriptor: int  # the buffer for the task's result


class _Watchdog:
    """A thread that fails the running task with an Outage, if the task hangs and its storage is unavailable.

    A read from a blocked mount raises no error and cannot be interrupted, so the task cannot notice the outage itself.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._task: _Watched | None = None
        self._replying = threading.Lock()  # either the task or this thread writes the reply, but never both
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def watching(self, task: _Watched, timeout: float) -> Iterator[None]:
        """Watches `task` during the block. An outage is found before the rank would blame a row after `timeout`."""
        self._task = task
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, args=[timeout], name="vlm-stream watchdog", daemon=True)
            self._thread.start()
        try:
            yield
        finally:
            with self._replying:
                self._task = None

    def _run(self, timeout: float) -> None:
        period = min(_WATCH_SECONDS, timeout / 5)
        while True:
            time.sleep(period)
            task = self._task
            if task is None or time.monotonic() - task.progress.latest < period:
                continue
            try:
                task.log.require_storage(min(WITNESS_SECONDS, timeout / 2))
            except Outage as outage:
                self._replying.acquire()
                if self._task is task:  # the lock stays held until the rank ends this process
                    self._channel.send(TaskBlocked(write_payload(outage, task.descriptor)))
                    return
                self._replying.release()


def _picklable(error: Exception) -> Exception:
    """Returns a picklable form of `error` that keeps the traceback, which pickling would lose.

    The traceback is stored as text in `worker_trace`, and the pool raises the error with `worker_trace` as its cause.
    An error that cannot be pickled is replaced by a RuntimeError that holds the traceback.
    """
    if isinstance(error, StreamError):  # the message is enough, so no traceback is needed
        return error
    trace = RuntimeError(f"A loader worker failed:\n{''.join(traceback.format_exception(error))}")
    if isinstance(error, StopIteration):  # raised by the pool, it would look like the end of the results
        return trace
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return trace
    copy.worker_trace = trace  # type: ignore[attr-defined]
    return copy


class _MemoryUsage(NamedTuple):
    """This process's resident memory in bytes. All fields are 0 if the kernel does not report them."""

    private: int
    file_backed: int
    peak: int  # the peak of the whole resident memory since `_reset_peak`

    @classmethod
    def read(cls) -> "_MemoryUsage":
        try:
            with open("/proc/self/status", "rb", buffering=0) as file:
                kibibytes = dict(_STATUS_LINE.findall(file.read()))
            return cls(*(int(kibibytes[key]) * 1024 for key in (b"RssAnon", b"RssFile", b"VmHWM")))
        except (OSError, KeyError):
            return cls(0, 0, 0)


def _reset_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _keep_freed_pages() -> None:
    """Makes malloc keep freed pages for reuse.

    By default each large array gets fresh pages, and the page faults cost more than the work that is done on the array.
    """
    with contextlib.suppress(AttributeError):  # not glibc
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _return_freed_pages() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _die_with_parent() -> None:
    with contextlib.suppress(AttributeError):  # not Linux
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _volunteer_for_oom_kill() -> None:
    """Makes the kernel's OOM killer choose this worker first, because a worker can be replaced and the rank cannot."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
