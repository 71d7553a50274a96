"""Creates anonymous temporary files in memory.

The files do not use /dev/shm. A file is freed when the last process that holds it exits, even if that process is
killed.
"""

import os
import tempfile
import weakref
from typing import BinaryIO, cast


def scratch_file() -> BinaryIO:
    """Returns an empty temporary file that is open for reading and writing. The file is in memory where possible."""
    try:
        return open(os.memfd_create("vlm-stream"), "w+b")
    except (AttributeError, OSError):  # not Linux, or a sandbox that forbids it
        return tempfile.TemporaryFile()


class ScratchPath(str):
    """The path of a new scratch file, for libraries that need a file name.

    The file exists for as long as this string object exists in the process that created it.
    """

    file: BinaryIO
    label: str = "a temporary file"  # the file's name in messages

    def __new__(cls, on_disk: bool = False) -> "ScratchPath":
        """Creates the file in memory, or with `on_disk` in the system's temporary folder.

        Use `on_disk` for libraries that resolve symbolic links, as Pillow 10 does. A file on disk can be left behind if
        the process is killed.
        """
        if on_disk:
            file = cast(BinaryIO, tempfile.NamedTemporaryFile(prefix="vlm-stream-"))  # noqa: SIM115
            name = file.name
        else:
            file = scratch_file()
            # Resolve to /proc/<pid>, because in a subprocess such as ffmpeg, /proc/self refers to that subprocess.
            descriptors = os.path.realpath("/proc/self/fd") if os.path.isdir("/proc/self/fd") else "/dev/fd"
            name = f"{descriptors}/{file.fileno()}"
        path = super().__new__(cls, name)
        path.file = file
        weakref.finalize(path, file.close)
        return path

    def __deepcopy__(self, memo: object) -> "ScratchPath":
        return self  # copying the string alone would not keep the file open
