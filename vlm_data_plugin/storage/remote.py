"""URLs, through fsspec. Its errors are reworded, since they quote URLs together with their signatures."""

import errno
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from vlm_data_plugin.errors import BadRow, Reason, StreamError, UnusableRow
from vlm_data_plugin.log import format_bytes
from vlm_data_plugin.storage.retries import with_retries

_URL = re.compile(r"(https?|s3|gs|gcs)://", re.IGNORECASE)
_PASSWORD = re.compile(r"(?<=://)[^/?#]*@")
_EXTRAS = {"http": "http", "https": "http", "s3": "s3", "gs": "gs", "gcs": "gs"}
_CONNECT_SECONDS, _READ_SECONDS = 10, 30
_TRY_AGAIN = {408, 429}


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def redact(name: str) -> str:
    """Without the password and the query, which may hold a signature."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", name, flags=re.DOTALL) if is_url(name) else name


def describe_url(url: str) -> dict[str, Any]:
    def ask() -> Any:
        with _talking_to(url) as remote:
            return remote.info(url)

    return dict(with_retries(ask))


def list_url(url: str) -> list[str]:
    with _talking_to(url) as remote:
        return [remote.unstrip_protocol(item["name"]) for item in remote.ls(url, detail=True) if item["type"] == "file"]


def download(url: str, path: Path, most_bytes: float) -> None:
    from fsspec.callbacks import Callback

    def check(size: int | None, value: int, **_: Any) -> None:
        if max(size or 0, value) > most_bytes:
            raise BadRow(
                Reason.TOO_LARGE, f"{redact(url)} is over the limit of {format_bytes(most_bytes)}.", redact(url)
            )

    with _talking_to(url) as remote:
        remote.get_file(url, str(path), callback=Callback(hooks={"limit": check}))


class RangedFile(io.RawIOBase):
    """Each read is one request for just those bytes."""

    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if start >= stop:
            return 0
        memoryview(buffer).cast("B")[: stop - start] = with_retries(lambda: self._fetch(start, stop))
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
def _talking_to(url: str) -> Iterator[Any]:
    scheme, name = url.partition(":")[0].lower(), redact(url)
    try:
        yield _filesystem(scheme, "%" in _PASSWORD.sub("", url), os.getpid())
    except (StreamError, UnusableRow):
        raise
    except ImportError:
        raise StreamError(f"Reading {name} needs an extra: install vlm-data-plugin[{_EXTRAS[scheme]}].") from None
    except Exception as error:
        cause = (
            (error.__cause__ or error) if scheme.startswith("http") else error
        )  # fsspec calls any failure "not found"
        status = getattr(cause, "status", None)
        if isinstance(cause, FileNotFoundError) or status == 404:
            raise FileNotFoundError(errno.ENOENT, "no such file", name) from None
        if type(cause).__name__ == "NoCredentialsError" or (
            scheme == "s3" and isinstance(cause, PermissionError) and _lacks_aws_credentials()
        ):
            raise StreamError(
                f"No credentials were found for {name}, which is not public. Set them as its own tools expect."
            ) from None
        if isinstance(cause, PermissionError) or (
            isinstance(status, int) and status < 500 and status not in _TRY_AGAIN
        ):
            raise PermissionError(errno.EACCES, f"access was refused ({status or 403})", name) from None
        code = errno.ENOSPC if getattr(cause, "errno", None) == errno.ENOSPC else errno.EIO
        raise OSError(code, f"status {status}" if status else type(cause).__name__, name) from None


@cache
def _filesystem(scheme: str, is_escaped: bool, process: int) -> Any:
    import fsspec.asyn

    _reset_after_forks()
    options: dict[str, Any] = {"requests_timeout": _READ_SECONDS}
    if scheme == "s3":
        options = {"config_kwargs": {"connect_timeout": _CONNECT_SECONDS, "read_timeout": _READ_SECONDS}}
        options["anon"] = _lacks_aws_credentials()
    elif scheme.startswith("http"):
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_READ_SECONDS)
        # Escaping a signed URL a second time would break its signature.
        options = {"client_kwargs": {"timeout": timeout, "trust_env": True}, "encoded": is_escaped}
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
