"""Describes a file on a disk or at a URL, opens the file for random access, and detects changes to the file."""

import errno
import io
import os
import re
import stat
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

import xxhash

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.outages import with_retries
from vlm_data_plugin.storage.remote import describe_url, is_url, read_range, redact

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_SIGNING = re.compile(r"x-(amz|goog)-", re.IGNORECASE)  # signature parameters, which differ between runs


@dataclass(frozen=True)
class StoredFile:
    """The identity of a file at one moment. The object holds no open file, so it is safe to use across forks.

    Two instances are equal only if there is no sign that the file changed between the two moments.

    Attributes:
        address: An absolute path, or a URL including any credentials.
        size: The size in bytes, or 0 if the server does not report a size.
        version: The size together with the file's timestamps on a disk, or with the server's version tag.
        run: Identifies the current run if `version` may miss a change, and is empty if not. The value is part of
            `cache_key`, so that a later run does not reuse files that were cached for an unreliable version.
    """

    address: str
    size: int
    version: str
    run: str = field(default="", compare=False)

    @classmethod
    def in_this_run(cls, address: str, cache: Cache) -> "StoredFile":
        """Returns a local file as it is now, or a remote file as it was when this run first asked its server.

        Raises OSError if the file cannot be reached, and StreamError if the file is a pipe or a device.
        """
        if not is_url(address):
            return cls._at(address)

        def ask() -> tuple[int, str, str]:
            place = cls._at(address, run=str(cache.opened))
            return place.size, place.version, place.run

        return cls(address, *cache.once_per_run(address, ask))

    @classmethod
    def _at(cls, address: str, run: str = "") -> "StoredFile":
        if is_url(address):
            remote = describe_url(address)
            return cls(address, remote.size, f"{remote.size} {remote.version}", "" if remote.is_reliable else run)
        status = os.stat(address)
        if is_special(status):
            raise StreamError(f"{address} is a pipe or a device, which cannot be read twice. Save it as a file.")
        version = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return cls(os.path.abspath(address), status.st_size, version)

    @property
    def cache_key(self) -> str:
        """The key for everything that is built from the file. The key changes whenever the content may have changed."""
        query = [part for part in self.address.partition("?")[2].split("&") if not _SIGNING.match(part)]
        return xxhash.xxh3_128_hexdigest(ascii((self.name, query, self.version, self.run)).encode())

    @property
    def name(self) -> str:
        """The address without credentials, which is safe to show in messages."""
        return redact(self.address)

    @property
    def base(self) -> str:
        """The address without a URL's query, from which the paths of nearby files and archive members are built.

        The value includes a URL's password, so it must never be shown.
        """
        return re.split("[?#]", self.address)[0] if is_url(self.address) else self.address

    def open(self, buffer_bytes: int = io.DEFAULT_BUFFER_SIZE, retries: bool = False) -> BinaryIO:
        """Opens the file for binary reading. Both arguments apply only to URLs.

        Args:
            buffer_bytes: The minimum number of bytes to ask for in one request.
            retries: Whether to retry each request after a transient error, which is useful for a long scan.
        """
        if is_url(self.address):
            return io.BufferedReader(_RangedFile(self.address, self.size, retries), buffer_bytes)
        return open(self.address, "rb")

    def now(self) -> "StoredFile":
        """Returns the file's current identity, by asking the disk or the server again.

        Raises:
            StreamError: If the size of the file has changed.
            OSError: If the file cannot be reached.
        """
        current = StoredFile._at(self.address, run=self.run or self.version)
        if current.size != self.size:
            raise self.changed(f"went from {self.size:,} to {current.size:,} bytes")
        return current

    def changed(self, how: str) -> StreamError:
        """Returns the error for a file that changed during the run. `how` follows the name, as in "was rewritten"."""
        return StreamError(
            f"{self.name} {how} during the run, so its rows can no longer be trusted. "
            "Resume the run. Resuming works as long as the rows have kept their positions in the file."
        )


class _RangedFile(io.RawIOBase):
    """A seekable file that reads a URL.

    Each read sends one range request for exactly the bytes needed. With `retries`, a read makes up to four attempts.
    """

    def __init__(self, url: str, size: int, retries: bool) -> None:
        self._url = url
        self._size = size
        self._retries = retries
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        start, stop = self._position, min(self._position + len(view), self._size)
        if start >= stop:
            return 0
        fetch = partial(self._fetch, start, stop)
        view.cast("B")[: stop - start] = with_retries(fetch) if self._retries else fetch()
        self._position = stop
        return stop - start

    def _fetch(self, start: int, stop: int) -> bytes:
        data = read_range(self._url, start, stop)
        if len(data) < stop - start:
            raise OSError(errno.EIO, "the server sent fewer bytes than were requested", redact(self._url))
        return data


def is_special(status: os.stat_result) -> bool:
    """Returns whether the file is a pipe, a socket or a device. Opening such a file can block forever."""
    return not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))
