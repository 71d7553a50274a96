"""Which of a folder's files hold rows."""

import mimetypes
import os
import re
from collections.abc import Sequence

from vlm_data_plugin.log import announce
from vlm_data_plugin.storage.remote import redact

_READABLE = re.compile(r"\.(?:(?:json|jsonl|ndjson)(?:\.(?:gz|zst|zstd))?|parquet|tar)$", re.IGNORECASE)
_NOT_ROWS = re.compile(r"(\.|~\$).*|(dataset_infos?|dataset_dict)\.json", re.IGNORECASE)
# What WebDataset tools write next to their shards.
_SIDECARS = re.compile(r"(_.*|state|sizes|.*_stats)\.json", re.IGNORECASE)
_DOUBTFUL = re.compile(rf"[_~].*|{_SIDECARS.pattern}", re.IGNORECASE)
_NAMES_LISTED = 5


def is_readable(address: str) -> bool:
    """Whether its extension is that of a format which can be read in place."""
    return bool(_READABLE.search(redact(address)))


def is_media(address: str) -> bool:
    kind = mimetypes.guess_type(address)[0] or ""
    return kind.startswith(("image/", "video/", "audio/")) or address.lower().endswith((".webp", ".mkv", ".flac"))


def data_files(addresses: Sequence[str]) -> list[str]:
    """Those that hold rows, sorted. Next to JSON or parquet, a tar file holds their media."""
    plain = plain_data_files(addresses)
    if plain and _is_tar(plain[0]):
        return plain
    has_tar = any(map(_is_tar, addresses))
    rows = _without(_NOT_ROWS, [address for address in addresses if is_readable(address) and not _is_tar(address)])
    return _without(_SIDECARS, rows) if has_tar else rows


def plain_data_files(addresses: Sequence[str]) -> list[str]:
    """Returns the data files whose names cannot be those of sidecars. A folder with none is left to the host."""
    readable = [address for address in addresses if is_readable(address)]
    files = _without(_DOUBTFUL, _without(_NOT_ROWS, readable))
    annotations = [address for address in files if not _is_tar(address)]
    return annotations if annotations else files


def announce_unused_files(folder: str, addresses: Sequence[str], chosen: Sequence[str]) -> None:
    """Tells the user which files were left out, media aside. Those that might have held rows come first."""
    rest = [address for address in set(addresses) - set(chosen) if not is_media(address)]
    rest.sort(key=lambda address: (not is_readable(address), address))
    if rest:
        announce(f"In {redact(folder)}, no rows are taken from {listed(rest)}.")


def listed(addresses: Sequence[str]) -> str:
    """The first few file names, for a message."""
    names = ", ".join(os.path.basename(address) for address in addresses[:_NAMES_LISTED])
    more = len(addresses) - _NAMES_LISTED
    return f"{names} and {more:,} more" if more > 0 else names


def _without(names: re.Pattern[str], addresses: Sequence[str]) -> list[str]:
    return sorted(address for address in addresses if not names.fullmatch(os.path.basename(address)))


def _is_tar(address: str) -> bool:
    return address.lower().endswith(".tar")
