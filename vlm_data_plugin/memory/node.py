"""Lets the ranks on one machine see each other's use, through a small file with a slot for each.

No collective is needed, so a rank can read it at any time from any thread. It also finds the ranks under
launchers that do not say how many share a node.
"""

import atexit
import os
import socket
import struct
import tempfile
from functools import cache
from pathlib import Path

import psutil
import xxhash

_SLOT = struct.Struct("<QQ")  # process id, bytes used


class NodeBoard:
    def __init__(self, path: Path, rank: int) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._rank = rank

    def exchange(self, used: int) -> list[int]:
        """Posts this rank's use, and returns that of every live rank here, this one included."""
        os.pwrite(self._file, _SLOT.pack(os.getpid(), used), self._rank * _SLOT.size)
        slots = _SLOT.iter_unpack(os.pread(self._file, os.fstat(self._file).st_size, 0))
        return [size for pid, size in slots if pid and psutil.pid_exists(pid)]


@cache
def node_board() -> NodeBoard | None:
    """None for a job of one rank."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return None
    job = f"{socket.gethostname()} {os.environ.get('MASTER_ADDR')} {os.environ.get('MASTER_PORT')} {os.getuid()}"
    path = Path(tempfile.gettempdir(), f"vlm-stream-{xxhash.xxh3_64_hexdigest(job.encode())}.ranks")
    atexit.register(path.unlink, missing_ok=True)
    return NodeBoard(path, int(os.environ.get("RANK", "0")))
