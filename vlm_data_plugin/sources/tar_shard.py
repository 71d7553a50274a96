"""A WebDataset shard: each record is a `.json` member, and the members that share its name are its media."""

import mimetypes
import posixpath

import xxhash

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.sources.json_file import parse_record
from vlm_data_plugin.storage.archive import Archive
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.stored_file import StoredFile
from vlm_data_plugin.types import Location, Record

_KINDS = {".webp": "image", ".mkv": "video", ".flac": "audio"}  # not every system's table has these


class TarShard:
    def __init__(self, place: StoredFile, cache: Cache) -> None:
        self._archive = Archive(place, cache)
        self._cache = cache
        self._rows = int(self._archive.query("SELECT COALESCE(MAX(sample), -1) + 1 FROM members")[0][0])
        self.fingerprint = _digest(self._archive)

    def __len__(self) -> int:
        return self._rows

    def read(self, row: int) -> Record:
        if (place := self._archive.place.now()) != self._archive.place:
            if _digest(archive := Archive(place, self._cache)) != self.fingerprint:
                raise place.changed("was rewritten")
            self._archive = archive
        names = [
            name for (name,) in self._archive.query("SELECT name FROM members WHERE sample = ? ORDER BY start", row)
        ]
        if not (annotation := next((name for name in names if name.lower().endswith(".json")), None)):
            raise BadRow(Reason.MALFORMED_RECORD, f"the sample has no .json member, only {', '.join(names)}.")
        record = parse_record(self._archive.read(annotation))
        # A record may name its media in full, or by what follows the key: `0.jpg` for `00017.0.jpg`.
        members = {posixpath.basename(name).partition(".")[2]: name for name in names}
        members |= {posixpath.basename(name): name for name in names}
        for kind in "image", "video", "audio":
            column = kind if kind in record else f"{kind}s"
            listed = record.get(column) or [name for name in names if _kind_of(name) == kind]
            if listed := listed if isinstance(listed, list) else [listed]:
                record[column] = [members.get(item, item) if isinstance(item, str) else item for item in listed]
        return record

    def locate(self, row: int) -> Location:
        return Location(self._archive.place.name, row)

    def home(self, row: int) -> str:
        return self._archive.place.base


def _kind_of(name: str) -> str:
    return _KINDS.get(posixpath.splitext(name)[1].lower()) or (mimetypes.guess_type(name)[0] or "").partition("/")[0]


def _digest(archive: Archive) -> str:
    """Of the number, places and header checksums of the members."""
    totals = archive.query("SELECT COUNT(*), TOTAL(start), TOTAL(size), TOTAL(crc * (1 + sample % 1009)) FROM members")
    return xxhash.xxh3_128_hexdigest(repr(totals).encode())
