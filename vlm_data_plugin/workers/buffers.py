"""The rank's stock of memory files, each of which carries a task to a worker and its result back.

They are reused, since fresh pages cost several times as much as the copy. The rank maps a result without copying
it, and takes the file back only when the last tensor that views it is gone. Each file costs two descriptors, its own
and its mapping's, so once very many are held, further results are copied out instead.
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

_MOST_OVERSIZE = 4  # a buffer that is more than this many times as large as its result is cut down
_POPULATE = getattr(mmap, "MAP_POPULATE", 0)
_MOST_HELD = 8192  # well below the kernel's limit on mappings
_DESCRIPTORS_PER_HELD = 8  # of the process's limit, so that buffers take a quarter of it


class Buffer:
    """One memory file, and the rank's mapping of it. It is closed when nothing refers to it any more."""

    live: ClassVar["weakref.WeakSet[Buffer]"] = weakref.WeakSet()  # of all pools, closed ones too

    def __init__(self) -> None:
        self.file = scratch_file()
        self._mapping: mmap.mmap | None = None
        weakref.finalize(self, self.file.close)
        Buffer.live.add(self)

    @property
    def capacity(self) -> int:
        return len(self._mapping) if self._mapping else 0

    def mapped(self, size: int) -> mmap.mmap:
        """A mapping of at least its first `size` bytes. The last one is kept if it fits well enough."""
        if not size <= self.capacity <= _MOST_OVERSIZE * max(size, SMALLEST_VIEWED):
            self._mapping = None
            self.file.truncate(size)
            # Populating moves the page faults off the training thread, and makes the pages count in this process.
            self._mapping = mmap.mmap(self.file.fileno(), size, mmap.MAP_SHARED | _POPULATE)
        assert self._mapping
        return self._mapping


class Buffers:
    """Hands out buffers. One that has been `read` comes back by itself, in whichever thread drops its last view."""

    def __init__(self) -> None:
        self._free: deque[Buffer] = deque()
        self._most_held = _most_held()
        self._has_copied = False

    def take(self) -> Buffer:
        return self._free.pop() if self._free else Buffer()

    def read(self, buffer: Buffer, size: int) -> Result:
        """What a worker wrote to the buffer."""
        data = np.frombuffer(buffer.mapped(size), np.uint8, size)  # every view of the result keeps this alive
        if len(Buffer.live) - len(self._free) <= self._most_held:
            weakref.finalize(data, self._free.append, buffer)
            return read_payload(data.data)
        if not self._has_copied:
            self._has_copied = True
            logger.debug("Results are copied while over %d buffers are held, to save descriptors.", self._most_held)
        # Unlike the heap, a mapping is aligned and goes back to the system at once.
        copy = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _POPULATE), np.uint8)
        np.copyto(copy, data)
        self._free.append(buffer)
        return read_payload(copy.data)

    def free_bytes(self) -> int:
        return sum(buffer.capacity for buffer in self._free.copy())  # a finalizer may append meanwhile

    def release_free(self) -> None:
        self._free.clear()


def _most_held() -> int:
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        return _MOST_HELD
    return min(descriptors // _DESCRIPTORS_PER_HELD, _MOST_HELD)
