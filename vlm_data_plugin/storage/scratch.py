"""Nameless files in memory. They are outside /dev/shm, and vanish with their last holder however it ends."""

import os
import tempfile
import weakref
from typing import BinaryIO, cast


def scratch_file() -> BinaryIO:
    """Empty, and open for reading and writing."""
    try:
        return open(os.memfd_create("vlm-stream"), "w+b")
    except (AttributeError, OSError):  # not Linux, or a sandbox that forbids it
        return tempfile.TemporaryFile()


class ScratchPath(str):
    """A new scratch file, for readers that want a name. It lasts as long as this string, in its own process."""

    file: BinaryIO
    label: str = "a temporary file"  # what messages call it

    def __new__(cls, on_disk: bool = False) -> "ScratchPath":
        """`on_disk` is for readers that resolve links, as Pillow 10 does. Such a file can outlive a killed process."""
        if on_disk:
            file = cast(BinaryIO, tempfile.NamedTemporaryFile(prefix="vlm-stream-"))  # noqa: SIM115
            name = file.name
        else:
            file = scratch_file()
            # By the id of this process, since /proc/self means something else to a subprocess such as ffmpeg.
            descriptors = os.path.realpath("/proc/self/fd") if os.path.isdir("/proc/self/fd") else "/dev/fd"
            name = f"{descriptors}/{file.fileno()}"
        path = super().__new__(cls, name)
        path.file = file
        weakref.finalize(path, file.close)
        return path

    def __deepcopy__(self, memo: object) -> "ScratchPath":
        return self  # copying the string alone would not keep the file open
