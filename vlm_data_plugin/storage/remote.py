"""URLs, through fsspec. Its errors are reworded, since they quote URLs together with their signatures."""

import errno
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_data_plugin.errors import BadRow, Reason, StreamError, UnusableRow
from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.storage.retries import with_retries

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from fsspec import AbstractFileSystem

_URL = re.compile(r"(https?|s3|gs|gcs)://", re.IGNORECASE)
_PASSWORD = re.compile(r"(?<=://)[^/?#]*@")
_EXTRAS = {"http": "http", "https": "http", "s3": "s3", "gs": "gs", "gcs": "gs"}  # what each scheme needs installed
_CONNECT_SECONDS, _READ_SECONDS = 10, 30
_TRY_AGAIN = {408, 429}  # the statuses below 500 that are no refusal


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def redact(name: str) -> str:
    """Without the password and the query, which may hold a signature."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", name, flags=re.DOTALL) if is_url(name) else name


def describe_url(url: str) -> dict[str, Any]:
    """What fsspec knows of it: its `size`, its `type`, and whatever the server gives to tell versions apart."""

    def ask() -> dict[str, Any]:
        with _talking_to(url) as remote:
            return dict(remote.info(url))

    return with_retries(ask)


def list_url(url: str) -> list[str]:
    """The URLs of the files in a folder."""
    with _talking_to(url) as remote:
        return [remote.unstrip_protocol(item["name"]) for item in remote.ls(url, detail=True) if item["type"] == "file"]


def download(url: str, path: Path, most_bytes: float) -> None:
    """Raises BadRow as soon as the file proves larger than `most_bytes`. Retrying is left to the caller."""
    from fsspec.callbacks import Callback

    def check(size: int | None, value: int, **_: object) -> None:
        """fsspec gives the size that the server stated, and the bytes so far."""
        if max(size or 0, value) > most_bytes:
            name = redact(url)
            raise BadRow(Reason.TOO_LARGE, f"{name} is over the limit of {format_bytes(most_bytes)}.", name)

    with _talking_to(url) as remote:
        remote.get_file(url, str(path), callback=Callback(hooks={"limit": check}))


class RangedFile(io.RawIOBase):
    """A URL as a seekable file. Each read is one request for just those bytes."""

    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self._size = size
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
        view.cast("B")[: stop - start] = with_retries(lambda: self._fetch(start, stop))
        self._position = stop
        return stop - start

    def _fetch(self, start: int, stop: int) -> bytes:
        with _talking_to(self._url) as remote:
            data: bytes = remote.cat_file(self._url, start=start, end=stop)
        if len(data) > stop - start:
            raise StreamError(f"The server of {redact(self._url)} ignores range requests. Copy the file to a disk.")
        if len(data) < stop - start:
            raise OSError(errno.EIO, "the answer was cut short", redact(self._url))
        return data


@contextmanager
def _talking_to(url: str) -> Iterator["AbstractFileSystem"]:
    """The file system for a URL. No error that it raises gets out with the URL's credentials in it."""
    scheme, name = url.partition(":")[0].lower(), redact(url)
    is_escaped = "%" in _PASSWORD.sub("", url)
    try:
        yield _filesystem(scheme, is_escaped, os.getpid())
    except (StreamError, UnusableRow):
        raise
    except ImportError:
        raise StreamError(f"Reading {name} needs an extra: install vlm-data-plugin[{_EXTRAS[scheme]}].") from None
    except Exception as error:
        raise _reworded(error, scheme, name) from None


def _reworded(error: BaseException, scheme: str, name: str) -> Exception:
    """An error whose type and errno say whether the file is missing, refused or worth another try."""
    if scheme.startswith("http") and error.__cause__:
        error = error.__cause__  # fsspec calls any failure "not found"
    status = getattr(error, "status", None)
    if isinstance(error, FileNotFoundError) or status == 404:
        return FileNotFoundError(errno.ENOENT, "no such file", name)

    is_refused_by_s3 = scheme == "s3" and isinstance(error, PermissionError)
    if type(error).__name__ == "NoCredentialsError" or (is_refused_by_s3 and _lacks_aws_credentials()):
        return StreamError(
            f"No credentials were found for {name}, which is not public. Set them as its own tools expect."
        )

    is_final = isinstance(status, int) and status < 500 and status not in _TRY_AGAIN
    if isinstance(error, PermissionError) or is_final:
        return PermissionError(errno.EACCES, f"access was refused ({status or 403})", name)

    code = errno.ENOSPC if getattr(error, "errno", None) == errno.ENOSPC else errno.EIO
    return OSError(code, f"status {status}" if status else type(error).__name__, name)


@cache
def _filesystem(scheme: str, is_escaped: bool, pid: int) -> "AbstractFileSystem":
    """`pid` gives each process its own, since connections do not survive a fork."""
    import fsspec.asyn

    _reset_after_forks()
    options: dict[str, object]
    if scheme == "s3":
        timeouts = {"connect_timeout": _CONNECT_SECONDS, "read_timeout": _READ_SECONDS}
        options = {"config_kwargs": timeouts, "anon": _lacks_aws_credentials()}
        if options["anon"]:
            logger.debug("No AWS credentials were found, so S3 is read anonymously.")
    elif scheme.startswith("http"):
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_READ_SECONDS)
        # Escaping a signed URL a second time would break its signature.
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}, "encoded": is_escaped}
    else:
        options = {"requests_timeout": _READ_SECONDS}
    return fsspec.filesystem(scheme, skip_instance_cache=True, use_listings_cache=False, **options)


@cache
def _lacks_aws_credentials() -> bool:
    import botocore.session

    return botocore.session.get_session().get_credentials() is None


@cache
def _reset_after_forks() -> None:
    """A fork inherits fsspec's event loop, but not the thread that runs it."""
    import fsspec.asyn

    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)
