"""Resolves the name of a media file in a record to a path, to bytes or to a download."""

import base64
import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from vlm_data_plugin.errors import BadRow, MissingMedia, Outage, Reason
from vlm_data_plugin.storage.archive import MOST_MEDIA_BYTES, Archive, Shard
from vlm_data_plugin.storage.cache import Cache, is_cached
from vlm_data_plugin.storage.outages import Witnesses, is_transient
from vlm_data_plugin.storage.remote import download, is_url, redact
from vlm_data_plugin.storage.stored_file import StoredFile, is_special
from vlm_data_plugin.types import MediaSource, describe

_IN_ARCHIVE = re.compile(r"(?P<archive>[^?]+?\.(?:tar|zip))/(?P<member>.+)", re.IGNORECASE | re.DOTALL)
_DOWNLOADS_AT_ONCE = 16  # for each worker


class _Unpacked(bytes):
    """The content of a member of an archive."""

    label: str  # the name that `describe` returns


class _Downloaded(str):
    """The path of a download in the cache."""

    label: str  # the URL of the download, without credentials
    file: str  # keeps the download alive if it is a temporary file


class Remote:
    """A remote file, which is not downloaded until its row is loaded or is about to be loaded.

    Attributes:
        label: The URL of the file, without credentials.
        fetch: Downloads the file if necessary, and returns its path in the cache. Raises MissingMedia if the server
            does not have the file.
    """

    def __init__(self, url: str, finder: "MediaFinder", shard: Shard | None = None) -> None:
        self.label = redact(url)
        self.fetch = partial(finder.fetch, url, shard)
        self._cache = finder.cache

    def start(self) -> None:
        """Starts the download in the background. A failure is ignored, since the row's own `fetch` will report it."""
        if not self._cache.is_failing:  # without a cache, the download would be thrown away
            _threads(os.getpid()).submit(self.fetch)


class MediaFinder:
    """Resolves the names of media: paths, members of archives, `data:` URIs and URLs.

    The finder decodes nothing, and contacts no server until `fetch` is called. It may be created in the rank and used
    in forked workers. The files that it finds become the witnesses of the dataset's storage.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.witnesses = Witnesses()

    def find(self, name: str, roots: Sequence[str]) -> str | bytes | Remote:
        """Returns the path of a local file, the content of an embedded or archived file, or a `Remote` to download.

        Args:
            name: The name of the file, as the record has it.
            roots: The folders, archives and URLs that a relative name may start from. The row's own shard is searched
                first, and then the local roots in order. Only the first root that is a URL is used, since trying a URL
                takes a request.

        Raises:
            MissingMedia: If the file is not found under any root.
            BadRow: If the name is a damaged `data:` URI, a pipe or a device.
        """
        if name[:5].lower() == "data:":
            return _embedded(name)
        if is_url(name):
            return Remote(name, self)
        if name.startswith("file://"):
            name = unquote(name.removeprefix("file://"))
        portable = os.path.expanduser(name.strip().replace("\\", "/"))
        spellings = [name, portable, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable)]
        shard = next((root for root in roots if isinstance(root, Shard)), None)
        member = next(filter(shard.archive.has, spellings), None) if shard else None
        if shard and member:
            path = f"{shard}/{member}"
            if is_url(shard):
                return Remote(path, self, shard)
            self.witnesses.looking_for(path)
            return self._unpack(shard.archive, member)
        local_roots = [root for root in roots if not is_url(root)]
        paths = dict.fromkeys(os.path.join(root, spelling) for root in local_roots for spelling in spellings)
        remote_roots = [root for root in roots if is_url(root)]
        for path in paths:
            found = self._look_at(path)
            if found is not None:
                return found
        if remote_roots and not os.path.isabs(portable):
            return Remote(f"{remote_roots[0].rstrip('/')}/{portable.removeprefix('./')}", self)

        tried = dict.fromkeys(describe(os.path.abspath(os.path.join(root, name))) for root in local_roots)
        raise MissingMedia(Reason.MISSING_MEDIA, f"no such file. Tried {' and '.join(tried)}.", describe(name))

    def _look_at(self, path: str) -> str | bytes | None:
        """Returns `path` if it exists, the member's content if `path` leads into an archive, and otherwise None."""
        absolute = os.path.abspath(path)
        self.witnesses.looking_for(absolute)
        with suppress(OSError, ValueError):  # the links of one folder may lead to different disks
            absolute = os.path.abspath(os.path.join(os.path.dirname(absolute), os.readlink(path)))
            self.witnesses.looking_for(absolute)
        try:
            status = os.stat(path)
        except NotADirectoryError:
            return self._member_at(path)
        except (OSError, ValueError) as error:
            if not is_transient(error):
                return None
            raise
        if is_special(status):
            raise BadRow(Reason.UNDECODABLE_MEDIA, f"{path} is a pipe or a device. Save it as a file.", path)
        self.witnesses.found(absolute, os.path.abspath(path))
        return path

    def _member_at(self, path: str) -> bytes | None:
        inside = _IN_ARCHIVE.fullmatch(path)
        if not inside or not os.path.isfile(inside["archive"]):
            return None
        try:
            archive = Archive(StoredFile.in_this_run(inside["archive"], self.cache), self.cache)
            return self._unpack(archive, inside["member"])
        except FileNotFoundError:
            return None

    def _unpack(self, archive: Archive, name: str) -> bytes:
        member = _Unpacked(archive.read(name))
        member.label = f"{archive.place.address}/{name}"
        self.witnesses.found(member.label, archive.place.address)
        return member

    def fetch(self, url: str, shard: Shard | None = None) -> str:
        """Returns the path of a remote file in the cache, and downloads it unless the cache has the server's version.

        Args:
            url: The URL of a file, or the URL of an archive followed by the name of a member.
            shard: The row's own shard, if the file is a member of that shard.

        Raises:
            MissingMedia: If the server does not have the file, or denies access to it.
        """
        inside = _IN_ARCHIVE.fullmatch(url)
        served, member = (inside["archive"], inside["member"]) if inside else (url, "")
        self.witnesses.looking_for(url)

        def build(path: Path) -> None:
            if member:
                path.write_bytes((shard.archive if shard else Archive(stored, self.cache)).read(member))
            else:
                download(url, path, MOST_MEDIA_BYTES)

        label = redact(url)
        extension = os.path.splitext(label)[1][:8]
        try:
            stored = shard.archive.place if shard else StoredFile.in_this_run(served, self.cache)
            file = self.cache.evictable_or_temporary(f"{stored.cache_key} {member}", extension, build)
        except FileNotFoundError:
            raise MissingMedia(Reason.MISSING_MEDIA, f"no such file. Tried {label}.", label) from None
        except PermissionError as error:
            raise MissingMedia(Reason.MISSING_MEDIA, f"{label}: {error.strerror}.", label) from None
        self.witnesses.found(url, stored.address)
        path = _Downloaded(file)
        path.file = file
        path.label = label
        return path


def remotes_in(source: MediaSource) -> list[Remote]:
    """Returns each `Remote` in `source`, which is one file or a list of frames."""
    items = source if isinstance(source, list) else [source]
    return [item for item in items if isinstance(item, Remote)]


def fetched(source: MediaSource) -> MediaSource:
    """Downloads each `Remote` in `source`, and returns `source` with paths in place of the `Remote` objects."""
    if isinstance(source, list):
        return list(map(fetched, source))
    return source.fetch() if isinstance(source, Remote) else source


def paths_in(source: MediaSource) -> list[str]:
    """Returns the paths of the local files in `source`, including the paths of finished downloads."""
    items = source if isinstance(source, list) else [source]
    return [item for item in items if isinstance(item, str)]


def require_downloads(sources: Sequence[MediaSource]) -> None:
    """Raises Outage if a download in `sources` has been deleted from the cache, so that the task runs again."""
    for path in itertools.chain.from_iterable(map(paths_in, sources)):
        if isinstance(path, _Downloaded) and not os.path.exists(path):
            raise Outage(f"The copy of {path.label} was deleted from the cache while it was in use")


def discard_download(path: str) -> None:
    """Removes a download from the cache, so that it is fetched again. Does nothing if `path` is not a download."""
    if isinstance(path, _Downloaded) and is_cached(path):
        with suppress(OSError):
            os.unlink(path)


def _embedded(uri: str) -> bytes:
    """Returns the content of a `data:` URI."""
    header, _, data = uri.partition(",")
    try:
        content = unquote_to_bytes(data)
        if not header.lower().endswith("base64"):
            return content
        return base64.b64decode(content + b"==", altchars=b"-_")  # the base64 may be unpadded or URL-safe
    except ValueError as error:
        raise BadRow(Reason.UNDECODABLE_MEDIA, f"a data: URI is damaged ({error}).") from None


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """Returns the download threads of process `pid`. Each process needs its own, as threads do not survive a fork."""
    return ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "vlm-stream download")
