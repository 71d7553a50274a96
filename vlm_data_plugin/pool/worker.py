"""The worker's side of the pool: take a task, say what it is doing, send the result."""

import contextlib
import ctypes
import pickle
import traceback
from collections.abc import Callable, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.pool.channel import Channel, pack

_TRIM_ABOVE_BYTES = 64 * 2**20


class Say(IntEnum):
    TASK = 0  # to the worker: bytes granted, and the task with the steps that are known to kill
    BEGIN = 1  # the step that starts now
    NEED = 2  # the bytes that the task needs in all; the worker waits for GO
    GO = 3
    DONE = 4  # peak bytes, bytes kept since the first task, and the result
    FAILED = 5  # as DONE, with an exception


NO_STEP = -1


class DeadlyStep(Exception):
    """This step keeps ending workers. The message says how."""


class Progress:
    """How a task reports. This base does nothing, for tasks that run in the trainer's own process."""

    def begin(self, step: int) -> None:
        """Restarts the timeout, and blames `step` if the worker dies. Raises DeadlyStep once that is clear."""

    def reserve(self, size: int) -> None:
        """Waits until the task may use `size` bytes in all."""


Work = Callable[[Any, Progress], Any]


class _Reporter(Progress):
    def __init__(self, channel: Channel, granted: int, deadly: Mapping[int, str]) -> None:
        self._channel = channel
        self._granted = granted
        self._deadly = deadly

    def begin(self, step: int) -> None:
        if step in self._deadly:
            raise DeadlyStep(self._deadly[step])
        self._channel.send(Say.BEGIN, step)

    def reserve(self, size: int) -> None:
        if size > self._granted:
            self._channel.send(Say.NEED, size)
            self._granted = self._channel.receive().first


def serve(channel: Channel, work: Work) -> None:
    settled = None
    while True:
        order = channel.receive()
        task, deadly = order.payload
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _Usage.read()
        try:
            result = work(task, _Reporter(channel, order.first, deadly))
            channel.send(Say.BEGIN, NO_STEP)
            kind, file = Say.DONE, pack(result)
            del result
        except Exception as error:
            kind, file = Say.FAILED, pack(_portable(error))
        if settled is None or _Usage.read().private - settled > _TRIM_ABOVE_BYTES:
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).malloc_trim(0)  # glibc keeps freed pages, which would look like a leak
        after = _Usage.read()
        settled = after.private if settled is None else settled
        with file:
            peak = after.high_water - after.file_backed - before.private + file.tell()
            channel.send(kind, max(peak, 0), after.private - settled, file.fileno())


class _Usage(NamedTuple):
    private: int
    file_backed: int
    high_water: int

    @classmethod
    def read(cls) -> "_Usage":
        try:
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            return cls(*(int(status[key].split()[0]) * 1024 for key in ("RssAnon", "RssFile", "VmHWM")))
        except (OSError, KeyError):
            return cls(0, 0, 0)


def _portable(error: Exception) -> Exception:
    """The error with its traceback, which pickling would lose."""
    if isinstance(error, StreamError):
        return error
    trace = RuntimeError(f"A loader worker failed:\n{''.join(traceback.format_exception(error))}")
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return trace
    copy.worker_trace = trace  # type: ignore[attr-defined]
    return copy
