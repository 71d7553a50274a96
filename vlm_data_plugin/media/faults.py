"""Turns what a decoder or a host raises into a BadRow that names the file, where the row is at fault."""

import errno
import os
import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import UnidentifiedImageError
from PIL.Image import DecompressionBombError

from vlm_data_plugin.errors import BadRow, MissingMedia, MissingPackage, Outage, Reason, StreamError, UnusableRow
from vlm_data_plugin.storage.cache import require_cached
from vlm_data_plugin.storage.disk_watch import is_watched, require_folders
from vlm_data_plugin.storage.retries import is_transient
from vlm_data_plugin.types import MediaSource, describe

_EXHAUSTED = {errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC}
_UNREAD_IMAGES = {  # by `brand_of`
    b"heic": "a HEIC",
    b"heix": "a HEIC",
    b"hevc": "a HEIC",
    b"mif1": "a HEIC",
    b"msf1": "a HEIC",
    b"avif": "an AVIF",
}

_PACKAGE = Path(__file__).parents[1]
_LONGEST_DETAIL = 400


def is_never_the_rows_fault(error: BaseException) -> bool:
    """Whether the machine lacks something, such as memory. Skipping the row would hide that."""
    return isinstance(error, MemoryError) or getattr(error, "errno", None) in _EXHAUSTED


def _require_packages(error: Exception) -> None:
    """Raises MissingPackage if that is the cause of `error`."""
    if isinstance(error, ImportError):
        remedy = f" Install {error.name.partition('.')[0]}." if error.name else ""
        raise MissingPackage(f"The trainer lacks a package that it needs for this data: {error}{remedy}") from error
    if type(error).__name__ == "NoBackendError" and not shutil.which("ffmpeg"):  # of librosa's audioread
        raise MissingPackage(
            "The trainer reads the audio of M4A files and videos with the program ffmpeg. Install FFmpeg, or set "
            "SWIFT_AUDIO_LOAD_BACKEND=soundfile_pyav."
        ) from error


@contextmanager
def blaming_the_file(source: MediaSource) -> Iterator[None]:
    """Blames `source` for what a decoder raises. Decoders raise nearly every type on damaged input."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and isinstance(source, str) and is_transient(error):
            error.filename = describe(source)
        _require_packages(error)
        if isinstance(error, UnusableRow | Outage | MissingPackage) or is_never_the_rows_fault(error):
            raise
        if isinstance(source, str):
            _require_storage(source, error)
        if is_transient(error):
            raise
        try:
            fault = _bad_row_for(error, source)
        except FileNotFoundError as vanished:  # while it was being looked at
            _require_storage(source, vanished)
            fault = _bad_row_for(vanished, source)
        raise fault from error


def _require_storage(path: str, error: Exception) -> None:
    """Raises Outage if `error` came of the file's storage, and not of the file."""
    if isinstance(error, FileNotFoundError):
        require_cached(path)
    require_folders(path, is_watched)


def _bad_row_for(error: Exception, source: MediaSource) -> BadRow:
    name = describe(source)
    if isinstance(error, FileNotFoundError):
        return MissingMedia(Reason.MISSING_MEDIA, f"{name} does not exist.", name)
    if isinstance(error, DecompressionBombError):
        return BadRow(Reason.TOO_LARGE, f"{name}: {error}", name)
    if "truncated" in str(error).lower() and isinstance(source, str | bytes):
        size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
        return BadRow(Reason.TRUNCATED_MEDIA, f"{name} is cut off after {size:,} bytes.", name)
    if isinstance(error, UnidentifiedImageError):
        kind = _UNREAD_IMAGES.get(brand_of(source))
        if kind:
            problem = f"is {kind} image, which this Pillow cannot read. Convert it to JPEG or PNG."
            return BadRow(Reason.UNDECODABLE_MEDIA, f"{name} {problem}", name)
    return BadRow(Reason.UNDECODABLE_MEDIA, f"{name} cannot be decoded ({error}).", name)


def brand_of(source: MediaSource) -> bytes:
    """What a file of the MP4 family, such as HEIC, calls itself. Empty for any other."""
    if isinstance(source, str):
        with open(source, "rb") as file:
            source = file.read(12)
    return source[8:12] if isinstance(source, bytes) and source[4:8] == b"ftyp" else b""


@contextmanager
def blaming_the_row(reason: str, media: str | None = None) -> Iterator[None]:
    """For calls into a host, which raises any type on bad input. What our own code raises stays a bug."""
    try:
        yield
    except (UnusableRow, StreamError):
        raise
    except Exception as error:
        _require_packages(error)
        path = getattr(error, "filename", None)
        if isinstance(path, str):
            _require_storage(path, error)
        # A `__torch_function__` of ours only passes the host's call on.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name != "__torch_function__"]
        origin = Path(frames[-1].filename)
        if origin.is_relative_to(_PACKAGE) or is_transient(error) or is_never_the_rows_fault(error):
            raise
        detail = (
            f"{type(error).__name__} in {origin.name}: {str(error) or frames[-1].line}"  # a bare assert has no text
        )
        raise BadRow(reason, detail[:_LONGEST_DETAIL], media) from error
