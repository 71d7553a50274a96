"""Tells a folder that is away from a file that is missing or broken."""

import itertools
import mmap
import os
import weakref
from collections.abc import Callable, Iterator

import xxhash

from vlm_data_plugin.errors import Outage
from vlm_data_plugin.storage.retries import is_transient

_SLOTS = 2**17  # of 8 bytes each
_SEVERAL = 0
_LONGEST_PATH = 4096
_NEIGHBOURS = 3  # that are read before a folder is blamed
_ENTRIES = 64  # among which they are looked for

_watches: "weakref.WeakSet[DiskWatch]" = weakref.WeakSet()


class DiskWatch:
    """The folders in which files have been found during this run, with all the folders above them.

    Make it in the rank. Its memory is shared with every process that is forked from there, so what one worker
    learns outlives that worker and the cache, but not the run. A folder is forgotten if another takes its slot.
    """

    def __init__(self) -> None:
        self._slots = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("Q")
        self._only_files = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("Q")  # found below each, or _SEVERAL
        _watches.add(self)

    def note(self, path: str) -> None:
        """Takes in a file that has just been found."""
        paths = [os.path.abspath(path)]
        file = _digest(paths[0])
        if self._slot_of(os.path.dirname(paths[0])) is None:
            paths.append(os.path.realpath(path))  # a link may lead to another mount
        for each in paths:
            for folder in _folders_above(each):
                digest = _digest(folder)
                slot = digest % _SLOTS
                is_first = self._slots[slot] != digest or self._only_files[slot] == file
                self._slots[slot], self._only_files[slot] = digest, file if is_first else _SEVERAL

    def has_worked(self, folder: str, path: str) -> bool:
        """Not so if `path` is all that it has given, as with a folder for each row. Then only that file is missing."""
        slot, parent = self._slot_of(folder), self._slot_of(os.path.dirname(folder))
        if slot is None:
            return False
        has_siblings = parent is not None and self._only_files[parent] == _SEVERAL
        return not (has_siblings and self._only_files[slot] == _digest(os.path.abspath(path)))

    def _slot_of(self, folder: str) -> int | None:
        digest = _digest(folder)
        return digest % _SLOTS if self._slots[digest % _SLOTS] == digest else None

    def __deepcopy__(self, memo: object) -> "DiskWatch":
        return self


def is_watched(folder: str, path: str) -> bool:
    """Whether any dataset of this process has found a file below it. For code that has only a path to go by."""
    return any(watch.has_worked(folder, path) for watch in _watches)


def require_folders(path: str, has_worked: Callable[[str, str], bool] = lambda folder, path: True) -> None:
    """For a file that could not be read. Raises Outage if a folder above it has worked, and is now away."""
    if not _is_path(path):
        return
    for each in dict.fromkeys([os.path.abspath(path), os.path.realpath(path)]):
        for folder in reversed(list(_folders_above(each))):
            fault = _fault_of(folder, each) if has_worked(folder, path) else None
            if fault:
                raise Outage(f"{folder} {fault}") from None


def _is_path(name: str) -> bool:
    """A record may give any text as a file's name, such as base64 or half of a character."""
    try:
        encoded = os.fsencode(name)
    except UnicodeEncodeError:
        return False
    return len(encoded) < _LONGEST_PATH and b"\0" not in encoded


def _fault_of(folder: str, path: str) -> str | None:
    """In words that follow its name. The folder that holds `path` must also have a neighbour that reads."""
    try:
        with os.scandir(folder) as listing:
            entries = list(itertools.islice(listing, _ENTRIES))
        if not entries:
            return "is empty, as if it were not mounted"
        if folder == os.path.dirname(path):
            _read_any([entry.path for entry in entries if entry.path != path and entry.is_file()][:_NEIGHBOURS])
    except FileNotFoundError:
        return "is gone"
    except OSError as error:
        if is_transient(error):
            return f"cannot be read ({error.strerror})"
    return None


def _read_any(paths: list[str]) -> None:
    """Raises the last error if none can be read."""
    for path in paths:
        try:
            with open(path, "rb", buffering=0) as file:
                file.read(1)
            return
        except OSError as error:
            if path == paths[-1] and is_transient(error):
                raise


def _folders_above(path: str) -> Iterator[str]:
    """Of an absolute path, from the nearest, and without the root."""
    folder = path.rpartition("/")[0]
    while folder:
        yield folder
        folder = folder.rpartition("/")[0]


def _digest(folder: str) -> int:
    return xxhash.xxh3_64_intdigest(folder.encode(errors="surrogatepass"))
