"""Distinguishes an unavailable folder, such as a lost mount, from a single missing or broken file."""

import itertools
import mmap
import os
import weakref
from collections.abc import Callable, Iterator

import xxhash

from vlm_data_plugin.errors import Outage
from vlm_data_plugin.storage.retries import is_transient

_SLOTS = 2**17  # entries in each hash table, of 8 bytes each
_SEVERAL = 0  # stored instead of a file's digest once several files have been found under a folder
_LONGEST_PATH = 4096
_NEIGHBOURS = 3  # how many other files of a folder must fail to read before the folder counts as unavailable
_ENTRIES = 64  # how many entries of the folder are searched for those other files

_watches: "weakref.WeakSet[DiskWatch]" = weakref.WeakSet()


class DiskWatch:
    """Remembers the folders in which this run has found files, and all the parents of those folders.

    Create the watch in the rank. Its memory is shared with every process that is forked from the rank. A folder that
    one worker records therefore stays known until the run ends, even if the worker exits or the cache is deleted. A
    folder is forgotten if another folder hashes to the same slot.
    """

    def __init__(self) -> None:
        self._slots = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("Q")
        # For each slot, the digest of the only file that was found under the folder, or _SEVERAL.
        self._only_files = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("Q")
        _watches.add(self)

    def note(self, path: str) -> None:
        """Records that the file at `path` has just been found."""
        paths = [os.path.abspath(path)]
        file = _digest(paths[0])
        if self._slot_of(os.path.dirname(paths[0])) is None:
            paths.append(os.path.realpath(path))  # a symbolic link may lead to another mount
        for each in paths:
            for folder in _folders_above(each):
                digest = _digest(folder)
                slot = digest % _SLOTS
                is_first = self._slots[slot] != digest or self._only_files[slot] == file
                self._slots[slot], self._only_files[slot] = digest, file if is_first else _SEVERAL

    def has_worked(self, folder: str, path: str) -> bool:
        """Returns whether this run has found a file under `folder`.

        Returns False if `path` is the only such file and the parent folder has supplied other files. In a dataset with
        a folder for each row, a deleted folder then counts as a missing file and not as an outage.
        """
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
    """Returns whether `has_worked` is true for any DiskWatch of this process. For callers that have only a path."""
    return any(watch.has_worked(folder, path) for watch in _watches)


def require_folders(path: str, has_worked: Callable[[str, str], bool] = lambda folder, path: True) -> None:
    """Raises Outage if a folder above `path` worked earlier and is now unavailable.

    Args:
        path: A file that could not be read.
        has_worked: Takes a folder and `path`, and returns whether the folder worked earlier in the run. By default,
            every folder above `path` is assumed to have worked.
    """
    if not _is_path(path):
        return
    for each in dict.fromkeys([os.path.abspath(path), os.path.realpath(path)]):
        for folder in reversed(list(_folders_above(each))):
            fault = _fault_of(folder, each) if has_worked(folder, path) else None
            if fault:
                raise Outage(f"{folder} {fault}") from None


def _is_path(name: str) -> bool:
    """Returns whether `name` can be a path. A record may hold any text there, such as base64 or a lone surrogate."""
    try:
        encoded = os.fsencode(name)
    except UnicodeEncodeError:
        return False
    return len(encoded) < _LONGEST_PATH and b"\0" not in encoded


def _fault_of(folder: str, path: str) -> str | None:
    """Returns why the folder is unavailable, as words that follow its name in a message, or None if it works.

    If the folder directly contains `path`, a few of its other files are also tested by reading them.
    """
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
    """Reads a byte of each file until a read succeeds. If all reads fail, raises the last error if it is transient."""
    for path in paths:
        try:
            with open(path, "rb", buffering=0) as file:
                file.read(1)
            return
        except OSError as error:
            if path == paths[-1] and is_transient(error):
                raise


def _folders_above(path: str) -> Iterator[str]:
    """Yields the parent folders of an absolute path, nearest first, without the root folder."""
    folder = path.rpartition("/")[0]
    while folder:
        yield folder
        folder = folder.rpartition("/")[0]


def _digest(folder: str) -> int:
    return xxhash.xxh3_64_intdigest(folder.encode(errors="surrogatepass"))
