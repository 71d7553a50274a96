"""From the name of a media file, as a record gives it, to something that can be decoded."""

import base64
import contextlib
import os
import re
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from vlm_data_plugin.errors import BadRow, MissingMedia, Reason
from vlm_data_plugin.storage.archive import MOST_MEDIA_BYTES, Archive
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.remote import download, is_url, redact
from vlm_data_plugin.storage.retries import is_transient
from vlm_data_plugin.storage.stored_file import StoredFile
from vlm_data_plugin.types import describe

_IN_ARCHIVE = re.compile(r"([^?]+?\.(?:tar|zip))/(.+)", re.IGNORECASE | re.DOTALL)
_DOWNLOADS_AT_ONCE = 16  # for each worker


class _Unpacked(bytes):
    label: str


class _Downloaded(str):
    label: str


class Remote:
    """A file that is not fetched until its row is loaded, or is about to be."""

    def __init__(self, url: str, finder: "MediaFinder") -> None:
        self.label = redact(url)
        self.fetch = partial(finder.fetch, url)

    def start(self) -> None:
        """A failure here is dropped, and met again when the file is fetched for its row."""
        _threads(os.getpid()).submit(self.fetch)


class MediaFinder:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._remote_place = lru_cache(maxsize=4096)(StoredFile.at)

    def find(self, name: str, roots: Sequence[str]) -> str | bytes | Remote:
        """`roots` are the folders that a relative name may start from, in order."""
        if name[:5].lower() == "data:":
            return _embedded(name)
        if is_url(name):
            return Remote(name, self)
        name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
        portable = os.path.expanduser(name.strip().replace("\\", "/"))
        spellings = [name, portable, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))]
        for path in dict.fromkeys(os.path.join(root, each) for root in roots if not is_url(root) for each in spellings):
            if (found := self._look_at(path)) is not None:
                return found
        if (root := next(filter(is_url, roots), None)) and not os.path.isabs(portable):
            return Remote(f"{root.rstrip('/')}/{portable.removeprefix('./')}", self)
        tried = dict.fromkeys(describe(os.path.abspath(os.path.join(r, name))) for r in roots if not is_url(r))
        raise MissingMedia(Reason.MISSING_MEDIA, f"no such file. Tried {' and '.join(tried)}.", describe(name))

    def _look_at(self, path: str) -> str | bytes | None:
        try:
            os.stat(path)
            return path
        except NotADirectoryError:
            if (inside := _IN_ARCHIVE.fullmatch(path)) and os.path.isfile(inside[1]):
                with contextlib.suppress(FileNotFoundError):
                    member = _Unpacked(Archive(StoredFile.at(inside[1]), self._cache).read(inside[2]))
                    member.label = path
                    return member
        except (OSError, ValueError) as error:
            if is_transient(error):
                raise
        return None

    def fetch(self, url: str) -> str:
        def build(path: Path) -> None:
            if inside := _IN_ARCHIVE.fullmatch(url):
                path.write_bytes(Archive(self._remote_place(inside[1]), self._cache).read(inside[2]))
            else:
                download(url, path, MOST_MEDIA_BYTES)

        label = redact(url)
        try:
            path = _Downloaded(self._cache.passing(url, os.path.splitext(label)[1][:8], build))
        except FileNotFoundError:
            raise MissingMedia(Reason.MISSING_MEDIA, f"no such file. Tried {label}.", label) from None
        except PermissionError as error:
            raise MissingMedia(Reason.MISSING_MEDIA, f"{label}: {error.strerror}.", label) from None
        path.label = label
        return path


def remotes_in(source: Any) -> list[Remote]:
    return [item for item in (source if isinstance(source, list) else [source]) if isinstance(item, Remote)]


def fetched(source: Any) -> Any:
    if isinstance(source, list):
        return list(map(fetched, source))
    return source.fetch() if isinstance(source, Remote) else source


def _embedded(uri: str) -> bytes:
    header, _, data = uri.partition(",")
    try:
        content = unquote_to_bytes(data)
        return base64.b64decode(content + b"==", b"-_") if header.lower().endswith("base64") else content
    except ValueError as error:
        raise BadRow(Reason.UNDECODABLE_MEDIA, f"a data: URI is damaged ({error}).") from None


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "vlm-stream download")
