"""A file that is read by ranges, on a disk or at a URL."""

import io
import os
import re
import stat
from dataclasses import dataclass
from typing import BinaryIO

import xxhash

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.storage.disk_watch import require_folders
from vlm_data_plugin.storage.remote import RangedFile, describe_url, is_url, redact

_VERSION_FIELDS = ("ETag", "etag", "generation", "Content-MD5", "Digest", "LastModified")
_SIGNING = re.compile(r"x-(amz|goog)-", re.IGNORECASE)  # parameters that change from run to run, for the same file


@dataclass(frozen=True)
class StoredFile:
    """A file as it was at one moment. It holds nothing open, so it is safe across forks.

    Two are equal only if nothing shows that the file changed between them.
    """

    address: str  # an absolute path, or a URL with whatever credentials it has
    size: int
    version: str  # changes whenever the content may have

    @classmethod
    def at(cls, address: str) -> "StoredFile":
        """Asks the disk or the server how the file is now."""
        if not is_url(address):
            status = os.stat(address)
            if is_special(status):
                raise StreamError(f"{address} is a pipe or a device, which cannot be read twice. Save it as a file.")
            version = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            return cls(os.path.abspath(address), status.st_size, version)
        facts = describe_url(address)
        marks = [str(facts[field]) for field in _VERSION_FIELDS if facts.get(field)]
        if not marks:
            # With nothing to tell a change by, what was made from it is good for this job only.
            marks = [str(os.getppid())]
        query = [part for part in address.partition("?")[2].split("&") if part and not _SIGNING.match(part)]
        if query:  # it may choose the file, and is not in the name
            marks.append(xxhash.xxh3_64_hexdigest(ascii(query).encode()))
        return cls(address, facts["size"] or 0, " ".join([str(facts["size"]), *marks]))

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
        """Raises if it is gone or has another size, and Outage if its folder is away. A URL is not asked again."""
        if is_url(self.address):
            return self
        for _ in range(2):  # the folder may have come back just before it was looked at
            try:
                current = StoredFile.at(self.address)
                break
            except FileNotFoundError:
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
            "Resume the run. That works as long as every row has kept its place in the file."
        )


def is_special(status: os.stat_result) -> bool:
    """Whether it is a pipe, a socket or a device. Opening one can block for ever."""
    return not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))
