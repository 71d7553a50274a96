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
from urllib.parse import unquote, unquote_to_bytes

from vlm_data_plugin.errors import BadRow, MissingMedia, Reason
from vlm_data_plugin.storage.archive import MOST_MEDIA_BYTES, Archive
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.remote import download, is_url, redact
from vlm_data_plugin.storage.retries import is_transient
from vlm_data_plugin.storage.stored_file import StoredFile
from vlm_data_plugin.types import MediaSource, describe

_IN_ARCHIVE = re.compile(r"(?P<archive>[^?]+?\.(?:tar|zip))/(?P<member>.+)", re.IGNORECASE | re.DOTALL)
_DOWNLOADS_AT_ONCE = 16  # for each worker


class _Unpacked(bytes):
    """A member of an archive."""

    label: str  # what `describe` calls it


class _Downloaded(str):
    """The path of a download in the cache."""

    label: str  # its URL, without credentials


class Remote:
    """A file that is not fetched until its row is loaded, or is about to be.

    `fetch()` gives its path in the cache, or raises MissingMedia. `label` is its URL without credentials.
    """

    def __init__(self, url: str, finder: "MediaFinder") -> None:
        self.label = redact(url)
        self.fetch = partial(finder.fetch, url)

    def start(self) -> None:
        """Downloads it in the background. A failure here is dropped, and met again when its row fetches it."""
        _threads(os.getpid()).submit(self.fetch)


class MediaFinder:
    """Resolves the names of media: paths, members of archives, `data:` URIs and URLs.

    It decodes nothing, and asks no server until `fetch`. It may be made in the rank and used in forked workers.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._remote_place = lru_cache(maxsize=4096)(StoredFile.at)

    def find(self, name: str, roots: Sequence[str]) -> str | bytes | Remote:
        """Raises MissingMedia if it is nowhere. `roots` are where a relative name may start from, in order.

        Local roots come first. Of those that are URLs only the first is used, since trying one takes a request.
        """
        if name[:5].lower() == "data:":
            return _embedded(name)
        if is_url(name):
            return Remote(name, self)
        if name.startswith("file://"):
            name = unquote(name.removeprefix("file://"))
        local_roots = [root for root in roots if not is_url(root)]
        portable = os.path.expanduser(name.strip().replace("\\", "/"))
        spellings = [name, portable, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable)]
        paths = dict.fromkeys(os.path.join(root, spelling) for root in local_roots for spelling in spellings)
        for path in paths:
            found = self._look_at(path)
            if found is not None:
                return found

        remote_roots = [root for root in roots if is_url(root)]
        if remote_roots and not os.path.isabs(portable):
            return Remote(f"{remote_roots[0].rstrip('/')}/{portable.removeprefix('./')}", self)
        tried = dict.fromkeys(describe(os.path.abspath(os.path.join(root, name))) for root in local_roots)
        raise MissingMedia(Reason.MISSING_MEDIA, f"no such file. Tried {' and '.join(tried)}.", describe(name))

    def _look_at(self, path: str) -> str | bytes | None:
        """The path if it exists, or the bytes if it leads into an archive."""
        try:
            os.stat(path)
            return path
        except NotADirectoryError:
            inside = _IN_ARCHIVE.fullmatch(path)
            if inside and os.path.isfile(inside["archive"]):
                with contextlib.suppress(FileNotFoundError):
                    archive = Archive(StoredFile.at(inside["archive"]), self._cache)
                    member = _Unpacked(archive.read(inside["member"]))
                    member.label = path
                    return member
        except (OSError, ValueError) as error:
            if is_transient(error):
                raise
        return None

    def fetch(self, url: str) -> str:
        """Its path in the cache, where it is downloaded unless it is there already."""

        def build(path: Path) -> None:
            inside = _IN_ARCHIVE.fullmatch(url)
            if inside:
                archive = Archive(self._remote_place(inside["archive"]), self._cache)
                path.write_bytes(archive.read(inside["member"]))
            else:
                download(url, path, MOST_MEDIA_BYTES)

        label = redact(url)
        extension = os.path.splitext(label)[1][:8]
        try:
            path = _Downloaded(self._cache.evictable(url, extension, build))
        except FileNotFoundError:
            raise MissingMedia(Reason.MISSING_MEDIA, f"no such file. Tried {label}.", label) from None
        except PermissionError as error:
            raise MissingMedia(Reason.MISSING_MEDIA, f"{label}: {error.strerror}.", label) from None
        path.label = label
        return path


def remotes_in(source: MediaSource) -> list[Remote]:
    items = source if isinstance(source, list) else [source]
    return [item for item in items if isinstance(item, Remote)]


def fetched(source: MediaSource) -> MediaSource:
    """With each `Remote` in it downloaded, and replaced by its path."""
    if isinstance(source, list):
        return list(map(fetched, source))
    return source.fetch() if isinstance(source, Remote) else source


def _embedded(uri: str) -> bytes:
    header, _, data = uri.partition(",")
    try:
        content = unquote_to_bytes(data)
        if not header.lower().endswith("base64"):
            return content
        return base64.b64decode(content + b"==", altchars=b"-_")  # it may lack its padding, or be URL-safe
    except ValueError as error:
        raise BadRow(Reason.UNDECODABLE_MEDIA, f"a data: URI is damaged ({error}).") from None


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """`pid` gives each process its own, since threads do not survive a fork."""
    return ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "vlm-stream download")
