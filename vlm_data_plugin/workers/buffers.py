"""The rank's reusable in-memory files. Each file carries a task to a worker and carries the result back.

The files are reused, because allocating fresh pages costs several times as much as copying the data. The rank maps a
result without copying it, and reuses the file only after the last tensor that views the file is freed. Each file needs
two file descriptors: one for the file and one for its mapping. So when very many files are in use, further results are
copied out of their files instead.
"""

import mmap
import resource
import weakref
from collections import deque
from typing import ClassVar

import numpy as np

from vlm_data_plugin.log import logger
from vlm_data_plugin.storage.scratch import scratch_file
from vlm_data_plugin.workers.ipc import SMALLEST_VIEWED, read_payload
from vlm_data_plugin.workers.task import Result

_MOST_OVERSIZE = 4  # a buffer is truncated if it is more than this many times as large as its result
_POPULATE = getattr(mmap, "MAP_POPULATE", 0)
_MOST_HELD = 8192  # the most buffers in use at once, well below the kernel's limit on mappings
# One buffer may be in use for this many descriptors of the process's limit, so buffers take a quarter of the limit.
_DESCRIPTORS_PER_HELD = 8


class Buffer:
    """One in-memory file and the rank's mapping of that file. The file closes when the buffer is freed."""

    live: ClassVar["weakref.WeakSet[Buffer]"] = weakref.WeakSet()  # the buffers of all pools, even closed pools

    def __init__(self) -> None:
        self.file = scratch_file()
        self._mapping: mmap.mmap | None = None
        weakref.finalize(self, self.file.close)
        Buffer.live.add(self)

    @property
    def capacity(self) -> int:
        """The size of the current mapping in bytes, or 0 if the file is not mapped."""
        return len(self._mapping) if self._mapping else 0

    def mapped(self, size: int) -> mmap.mmap:
        """Returns a mapping of at least the first `size` bytes of the file.

        The previous mapping is reused unless it is too small or much too large.
        """
        if not size <= self.capacity <= _MOST_OVERSIZE * max(size, SMALLEST_VIEWED):
            self._mapping = None
            self.file.truncate(size)
            # MAP_POPULATE moves the page faults off the training thread, and makes the pages count as this process's
            # memory.
            self._mapping = mmap.mmap(self.file.fileno(), size, mmap.MAP_SHARED | _POPULATE)
        assert self._mapping
        return self._mapping


class Buffers:
    """The buffers of one pool.

    After `read`, a buffer becomes free again automatically, in whichever thread drops the last view of its result.
    """

    def __init__(self) -> None:
        self._free: deque[Buffer] = deque()
        self._most_held = _most_held()
        self._has_copied = False

    def take(self) -> Buffer:
        """Returns a free buffer, or a new buffer if none is free."""
        return self._free.pop() if self._free else Buffer()

    def read(self, buffer: Buffer, size: int) -> Result:
        """Returns the result that a worker wrote to the first `size` bytes of `buffer`.

        Large tensors in the result are views of the buffer. If too many buffers are in use, the result is copied.
        """
        data = np.frombuffer(buffer.mapped(size), np.uint8, size)  # every view of the result keeps `data` alive
        if len(Buffer.live) - len(self._free) <= self._most_held:
            weakref.finalize(data, self._free.append, buffer)
            return read_payload(data.data)
        if not self._has_copied:
            self._has_copied = True
            logger.debug("Over %d buffers are in use, so results are copied to save file descriptors.", self._most_held)
        # Unlike heap memory, a mapping is aligned, and returns to the operating system as soon as it is freed.
        copy = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _POPULATE), np.uint8)
        np.copyto(copy, data)
        self._free.append(buffer)
        return read_payload(copy.data)

    def free_bytes(self) -> int:
        """Returns the total size of the buffers that are not in use."""
        return sum(buffer.capacity for buffer in self._free.copy())  # a finalizer may append during the loop

    def release_free(self) -> None:
        """Closes the buffers that are not in use, which frees their memory."""
        self._free.clear()


def _most_held() -> int:
    """Returns how many buffers may be in use at once, given the process's limit on open files."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        return _MOST_HELD
    return min(descriptors // _DESCRIPTORS_PER_HELD, _MOST_HELD)
