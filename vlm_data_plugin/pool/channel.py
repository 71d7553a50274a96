"""A private line between two processes.

Only a header of a few bytes goes through the socket, so neither side can be caught halfway through a message.
A payload travels as the descriptor of a finished scratch file, which the receiver maps without copying.
Nothing else holds that file, so it is freed with the last tensor that views it.
"""

import copyreg
import io
import mmap
import os
import pickle
import socket
import struct
import sys
import weakref
from typing import Any, BinaryIO, ClassVar, NamedTuple

from vlm_data_plugin.scratch import scratch_file

_HEADER = struct.Struct("<Bqq")
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_SMALLEST_MAPPED = 2**20  # a mapping holds a descriptor, so small payloads are copied instead


class Message(NamedTuple):
    kind: int
    first: int
    second: int
    payload: Any
    size: int


class Channel:
    """Raises EOFError or OSError once the other side is gone."""

    _open: ClassVar["weakref.WeakSet[Channel]"] = weakref.WeakSet()

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        Channel._open.add(self)

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        near, far = socket.socketpair()
        near.setblocking(True)  # whatever default timeout a library has set
        far.setblocking(True)
        return cls(near), cls(far)

    def close_all_others(self) -> None:
        """After a fork: an inherited end that stays open would hide the death of its owner."""
        for channel in list(Channel._open):
            if channel is not self:
                channel.close()

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def send(self, kind: int, first: int = 0, second: int = 0, descriptor: int | None = None) -> None:
        socket.send_fds(self.socket, [_HEADER.pack(kind, first, second)], [] if descriptor is None else [descriptor])

    def receive_descriptor(self) -> tuple[int, int, int, int | None]:
        header, descriptors, flags, _ = socket.recv_fds(self.socket, _HEADER.size, 1)
        if len(header) < _HEADER.size:
            raise EOFError
        if flags & socket.MSG_CTRUNC:
            raise RuntimeError("This process has too many open files to take a batch. Raise `ulimit -n`.")
        kind, first, second = _HEADER.unpack(header)
        return kind, first, second, descriptors[0] if descriptors else None

    def receive(self) -> Message:
        kind, first, second, descriptor = self.receive_descriptor()
        if descriptor is None:
            return Message(kind, first, second, None, 0)
        with open(descriptor, "rb") as file:
            return Message(kind, first, second, *_unpack(file))


def pack(payload: Any) -> BinaryIO:
    """A scratch file that holds the payload's large buffers, then its pickle, then the length of that."""
    buffers: list[pickle.PickleBuffer] = []
    body = io.BytesIO()
    pickler = pickle.Pickler(body, protocol=5, buffer_callback=buffers.append)
    if torch := sys.modules.get("torch"):
        pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    pickler.dump(payload)
    file, spans = scratch_file(), []
    for buffer in buffers:
        start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        spans.append((start, start + file.write(buffer.raw())))
    file.write(_LENGTH.pack(file.write(pickle.dumps((spans, body.getvalue())))))
    file.flush()
    return file


def _unpack(file: BinaryIO) -> tuple[Any, int]:
    size = os.fstat(file.fileno()).st_size
    if size < _SMALLEST_MAPPED:
        data = memoryview(bytearray(os.pread(file.fileno(), size, 0)))
    else:
        # Populating moves the page faults off the training thread, and makes the pages count in this process.
        data = memoryview(mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)))
    (length,) = _LENGTH.unpack(data[-_LENGTH.size :])
    spans, body = pickle.loads(data[-_LENGTH.size - length : -_LENGTH.size])
    return pickle.loads(body, buffers=[data[start:stop] for start, stop in spans]), size


def _reduce_tensor(tensor: Any) -> Any:
    if tensor.device.type != "cpu" or tensor.is_sparse or not tensor.numel():
        return tensor.__reduce_ex__(5)
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    as_bytes = flat.view(sys.modules["torch"].uint8).numpy()  # numpy has no bfloat16
    return _rebuild_tensor, (pickle.PickleBuffer(as_bytes), tensor.dtype, tuple(tensor.shape))


def _rebuild_tensor(buffer: memoryview, dtype: Any, shape: tuple[int, ...]) -> Any:
    return sys.modules["torch"].frombuffer(buffer, dtype=dtype).view(shape)
