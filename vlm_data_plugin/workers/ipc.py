"""A private line between two processes.

Only a header of a few bytes and a descriptor go through it, so neither side can be caught halfway through a message.
"""

import socket
import struct
import weakref
from typing import ClassVar, NamedTuple

_HEADER = struct.Struct("<Bqqq")


class Message(NamedTuple):
    kind: int
    numbers: tuple[int, int, int]
    descriptor: int | None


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

    def send(self, kind: int, *numbers: int, descriptor: int | None = None) -> None:
        header = _HEADER.pack(kind, *(*numbers, 0, 0, 0)[:3])
        socket.send_fds(self.socket, [header], [] if descriptor is None else [descriptor])

    def receive(self) -> Message:
        header, descriptors, flags, _ = socket.recv_fds(self.socket, _HEADER.size, 1)
        if len(header) < _HEADER.size:
            raise EOFError
        if flags & socket.MSG_CTRUNC:
            raise RuntimeError("A loader worker has too many open files. Raise `ulimit -n`.")
        kind, first, second, third = _HEADER.unpack(header)
        return Message(kind, (first, second, third), descriptors[0] if descriptors else None)
