"""Reads URLs through fsspec. fsspec's errors are replaced, because they quote URLs with their secret signatures."""

import errno
import io
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vlm_data_plugin.errors import BadRow, Reason, StreamError, UnusableRow
from vlm_data_plugin.log import format_bytes, logger

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
    from fsspec.callbacks import Callback

WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # only writing can cause these errors

_HOW_TO_SIGN_IN = ". Set up credentials as you would for the storage provider's own command-line tools"
_URL = re.compile(r"(https?|s3|gs|gcs)://", re.IGNORECASE)
_PASSWORD = re.compile(r"(?<=://)[^/?#]*@")
_EXTRAS = {"http": "http", "https": "http", "s3": "s3", "gs": "gs", "gcs": "gs"}  # the pip extra of each scheme
_CONNECT_SECONDS, _READ_SECONDS = 10, 30
_LEAST_BYTES = 2**15  # a transfer is aborted if it receives fewer bytes than this in _READ_SECONDS
_CHUNK_BYTES = 2**16
_TRY_AGAIN = {408, 429}  # the HTTP statuses below 500 that are worth a retry
_TAGS = ("ETag", "etag", "generation", "Content-MD5", "Digest")  # metadata that changes with a file's content
# Last-Modified has a resolution of one second, so it can miss another change to a file that is newer than this.
_SETTLED_SECONDS = 2


class RemoteStatus(NamedTuple):
    """The metadata that a server reports for a file."""

    size: int  # in bytes, or 0 if the server does not report a size
    version: str  # the file's ETag or a similar tag, or its Last-Modified time if there is no tag
    is_reliable: bool  # whether `version` is sure to change with the content
    is_folder: bool = False


def is_url(name: str) -> bool:
    """Returns whether `name` is an HTTP, HTTPS, S3 or Google Cloud Storage URL."""
    return bool(_URL.match(name))


def redact(name: str) -> str:
    """Returns a URL without its credentials and its query, which may hold a signature. A path is returned unchanged."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", name, flags=re.DOTALL) if is_url(name) else name


def describe_url(url: str) -> RemoteStatus:
    """Returns the server's metadata for a file, without downloading the file. Raises OSError if the request fails."""
    with _talking_to(url) as remote:
        if url.lower().startswith("http"):
            from fsspec.asyn import sync

            status: RemoteStatus = sync(remote.loop, _describe_over_http, remote, url)
            return status
        facts = remote.info(url)
    tags = _tags_in(facts)
    return RemoteStatus(facts["size"] or 0, tags, bool(tags), facts["type"] == "directory")


async def _describe_over_http(remote: "AbstractFileSystem", url: str) -> RemoteStatus:
    """Requests the file's headers directly, because fsspec's `info` omits Date, and in old versions Last-Modified."""
    session = await remote.set_session()
    for method in "HEAD", "GET":  # a URL that is signed for GET rejects HEAD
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
    if age <= 0:  # some servers report the time of the request, which would look like a change on every request
        modified = ""
    return RemoteStatus(size, tags or modified, bool(tags) or age >= _SETTLED_SECONDS)


def _tags_in(facts: Mapping[str, Any]) -> str:
    return " ".join(dict.fromkeys(str(facts[name]) for name in _TAGS if facts.get(name)))


def list_url(url: str) -> list[str]:
    """Returns the URLs of the files in a remote folder."""
    with _talking_to(url) as remote:
        return [remote.unstrip_protocol(item["name"]) for item in remote.ls(url, detail=True) if item["type"] == "file"]


def download(url: str, path: Path, most_bytes: float) -> None:
    """Downloads `url` to `path`. The caller is responsible for retries.

    Raises:
        BadRow: As soon as the file is known to be larger than `most_bytes`, or if the transfer is too slow.
        OSError: If the file is missing, access is refused or the transfer fails.
        StreamError: If a required package is missing.
    """

    def check(stated: int, received: int) -> None:
        if max(stated, received) > most_bytes:
            name = redact(url)
            raise BadRow(Reason.TOO_LARGE, f"{name} is over the limit of {format_bytes(most_bytes)}.", name)

    with _talking_to(url) as remote:
        try:
            remote.get_file(url, str(path), callback=_watching(url, check))
        except Exception as error:
            with suppress(OSError):  # gcsfs deletes the file, which would look as if the cache had been deleted
                path.touch()
            if isinstance(error, TypeError):  # gcsfs 2026.2 fails to report a download's status, but not a range's
                remote.cat_file(url, start=0, end=1)
            raise


def first_byte(url: str) -> bytes:
    """Returns the first byte of a file, even from a server that ignores range requests."""
    data = io.BytesIO()
    with suppress(StreamError):
        return read_range(url, 0, 1, data)
    return data.getvalue()[:1]


def read_range(url: str, start: int, stop: int, data: io.BytesIO | None = None) -> bytes:
    """Returns the bytes from `start` up to `stop`. Raises StreamError as soon as the server sends more than that.

    `data` receives what an HTTP server has sent, even after an error.
    """

    def check(stated: int, received: int) -> None:
        if received > stop - start:  # `stated` is not checked, because it may be the size of an error page
            raise StreamError(f"The server of {redact(url)} ignores range requests. Copy the file to a disk.")

    with _talking_to(url) as remote:
        if not url.lower().startswith("http"):
            return bytes(remote.cat_file(url, start=start, end=stop))
        # `cat_file` would download the whole response before its size could be checked.
        data, headers = data or io.BytesIO(), {"Range": f"bytes={start}-{stop - 1}"}
        remote.get_file(url, data, chunk_size=_CHUNK_BYTES, callback=_watching(url, check), headers=headers)
        return data.getvalue()


def _watching(url: str, check: Callable[[int, int], None]) -> "Callback":
    """Returns a progress callback that calls `check` with the stated size and the number of bytes received so far.

    The callback also raises BadRow for a very slow transfer. No timeout would end such a transfer, because a few bytes
    keep arriving.
    """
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


@contextmanager
def _talking_to(url: str) -> Iterator["AbstractFileSystem"]:
    """Yields the fsspec file system for a URL, and replaces its errors with errors that contain no credentials."""
    scheme, name = url.partition(":")[0].lower(), redact(url)
    is_escaped = "%" in _PASSWORD.sub("", url)
    try:
        yield _filesystem(scheme, is_escaped, os.getpid())
    except (StreamError, UnusableRow):
        raise
    except ImportError:
        raise StreamError(f"Reading {name} needs an extra: install vlm-data-plugin[{_EXTRAS[scheme]}].") from None
    except Exception as error:
        reworded = _reworded(error, scheme, name)
        if isinstance(reworded, PermissionError) and not scheme.startswith("http"):
            _filesystem.cache_clear()  # the look-up of credentials may have failed, so the next request repeats it
        raise reworded from None


def _reworded(error: BaseException, scheme: str, name: str) -> Exception:
    """Returns a new error whose type and errno show whether the file is missing, refused or worth a retry."""
    if scheme.startswith("http") and error.__cause__:
        error = error.__cause__  # fsspec reports every HTTP failure as "not found"
    status = getattr(error, "code" if type(error).__module__.startswith("gcsfs") else "status", None)
    if isinstance(error, FileNotFoundError) or status == 404:
        return FileNotFoundError(errno.ENOENT, "no such file", name)

    is_final = isinstance(status, int) and status < 500 and status not in _TRY_AGAIN
    lacks_credentials = type(error).__name__ == "NoCredentialsError"
    if isinstance(error, PermissionError) or is_final or lacks_credentials or str(error).startswith("Forbidden"):
        advice = "" if scheme.startswith("http") else _HOW_TO_SIGN_IN
        return PermissionError(errno.EACCES, f"access was refused ({status or 403}){advice}", name)

    if isinstance(error, OSError) and error.errno in WRITE_ERRORS:  # the local disk has failed, and not the server
        return OSError(error.errno, error.strerror)
    return OSError(errno.EIO, f"status {status}" if status else type(error).__name__, name)


@cache
def _filesystem(scheme: str, is_escaped: bool, pid: int) -> "AbstractFileSystem":
    """Returns a cached file system. `pid` is part of the cache key, because connections do not survive a fork."""
    import fsspec.asyn

    _reset_after_forks()
    options: dict[str, object]
    if scheme == "s3":
        import botocore.session

        timeouts = {"connect_timeout": _CONNECT_SECONDS, "read_timeout": _READ_SECONDS}
        options = {"config_kwargs": timeouts, "anon": botocore.session.get_session().get_credentials() is None}
        if options["anon"]:
            logger.debug("No AWS credentials were found, so S3 is read anonymously.")
    else:
        import aiohttp

        # A plain number would limit the time of a whole download.
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_READ_SECONDS)
        options = {"requests_timeout": timeout}
        if scheme.startswith("http"):  # escaping a signed URL a second time would break its signature
            options = {"client_kwargs": {"timeout": timeout, "trust_env": True}, "encoded": is_escaped}
    return fsspec.filesystem(scheme, skip_instance_cache=True, use_listings_cache=False, **options)


@cache
def _reset_after_forks() -> None:
    """Makes forked processes reset fsspec's event loop, because they inherit the loop but not its thread."""
    import fsspec.asyn

    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)
