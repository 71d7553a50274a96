"""A worker's own memory: how much it holds, and whether glibc keeps freed pages for the next batch."""

import contextlib
import ctypes
from pathlib import Path
from typing import NamedTuple

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Usage(NamedTuple):
    private: int
    file_backed: int
    high_water: int

    @classmethod
    def read(cls) -> "Usage":
        try:
            status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
            return cls(*(int(status[key].split()[0]) * 1024 for key in ("RssAnon", "RssFile", "VmHWM")))
        except (OSError, KeyError):
            return cls(0, 0, 0)


def reset_high_water() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def keep_freed_pages() -> None:
    """By default each large array gets fresh pages, and faulting them in costs more than the work done on them."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_pages() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
