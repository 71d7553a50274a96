"""Decides whether a failed read is the fault of one file or of its storage, and retries the read.

There is one rule. When a read fails or hangs, the loader reads the witnesses of that file, which are the nearest files
that have worked in this run. If no witness can be read either, the storage has an outage, and no row is to blame.
"""

import errno
import math
import mmap
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, TypeVar

from xxhash import xxh32_intdigest

from vlm_data_plugin.errors import READ_REASONS, BadRow, Outage, Reason, StreamError
from vlm_data_plugin.log import logger
from vlm_data_plugin.storage.remote import first_byte, is_url, redact

T = TypeVar("T")

RETRY_DELAYS = (0.2, 1.0, 4.0)  # in seconds
WITNESS_SECONDS = 30.0  # a witness that takes longer than this to read counts as unreadable

_TRANSIENT = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN}
_WITNESSES = 3
_RECOVERY_SECONDS = 60  # storage may come back a part at a time, so no row is blamed this soon after an outage
_SLOTS, _SLOTS_PER_FOLDER, _SLOT_BYTES = 256, 8, 2**12
_LARGEST_PAGE_BYTES = 2**21


class _Read(NamedTuple):
    name: str
    known: "Witnesses | None"  # None for a file that is its own witness


class ReadLog:
    """The files that one task has read or tried to read.

    Attributes:
        reads: The files, in order.
        found: A function for each file that was found, which makes that file a witness.
        start: The index in `reads` at which the current row begins, or 0 between rows.
    """

    def __init__(self) -> None:
        self.reads: list[_Read] = []
        self.found: list[Callable[[], None]] = []
        self.start = 0

    def require_storage(self, seconds: float = WITNESS_SECONDS) -> None:
        """Raises Outage if the storage of any file of the current row is unavailable. Any thread may call it."""
        reads = self.reads[self.start :]
        for witnesses, known in {(known.nearest(name) if known else (name,)): known for name, known in reads}.items():
            try:
                require_readable(witnesses, seconds)
            except Outage:
                if known:
                    known.latest_outage[0] = time.monotonic()
                raise

    def require_recovery(self) -> None:
        """Raises Outage if the storage of the current row's media has had an outage a moment ago."""
        for name, known in reversed(self.reads[self.start :]):
            if known and time.monotonic() - known.latest_outage[0] < _RECOVERY_SECONDS:
                raise Outage(f"{redact(name)} cannot be read, and its storage may still be recovering") from None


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
    reads += [_Read(address, None) for address in addresses]
    yield
    del reads[before:]  # after a successful read, these files cannot be the cause of a later failure


class Witnesses:
    """Remembers some media files of a dataset that have worked: a few for each of the folders that were read last.

    Create the object in the rank. Its memory is shared with the forked workers, so a file stays known after a worker
    has been replaced. There is no lock, because a killed worker would never release a lock. At worst, two writers
    spoil one entry.

    Attributes:
        latest_outage: Holds one number, which is the `time.monotonic()` at which witnesses were last unreadable.
    """

    def __init__(self) -> None:
        self._slots = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)
        self.latest_outage = memoryview(mmap.mmap(-1, 8)).cast("d")
        self.latest_outage[0] = -math.inf

    def looking_for(self, name: str) -> None:
        """Logs that the current row is about to read the path or URL `name`."""
        _log.get(ReadLog()).reads.append(_Read(name, self))

    def found(self, name: str, file: str) -> None:
        """Makes `file` a witness if the current row loads. `file` is `name`, a link to it, or its archive."""
        _log.get(ReadLog()).found.append(partial(self.add, name, file))

    def add(self, name: str, file: str) -> None:
        """Makes `file` a witness for the names that are near `name`."""
        key, address = os.fsencode(name), os.fsencode(file)
        slot = (xxh32_intdigest(key.rpartition(b"/")[0]) + xxh32_intdigest(key) % _SLOTS_PER_FOLDER) % _SLOTS
        entry = b"%s\0%s\0" % (key.partition(b"?")[0], address)
        if len(entry) <= _SLOT_BYTES:
            self._slots[slot * _SLOT_BYTES : slot * _SLOT_BYTES + len(entry)] = entry

    def entries(self) -> list[tuple[str, str]]:
        """Returns the arguments of `add` for each witness."""
        used = (self._slots[at : at + _SLOT_BYTES] for at in range(0, len(self._slots), _SLOT_BYTES) if self._slots[at])
        parts = (os.fsdecode(entry).split("\0") for entry in used)
        return [(name, file) for name, file, *_ in parts]

    def nearest(self, name: str) -> tuple[str, ...]:
        """Returns the witnesses whose paths have the most folders in common with `name`.

        A folder that has other witnesses is judged by those witnesses alone. A server always shares its judgement with
        the next nearest servers, because a dataset of links from the web has many small servers that die.
        """

        def depth(entry: tuple[str, str]) -> int:
            return os.path.commonprefix([entry[0], name]).count("/")  # noqa: RUF071

        entries = sorted(self.entries(), key=depth, reverse=True)
        least = 0 if is_url(name) else next((depth(entry) for entry in entries if entry[0] != name), 0)
        return tuple(sorted({entry[1] for entry in entries[:_WITNESSES] if depth(entry) >= least}))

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
        with suppress(IsADirectoryError, StreamError, BadRow):  # the storage has answered in these cases too
            if is_url(address):
                return "the server sent a web page" if first_byte(address) == b"<" else None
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
        outer_start, found_before = log.start, len(log.found)
        log.start = 0 if reads_again else len(log.reads)
        try:
            result = _retrying(action, log)
            for make_witness in log.found[found_before:]:
                make_witness()
            return result
        finally:
            log.start = outer_start
            del log.found[found_before:]


def _retrying(action: Callable[[], T], log: ReadLog) -> T:
    retries = 0
    while True:
        try:
            return action()
        except (OSError, BadRow) as error:
            if isinstance(error, BadRow) and error.reason not in READ_REASONS:
                raise
            log.require_storage()
            has_read = len(log.reads) > log.start
            delays = RETRY_DELAYS if is_transient(error) else [0.0] * has_read
            if retries >= len(delays):
                log.require_recovery()
                if not is_transient(error):
                    raise
                detail = f"reading failed {retries + 1} times ({error})."
                raise BadRow(Reason.IO_ERROR, detail, getattr(error, "filename", None)) from error
            # The error's own text is left out, since it may quote a signed URL.
            logger.debug("Retrying a read in %s s, after %s.", delays[retries], type(error).__name__)
        time.sleep(delays[retries])
        retries += 1
