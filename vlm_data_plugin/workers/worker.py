"""The worker's side of the pool: take a task, say what it is doing, send the result.

A worker's own memory: how much it holds, and whether glibc keeps freed pages for the next batch.
"""

import contextlib
import ctypes
import os
import pickle
import traceback
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.workers.buffers import pack, unpack
from vlm_data_plugin.workers.ipc import Channel
from vlm_data_plugin.workers.task import NO_ATTEMPT, FatalAttempt, Progress, Work

__all__ = ["NO_ATTEMPT", "FatalAttempt", "Progress", "Say", "Work", "serve"]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Say(IntEnum):
    TASK = 0  # to the worker: bytes granted, bytes it may keep afterwards, and the size of the task in its buffer
    BEGIN = 1  # the attempt that starts now
    NEED = 2  # the bytes that the task needs in all; the worker waits for GO
    GO = 3
    DONE = 4  # peak bytes, bytes kept, and the size of the result in the buffer
    FAILED = 5  # as DONE, with an exception


class _Reporter(Progress):
    def __init__(self, channel: Channel, granted: int, deadly: Mapping[int, str]) -> None:
        self._channel = channel
        self._granted = granted
        self._deadly = deadly

    def begin(self, attempt_id: int) -> None:
        if attempt_id in self._deadly:
            raise FatalAttempt(self._deadly[attempt_id])
        self._channel.send(Say.BEGIN, attempt_id)

    def reserve(self, size: int) -> None:
        if size > self._granted:
            self._channel.send(Say.NEED, size)
            self._granted = self._channel.receive().numbers[0]


def serve(channel: Channel, work: Work) -> None:
    keep_freed_pages()
    at_birth = Usage.read().private
    while True:
        _, (granted, may_keep, size), buffer = channel.receive()
        assert buffer is not None
        task, deadly = unpack(memoryview(os.pread(buffer, size, 0)))
        reset_high_water()
        try:
            result = work(task, _Reporter(channel, granted, deadly))
            channel.send(Say.BEGIN, NO_ATTEMPT)
            kind, size = Say.DONE, pack(result, buffer)
            del result
        except Exception as error:
            kind, size = Say.FAILED, pack(_portable(error), buffer)
        os.close(buffer)
        if (usage := Usage.read()).private - at_birth > may_keep:
            return_freed_pages()
            usage = usage._replace(private=Usage.read().private)
        channel.send(
            kind, max(usage.high_water - usage.file_backed - at_birth, 0) + size, usage.private - at_birth, size
        )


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


class Usage(NamedTuple):
    private: int
    file_backed: int
    high_water: int

    @classmethod
    def read(cls) -> "Usage":
        try:
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            return cls(*(int(status[key].split()[0]) * 1024 for key in ("RssAnon", "RssFile", "VmHWM")))
        except (OSError, KeyError):
            return cls(0, 0, 0)


def reset_high_water() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def keep_freed_pages() -> None:
    """By default each large array gets fresh pages, and faulting them in costs more than the work done on them."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_pages() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
