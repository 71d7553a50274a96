"""Turns an error from a decoder or a host into a BadRow that names the file, if the row is at fault."""

import errno
import io
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import UnidentifiedImageError
from PIL.Image import DecompressionBombError

from vlm_data_plugin.errors import BadRow, MissingMedia, MissingPackage, Outage, Reason, StreamError, UnusableRow
from vlm_data_plugin.storage.outages import is_transient
from vlm_data_plugin.types import MediaSource, describe

_EXHAUSTED = {errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC}
_UNREAD_IMAGES = {  # formats that Pillow may be unable to read, keyed by the result of `brand_of`
    b"heic": "a HEIC",
    b"heix": "a HEIC",
    b"hevc": "a HEIC",
    b"mif1": "a HEIC",
    b"msf1": "a HEIC",
    b"avif": "an AVIF",
}

_END_MARKERS = {b"\xff\xd8": b"\xff\xd9", b"\x89PNG": b"IEND"}  # keyed by the first bytes of the file
_TAIL_BYTES = 64
_LONGEST_DETAIL = 400


def is_never_the_rows_fault(error: BaseException) -> bool:
    """Returns whether `error` means that the machine has run out of memory, file handles or disk space.

    Skipping the row would hide such a problem.
    """
    return isinstance(error, MemoryError) or getattr(error, "errno", None) in _EXHAUSTED


def _require_packages(error: Exception) -> None:
    """Raises MissingPackage if `error` is an ImportError."""
    if isinstance(error, ImportError):
        remedy = f" Install {error.name.partition('.')[0]}." if error.name else ""
        raise MissingPackage(f"The trainer lacks a package that it needs for this data: {error}{remedy}") from error


@contextmanager
def blaming_the_file(source: MediaSource) -> Iterator[None]:
    """Turns an exception from the enclosed code into a BadRow that names `source`.

    Every exception type is caught, because decoders raise nearly every type on damaged input. Errors that are not the
    file's fault, such as a transient I/O error or a lack of memory, are raised unchanged.

    Raises:
        BadRow: If the file is missing, truncated, too large or undecodable.
        MissingPackage: If the decoder needs a package that is not installed.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and isinstance(source, str) and is_transient(error):
            error.filename = describe(source)
        _require_packages(error)
        if isinstance(error, UnusableRow | Outage | MissingPackage) or is_never_the_rows_fault(error):
            raise
        if is_transient(error):
            raise
        try:
            fault = _bad_row_for(error, source)
        except (IsADirectoryError, PermissionError):
            fault = BadRow(Reason.UNDECODABLE_MEDIA, f"{describe(source)} cannot be read ({error}).", describe(source))
        except FileNotFoundError as vanished:  # the file was deleted while `_bad_row_for` was inspecting it
            fault = _bad_row_for(vanished, source)
        raise fault from error


def _bad_row_for(error: Exception, source: MediaSource) -> BadRow:
    name = describe(source)
    if isinstance(error, FileNotFoundError):
        return MissingMedia(Reason.MISSING_MEDIA, f"{name} does not exist.", name)
    if isinstance(error, DecompressionBombError):
        return BadRow(Reason.TOO_LARGE, f"{name}: {error}", name)
    if isinstance(source, str | bytes) and _lacks_its_end(source):
        size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
        return BadRow(Reason.TRUNCATED_MEDIA, f"{name} is cut off after {size:,} bytes.", name)
    if isinstance(error, UnidentifiedImageError):
        kind = _UNREAD_IMAGES.get(brand_of(source))
        if kind:
            problem = f"is {kind} image, which the installed Pillow cannot read. Convert it to JPEG or PNG."
            return BadRow(Reason.UNDECODABLE_MEDIA, f"{name} {problem}", name)
    return BadRow(Reason.UNDECODABLE_MEDIA, f"{name} cannot be decoded ({error}).", name)


def _lacks_its_end(source: str | bytes) -> bool:
    """Returns whether a JPEG or PNG file lacks its end marker, or a RIFF file is shorter than its header states."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        head, size = file.read(8), file.seek(0, os.SEEK_END)
        file.seek(max(size - _TAIL_BYTES, 0))
        tail = file.read()
    if head.startswith(b"RIFF"):
        return int.from_bytes(head[4:], "little") + len(head) > size
    return any(head.startswith(start) and end not in tail for start, end in _END_MARKERS.items())


def brand_of(source: MediaSource) -> bytes:
    """Returns the brand (the format code) of a file in the MP4 family, such as b"heic", or b"" for any other file."""
    if isinstance(source, str):
        with open(source, "rb") as file:
            source = file.read(12)
    return source[8:12] if isinstance(source, bytes) and source[4:8] == b"ftyp" else b""


@contextmanager
def blaming_the_row(reason: str, media: str | None = None) -> Iterator[None]:
    """Turns an exception of any type from the enclosed host code into a BadRow.

    This does not hide a fault that affects every row, because too many bad rows soon stop the run. Errors that are not
    the row's fault are raised as in `blaming_the_file`.

    Args:
        reason: The reason that the ledger records.
        media: The name of the file at fault, if it is known.
    """
    try:
        yield
    except (UnusableRow, StreamError):
        raise
    except Exception as error:
        _require_packages(error)
        if is_transient(error) or is_never_the_rows_fault(error):
            raise
        origin = traceback.extract_tb(error.__traceback__)[-1]
        what = str(error) or origin.line  # a bare assert has no text
        detail = f"{type(error).__name__} in {Path(origin.filename).name}: {what}"
        raise BadRow(reason, detail[:_LONGEST_DETAIL], media) from error
