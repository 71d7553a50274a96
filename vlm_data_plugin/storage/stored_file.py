"""A file that is read by ranges, on a disk or at a URL."""

import io
import os
import re
import stat
from dataclasses import dataclass, field
from typing import BinaryIO

import xxhash

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.disk_watch import require_folders
from vlm_data_plugin.storage.remote import RangedFile, describe_url, is_url, redact

_SIGNING = re.compile(r"x-(amz|goog)-", re.IGNORECASE)  # parameters that change from run to run, for the same file


@dataclass(frozen=True)
class StoredFile:
    """A file as it was at one moment. It holds nothing open, so it is safe across forks.

    Two are equal only if nothing shows that the file changed between them.
    """

    address: str  # an absolute path, or a URL with whatever credentials it has
    size: int
    version: str  # as the disk or the server gives it
    run: str = field(default="", compare=False)  # set if `version` may miss a change, so that no later run relies on it

    @classmethod
    def in_this_run(cls, address: str, cache: Cache) -> "StoredFile":
        """Returns a local file as it is now, and a remote file as it was when this run first asked its server."""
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
        """Differs whenever the content may differ. All that is made from the file is cached under this key."""
        query = [part for part in self.address.partition("?")[2].split("&") if not _SIGNING.match(part)]
        return xxhash.xxh3_128_hexdigest(ascii((self.name, query, self.version, self.run)).encode())

    @property
    def name(self) -> str:
        """Safe to show."""
        return redact(self.address)

    @property
    def base(self) -> str:
        """What the names of its neighbours and members start from. It keeps a URL's password, so is never shown."""
        return re.split("[?#]", self.address)[0] if is_url(self.address) else self.address

    def open(self, buffer_bytes: int = io.DEFAULT_BUFFER_SIZE, retries: bool = False) -> BinaryIO:
        """`buffer_bytes` is the least that one request to a server asks for. A long scan wants `retries`."""
        if is_url(self.address):
            return io.BufferedReader(RangedFile(self.address, self.size, retries), buffer_bytes)
        return open(self.address, "rb")

    def now(self) -> "StoredFile":
        """Asks the disk or the server again. Raises if the file is gone or has another size.

        Raises Outage if its folder is away.
        """
        for _ in range(2):  # the folder may have come back just before it was looked at
            try:
                current = StoredFile._at(self.address, run=self.run or self.version)
                break
            except FileNotFoundError:
                if not is_url(self.address):
                    require_folders(self.address)
        else:
            raise self.changed("was removed")
        if current.size != self.size:
            raise self.changed(f"went from {self.size:,} to {current.size:,} bytes")
        return current

    def changed(self, how: str) -> StreamError:
        """The error to raise. `how` follows the file's name, as in "was removed"."""
        return StreamError(
            f"{self.name} {how} during the run, so its rows can no longer be trusted. "
            "Resume the run. That works as long as the rows have kept their positions in the file."
        )


def is_special(status: os.stat_result) -> bool:
    """Whether it is a pipe, a socket or a device. Opening one can block for ever."""
    return not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))
