"""URLs, through fsspec. Its errors are reworded, since they quote URLs together with their signatures."""

import errno
import io
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vlm_data_plugin.errors import BadRow, Reason, StreamError, UnusableRow
from vlm_data_plugin.log import format_bytes, logger
from vlm_data_plugin.storage.retries import is_transient, with_retries

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from fsspec import AbstractFileSystem
    from fsspec.callbacks import Callback

_URL = re.compile(r"(https?|s3|gs|gcs)://", re.IGNORECASE)
_PASSWORD = re.compile(r"(?<=://)[^/?#]*@")
_EXTRAS = {"http": "http", "https": "http", "s3": "s3", "gs": "gs", "gcs": "gs"}  # what each scheme needs installed
_CONNECT_SECONDS, _READ_SECONDS = 10, 30
_LEAST_BYTES = 2**15  # in each span of _READ_SECONDS
_CHUNK_BYTES = 2**16
_TRY_AGAIN = {408, 429}  # the statuses below 500 that are no refusal
_TAGS = ("ETag", "etag", "generation", "Content-MD5", "Digest")  # each changes with the content
_SETTLED_SECONDS = 2  # Last-Modified counts whole seconds, so it hides a second change to a younger file


class RemoteStatus(NamedTuple):
    """What a server says about a file."""

    size: int  # 0 if the server does not say
    version: str  # its ETag or the like, or else its Last-Modified
    is_reliable: bool  # whether `version` is sure to change with the content
    is_folder: bool = False


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def redact(name: str) -> str:
    """Without the password and the query, which may hold a signature."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", name, flags=re.DOTALL) if is_url(name) else name


def server_of(url: str) -> str:
    """Its scheme with its host or bucket, and no credentials."""
    return "/".join(redact(url).split("/")[:3])


def describe_url(url: str) -> RemoteStatus:
    """Asks the server about a file, and downloads none of the file."""
    with _talking_to(url) as remote:
        if url.lower().startswith("http"):
            from fsspec.asyn import sync

            status: RemoteStatus = sync(remote.loop, _describe_over_http, remote, url)
            return status
        facts = remote.info(url)
    tags = _tags_in(facts)
    return RemoteStatus(facts["size"] or 0, tags, bool(tags), facts["type"] == "directory")


async def _describe_over_http(remote: "AbstractFileSystem", url: str) -> RemoteStatus:
    """fsspec's `info` leaves out the Date header, and in older versions also Last-Modified."""
    session = await remote.set_session()
    for method in "HEAD", "GET":  # a signed URL refuses HEAD
        async with session.request(method, remote.encode_url(url), headers={"Accept-Encoding": "identity"}) as answer:
            if answer.ok and answer.content_length is not None:
                break
    answer.raise_for_status()
    headers = answer.headers
    size = (answer.content_length or 0) if headers.get("Content-Encoding", "identity") == "identity" else 0
    tags, modified = _tags_in(headers), headers.get("Last-Modified", "")
    try:
        age = (parsedate_to_datetime(headers.get("Date", "")) - parsedate_to_datetime(modified)).total_seconds()
    except (TypeError, ValueError):
        age = 0
    if age <= 0:  # some servers give the time of the request, which would look like a change each time
        modified = ""
    return RemoteStatus(size, tags or modified, bool(tags) or age >= _SETTLED_SECONDS)


def _tags_in(facts: Mapping[str, Any]) -> str:
    return " ".join(dict.fromkeys(str(facts[name]) for name in _TAGS if facts.get(name)))


def list_url(url: str) -> list[str]:
    """The URLs of the files in a folder."""
    with _talking_to(url) as remote:
        return [remote.unstrip_protocol(item["name"]) for item in remote.ls(url, detail=True) if item["type"] == "file"]


def download(url: str, path: Path, most_bytes: float) -> None:
    """Raises BadRow as soon as the file proves larger than `most_bytes`. Retrying is left to the caller."""

    def check(stated: int, received: int) -> None:
        if max(stated, received) > most_bytes:
            name = redact(url)
            raise BadRow(Reason.TOO_LARGE, f"{name} is over the limit of {format_bytes(most_bytes)}.", name)

    with _talking_to(url) as remote:
        remote.get_file(url, str(path), callback=_watching(url, check))


def fault_of(url: str) -> str | None:
    """Asks for its first byte. None if the server gives any answer that is final, even a refusal."""
    try:
        _read_range(url, 0, 1)
    except (OSError, StreamError, UnusableRow) as error:
        if isinstance(error, OSError) and is_transient(error):
            return error.strerror
    return None


def _read_range(url: str, start: int, stop: int) -> bytes:
    """Raises StreamError as soon as the server sends more than that."""

    def check(stated: int, received: int) -> None:
        if received > stop - start:  # what is stated may be the size of an error page
            raise StreamError(f"The server of {redact(url)} ignores range requests. Copy the file to a disk.")

    with _talking_to(url) as remote:
        if not url.lower().startswith("http"):
            return bytes(remote.cat_file(url, start=start, end=stop))
        # `cat_file` would take in the whole answer before it could be looked at.
        data, headers = io.BytesIO(), {"Range": f"bytes={start}-{stop - 1}"}
        remote.get_file(url, data, chunk_size=_CHUNK_BYTES, callback=_watching(url, check), headers=headers)
        return data.getvalue()


def _watching(url: str, check: Callable[[int, int], None]) -> "Callback":
    """Gives `check` the stated size and the bytes so far. Ends a transfer that drips, which no timeout would."""
    from fsspec.callbacks import Callback

    since, received_before = time.monotonic(), 0

    def watch(size: int | None, value: int, **_: object) -> None:
        nonlocal since, received_before
        check(size or 0, value)
        seconds, received = time.monotonic() - since, value - received_before
        if received >= _LEAST_BYTES or not value:
            since, received_before = time.monotonic(), value
        elif seconds > _READ_SECONDS and value != size:
            name = redact(url)
            raise BadRow(Reason.IO_ERROR, f"{name} arrives too slowly: {received:,} bytes in {seconds:.0f} s.", name)

    return Callback(hooks={"watch": watch})


class RangedFile(io.RawIOBase):
    """A URL as a seekable file. Each read is one request for just those bytes, or with `retries` up to four."""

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
        data = _read_range(self._url, start, stop)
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

    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # of the disk that it is saved to
        return OSError(error.errno, error.strerror)
    return OSError(errno.EIO, f"status {status}" if status else type(error).__name__, name)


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
