"""Nameless files in memory. They are outside /dev/shm, and vanish with their last holder however it ends."""

import os
import tempfile
from typing import BinaryIO


def scratch_file() -> BinaryIO:
    try:
        return open(os.memfd_create("vlm-stream"), "w+b")
    except (AttributeError, OSError):  # not Linux, or a sandbox that forbids it
        return tempfile.TemporaryFile()


def path_of(file: BinaryIO) -> str:
    """For readers that want a name. It is good in this process while the file is open."""
    return f"{'/proc/self/fd' if os.path.isdir('/proc/self/fd') else '/dev/fd'}/{file.fileno()}"
