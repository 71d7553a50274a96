"""Sends data between the rank, the fork server and the workers. Both ends of a channel use this module.

A message goes through a socket, as a header of a few bytes and at most one file descriptor. So neither side can be left
with half a message. A payload (a task, a result or an error) can have any size, and goes through a file with this
layout:

    arrays and tensors, each aligned | a pickle of everything else and of the arrays' offsets | that pickle's length
"""

import copyreg
import io
import os
import pickle
import socket
import struct
import sys
import weakref
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from vlm_data_plugin.workers.messages import MESSAGE_TYPES, Message

if TYPE_CHECKING:
    from torch import Tensor, dtype

# Smaller tensors are copied out of the file, so that keeping the labels does not keep the pixels in memory.
SMALLEST_VIEWED = 2**18

_NUMBERS = 3
_HEADER = struct.Struct(f"<B{_NUMBERS}q")  # the index in MESSAGE_TYPES, then the integers, padded with zeros
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64

MessageT = TypeVar("MessageT", bound=Message)


class Channel:
    """One end of a private socket between two processes.

    Sending and receiving raise EOFError or OSError once the other end is closed.
    """

    _open: ClassVar["weakref.WeakSet[Channel]"] = weakref.WeakSet()

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        Channel._open.add(self)

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        """Returns the two ends of a new channel."""
        first, second = socket.socketpair()
        first.setblocking(True)  # overrides any default socket timeout that a library has set
        second.setblocking(True)
        return cls(first), cls(second)

    @classmethod
    def adopt(cls, descriptor: int) -> "Channel":
        """Returns a channel that takes ownership of a file descriptor that arrived in a message."""
        connection = socket.socket(fileno=descriptor)
        connection.setblocking(True)
        return cls(connection)

    def send(self, message: Message) -> None:
        """Sends a message. If the message has a `descriptor`, the receiver gets a copy that it must close."""
        numbers = list(message)
        descriptors = [numbers.pop()] if message._fields[-1] == "descriptor" else []
        padding = [0] * (_NUMBERS - len(numbers))
        header = _HEADER.pack(MESSAGE_TYPES.index(type(message)), *numbers, *padding)
        socket.send_fds(self.socket, [header], descriptors)

    def receive(self) -> Message:
        """Waits for the next message and returns it. Raises RuntimeError if the process has too many open files."""
        header, descriptors, flags, _ = socket.recv_fds(self.socket, _HEADER.size, 1)
        if len(header) < _HEADER.size:
            raise EOFError
        if flags & socket.MSG_CTRUNC:
            raise RuntimeError("A loader worker has too many open files. Raise `ulimit -n`.")
        type_index, *numbers = _HEADER.unpack(header)
        message_type: type[Message] = MESSAGE_TYPES[type_index]
        count = len(message_type._fields) - len(descriptors)
        return message_type(*numbers[:count], *descriptors)

    def expect(self, message_type: type[MessageT]) -> MessageT:
        """Receives the next message, which must have the type `message_type`."""
        message = self.receive()
        assert isinstance(message, message_type), message
        return message

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def close_all_others(self) -> None:
        """Closes every other channel in this process.

        Call this method after a fork. An inherited end that stays open would hide the death of the process that owns
        that end.
        """
        for channel in list(Channel._open):
            if channel is not self:
                channel.close()


def write_payload(payload: object, descriptor: int) -> int:
    """Writes `payload` at the start of the file `descriptor`. Returns the number of bytes written."""
    arrays: list[pickle.PickleBuffer] = []
    body = io.BytesIO()
    pickler = pickle.Pickler(body, protocol=5, buffer_callback=arrays.append)
    torch = sys.modules.get("torch")  # torch is slow to import, and no tensor can exist unless it is imported
    if torch:
        pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    pickler.dump(payload)

    spans, end = [], 0
    for array in arrays:
        padding = -end % _ALIGNMENT
        start = end + padding
        end = _write_at(descriptor, array.raw(), start)
        spans.append((start, end))
    tail = pickle.dumps((spans, body.getvalue()))
    return _write_at(descriptor, memoryview(tail + _LENGTH.pack(len(tail))), end)


def read_payload(data: memoryview) -> Any:
    """Returns the payload that `write_payload` wrote to `data`. Large arrays and tensors are views of `data`."""
    (length,) = _LENGTH.unpack(data[-_LENGTH.size :])
    spans, body = pickle.loads(data[-_LENGTH.size - length : -_LENGTH.size])
    views = (data[start:stop] for start, stop in spans)
    return pickle.loads(body, buffers=[view if len(view) >= SMALLEST_VIEWED else bytearray(view) for view in views])


def _write_at(descriptor: int, data: memoryview, offset: int) -> int:
    """Writes all of `data` at `offset`. Returns the offset at which the data ends."""
    while data:  # one call writes 2 GiB at most
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
    return offset


def _reduce_tensor(tensor: "Tensor") -> tuple[Any, ...]:
    """Reduces a tensor so that its bytes stay out of the pickle. numpy does this for arrays, but torch does not."""
    if tensor.device.type != "cpu" or tensor.is_sparse or not tensor.numel():
        default: tuple[Any, ...] = tensor.__reduce_ex__(5)
        return default
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    as_bytes = flat.view(sys.modules["torch"].uint8).numpy()  # numpy has no bfloat16
    return _rebuild_tensor, (pickle.PickleBuffer(as_bytes), tensor.dtype, tuple(tensor.shape))


def _rebuild_tensor(data: memoryview, element_type: "dtype", shape: tuple[int, ...]) -> "Tensor":
    return sys.modules["torch"].frombuffer(data, dtype=element_type).view(shape)
