"""Decides which files of a folder hold rows."""

import mimetypes
import os
import re
from collections.abc import Sequence

from vlm_data_plugin.log import announce
from vlm_data_plugin.storage.remote import redact

_READABLE = re.compile(r"\.(?:(?:json|jsonl|ndjson)(?:\.(?:gz|zst|zstd))?|parquet|tar)$", re.IGNORECASE)
_NOT_ROWS = re.compile(r"(\.|~\$).*|(dataset_infos?|dataset_dict)\.json", re.IGNORECASE)
# Sidecars are the metadata files that WebDataset tools write next to their shards.
_SIDECARS = re.compile(r"(_.*|state|sizes|.*_stats)\.json", re.IGNORECASE)
_DOUBTFUL = re.compile(rf"[_~].*|{_SIDECARS.pattern}", re.IGNORECASE)
_NAMES_LISTED = 5


def is_readable(address: str) -> bool:
    """Returns whether the file's extension belongs to a format that the plugin reads directly."""
    return bool(_READABLE.search(redact(address)))


def is_media(address: str) -> bool:
    """Returns whether the file's extension belongs to an image, video or audio format."""
    kind = mimetypes.guess_type(address)[0] or ""
    return kind.startswith(("image/", "video/", "audio/")) or address.lower().endswith((".webp", ".mkv", ".flac"))


def data_files(addresses: Sequence[str]) -> list[str]:
    """Returns the files that hold rows, sorted.

    A tar file next to JSON or parquet files is left out, because it is assumed to hold the media of those files.
    """
    plain = plain_data_files(addresses)
    if plain and _is_tar(plain[0]):
        return plain
    has_tar = any(map(_is_tar, addresses))
    rows = _without(_NOT_ROWS, [address for address in addresses if is_readable(address) and not _is_tar(address)])
    return _without(_SIDECARS, rows) if has_tar else rows


def plain_data_files(addresses: Sequence[str]) -> list[str]:
    """Returns the data files, sorted, leaving out every file whose name suggests a sidecar or a temporary file.

    If a folder has no such data file, the adapters let the host load the folder.
    """
    readable = [address for address in addresses if is_readable(address)]
    files = _without(_DOUBTFUL, _without(_NOT_ROWS, readable))
    annotations = [address for address in files if not _is_tar(address)]
    return annotations if annotations else files


def announce_unused_files(folder: str, addresses: Sequence[str], chosen: Sequence[str]) -> None:
    """Tells the user which files of a folder are not in `chosen`, apart from image, video and audio files.

    Files in a format that could hold rows are listed first.
    """
    rest = [address for address in set(addresses) - set(chosen) if not is_media(address)]
    rest.sort(key=lambda address: (not is_readable(address), address))
    if rest:
        announce(f"In {redact(folder)}, no rows are taken from {listed(rest)}.")


def listed(addresses: Sequence[str]) -> str:
    """Returns the first few file names and the number of remaining files, as text for a message."""
    names = ", ".join(os.path.basename(address) for address in addresses[:_NAMES_LISTED])
    more = len(addresses) - _NAMES_LISTED
    return f"{names} and {more:,} more" if more > 0 else names


def _without(names: re.Pattern[str], addresses: Sequence[str]) -> list[str]:
    return sorted(address for address in addresses if not names.fullmatch(os.path.basename(address)))


def _is_tar(address: str) -> bool:
    return address.lower().endswith(".tar")
