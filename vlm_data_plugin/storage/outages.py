"""Decides whether a failed read is the fault of one file or of its storage, and retries the read.

There is one rule. When a read fails or hangs, the loader reads the witnesses of that file, which are the nearest files
that have worked in this run. If no witness can be read either, the storage has an outage, and no row is to blame.
"""

import errno
import mmap
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from xxhash import xxh32_intdigest

from vlm_data_plugin.errors import READ_REASONS, BadRow, Outage, Reason, StreamError
from vlm_data_plugin.log import logger
from vlm_data_plugin.storage.remote import is_url, read_range, redact

T = TypeVar("T")

RETRY_DELAYS = (0.2, 1.0, 4.0)  # in seconds
WITNESS_SECONDS = 30.0  # a witness that takes longer than this to read counts as unreadable

_TRANSIENT = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN}
_WITNESSES = 3  # one deleted file, or a dead server that has sent only a file or two, is then not an outage
_SLOTS, _SLOTS_PER_FOLDER, _SLOT_BYTES = 256, 8, 2**12
_LARGEST_PAGE_BYTES = 2**21


class ReadLog:
    """The files that one task has read or tried to read.

    Attributes:
        reads: A function for each file, which returns the witnesses of that file.
        found: A function for each file that was found, which makes that file a witness.
        start: The index in `reads` at which the current row begins, or 0 between rows.
    """

    def __init__(self) -> None:
        self.reads: list[Callable[[], Sequence[str]]] = []
        self.found: list[Callable[[], None]] = []
        self.start = 0

    def require_storage(self, seconds: float = WITNESS_SECONDS) -> None:
        """Raises Outage if the storage of any file of the current row is unavailable. Any thread may call it."""
        for witnesses in dict.fromkeys(tuple(witnesses_of()) for witnesses_of in self.reads[self.start :]):
            require_readable(witnesses, seconds)


_log: ContextVar[ReadLog] = ContextVar("read log")


@contextmanager
def logging_reads() -> Iterator[ReadLog]:
    """Yields the log of this thread's reads. If no enclosing block has a log, a new log lasts for this block."""
    token = _log.set(_log.get(ReadLog()))
    try:
        yield _log.get()
    finally:
        _log.reset(token)


@contextmanager
def reading(*addresses: str) -> Iterator[None]:
    """Marks a read of files that are known to have worked, so that each file is its own witness."""
    reads = _log.get(ReadLog()).reads
    before = len(reads)
    reads += [partial(list, [address]) for address in addresses]
    yield
    del reads[before:]  # after a successful read, these files cannot be the cause of a later failure


class Witnesses:
    """Remembers some media files of a dataset that have worked: a few for each of the folders that were read last.

    Create the object in the rank. Its memory is shared with the forked workers, so a file stays known after a worker
    has been replaced. There is no lock, because a killed worker would never release a lock. At worst, two writers
    spoil one entry.
    """

    def __init__(self) -> None:
        self._slots = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)

    def looking_for(self, name: str) -> None:
        """Logs that the current row is about to read the path or URL `name`."""
        _log.get(ReadLog()).reads.append(partial(self._nearest, name))

    def found(self, name: str, file: str) -> None:
        """Makes `file` a witness if the current row loads. `file` is `name`, or the archive that contains `name`."""
        _log.get(ReadLog()).found.append(partial(self._store, name, file))

    def _store(self, name: str, file: str) -> None:
        key, address = (text.encode(errors="surrogatepass") for text in (name, file))
        slot = (xxh32_intdigest(key.rpartition(b"/")[0]) + xxh32_intdigest(key) % _SLOTS_PER_FOLDER) % _SLOTS
        entry = b"%s\0%s\0" % (key.partition(b"?")[0], address)
        if len(entry) <= _SLOT_BYTES:
            self._slots[slot * _SLOT_BYTES : slot * _SLOT_BYTES + len(entry)] = entry

    def _nearest(self, name: str) -> list[str]:
        """Returns the files whose names have the longest beginning in common with `name`."""
        key, wanted = name.encode(errors="surrogatepass"), range(0, len(self._slots), _SLOT_BYTES)
        entries = [self._slots[at : at + _SLOT_BYTES].split(b"\0", 2) for at in wanted if self._slots[at]]
        entries.sort(key=lambda entry: -len(os.path.commonprefix([entry[0], key])))  # noqa: RUF071
        return sorted({entry[1].decode(errors="surrogatepass") for entry in entries[:_WITNESSES]})

    def __deepcopy__(self, memo: object) -> "Witnesses":
        return self


def require_readable(witnesses: Sequence[str], seconds: float = WITNESS_SECONDS) -> None:
    """Raises Outage unless one of `witnesses` can be read within `seconds`. With no witness, nothing is raised."""
    faults: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for address in witnesses:  # a read from a blocked mount never returns, so each read has its own thread
        threading.Thread(target=lambda file: faults.put(_fault_of(file)), args=[address], daemon=True).start()
    fault, deadline = None, time.monotonic() + seconds
    for _ in witnesses:
        try:
            fault = faults.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            fault = f"no answer in {seconds:g} seconds"
        if fault is None:
            return
    if fault:
        raise Outage(f"{redact(witnesses[0])} worked earlier, but its storage is now unavailable ({fault})") from None


def _fault_of(address: str) -> str | None:
    """Reads the first byte of a file from its storage, and returns the reason for a failure, or None."""
    try:
        # A folder, or a server that ignores range requests, has answered too.
        with suppress(IsADirectoryError, StreamError, BadRow):
            if is_url(address):
                read_range(address, 0, 1)
                return None
            with open(address, "rb", buffering=0) as file:
                with suppress(AttributeError, OSError):  # otherwise the page cache would answer for the storage
                    os.posix_fadvise(file.fileno(), 0, _LARGEST_PAGE_BYTES, os.POSIX_FADV_DONTNEED)
                file.read(1)
    except OSError as error:
        return error.strerror or repr(error)
    return None


def is_transient(error: BaseException) -> bool:
    """Returns whether the error may be temporary, so that the same read could succeed a moment later."""
    return isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None) in _TRANSIENT


def with_retries(action: Callable[[], T], reads_again: bool = False) -> T:
    """Returns the result of `action()`, which reads files, and tries again if the action fails on a read.

    A transient error is retried after each of `RETRY_DELAYS`. Any other failed read is retried once, because an outage
    may have ended just before the witnesses were read.

    Args:
        action: The function to call.
        reads_again: Whether the action may read any file that the task has found so far, as a collator may.

    Raises:
        Outage: If the witnesses of a file that the action needs cannot be read either.
        BadRow: If the last attempt fails with a transient error. Any other error is raised unchanged.
    """
    with logging_reads() as log:
        outer_start, found_before, attempts = log.start, len(log.found), 0
        log.start = 0 if reads_again else len(log.reads)
        try:
            while True:
                try:
                    result = action()
                except (OSError, BadRow) as error:
                    if isinstance(error, BadRow) and error.reason not in READ_REASONS:
                        raise
                    log.require_storage()
                    _pause_or_raise(error, attempts, has_read=len(log.reads) > log.start)
                    attempts += 1
                    continue
                for make_witness in log.found[found_before:]:
                    make_witness()
                return result
        finally:
            log.start = outer_start
            del log.found[found_before:]


def _pause_or_raise(error: Exception, earlier_attempts: int, has_read: bool) -> None:
    """Returns when the read that has just failed should be tried again, and otherwise raises the final error."""
    if not is_transient(error):
        if earlier_attempts or not has_read:
            raise error
        return
    if earlier_attempts >= len(RETRY_DELAYS):
        detail = f"reading failed {earlier_attempts + 1} times ({error})."
        raise BadRow(Reason.IO_ERROR, detail, getattr(error, "filename", None)) from error
    # The error's own text is left out, since it may quote a signed URL.
    logger.debug("Retrying a read in %s s, after %s.", RETRY_DELAYS[earlier_attempts], type(error).__name__)
    time.sleep(RETRY_DELAYS[earlier_attempts])
