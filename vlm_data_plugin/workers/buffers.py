"""Memory files that carry a task to a worker and its result back.

They are reused, since fresh pages cost several times as much as the copy. The rank maps a result without copying
it, and takes the file back only when the last tensor that views it is gone.
"""

import copyreg
import io
import mmap
import os
import pickle
import struct
import sys
import weakref
from collections import deque
from typing import Any

import numpy as np

from vlm_data_plugin.storage.scratch import scratch_file

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_SMALLEST_VIEWED = 2**18  # smaller tensors are copied, so that keeping the labels does not keep the pixels


class Buffer:
    def __init__(self) -> None:
        self.file = scratch_file()
        self.mapping: mmap.mmap | None = None
        weakref.finalize(self, self.file.close)

    @property
    def capacity(self) -> int:
        return len(self.mapping) if self.mapping else 0


class Buffers:
    def __init__(self) -> None:
        self._free: deque[Buffer] = deque()

    def take(self) -> Buffer:
        return self._free.pop() if self._free else Buffer()

    def free_bytes(self) -> int:
        return sum(buffer.capacity for buffer in self._free.copy())

    def release_free(self) -> None:
        self._free.clear()

    def read(self, buffer: Buffer, size: int) -> Any:
        if not size <= buffer.capacity <= 4 * max(size, _SMALLEST_VIEWED):
            buffer.mapping = None
            buffer.file.truncate(size)
            # Populating moves the page faults off the training thread, and makes the pages count in this process.
            buffer.mapping = mmap.mmap(buffer.file.fileno(), size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        assert buffer.mapping
        lease = np.frombuffer(buffer.mapping, np.uint8, size)
        weakref.finalize(lease, self._free.append, buffer)
        return unpack(lease.data)


def pack(payload: Any, descriptor: int) -> int:
    """Writes the payload's large buffers, then its pickle, then the length of that. Returns the size of it all."""
    buffers: list[pickle.PickleBuffer] = []
    body = io.BytesIO()
    pickler = pickle.Pickler(body, protocol=5, buffer_callback=buffers.append)
    if torch := sys.modules.get("torch"):
        pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    pickler.dump(payload)
    spans, end = [], 0
    for buffer in buffers:
        start = end + -end % _ALIGNMENT
        end = _write(descriptor, buffer.raw(), start)
        spans.append((start, end))
    tail = pickle.dumps((spans, body.getvalue()))
    return _write(descriptor, memoryview(tail + _LENGTH.pack(len(tail))), end)


def unpack(data: memoryview) -> Any:
    (length,) = _LENGTH.unpack(data[-_LENGTH.size :])
    spans, body = pickle.loads(data[-_LENGTH.size - length : -_LENGTH.size])
    views = (data[start:stop] for start, stop in spans)
    return pickle.loads(body, buffers=[view if len(view) >= _SMALLEST_VIEWED else bytearray(view) for view in views])


def _write(descriptor: int, data: memoryview, offset: int) -> int:
    while data:  # one call writes 2 GiB at most
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
    return offset


def _reduce_tensor(tensor: Any) -> Any:
    if tensor.device.type != "cpu" or tensor.is_sparse or not tensor.numel():
        return tensor.__reduce_ex__(5)
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    as_bytes = flat.view(sys.modules["torch"].uint8).numpy()  # numpy has no bfloat16
    return _rebuild_tensor, (pickle.PickleBuffer(as_bytes), tensor.dtype, tuple(tensor.shape))


def _rebuild_tensor(buffer: memoryview, dtype: Any, shape: tuple[int, ...]) -> Any:
    return sys.modules["torch"].frombuffer(buffer, dtype=dtype).view(shape)
