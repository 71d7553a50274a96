"""Reads a WebDataset shard. Each record is a `.json` member, and the members with the same stem are its media."""

import mimetypes
import posixpath
from collections.abc import Sequence

import xxhash

from vlm_data_plugin.errors import BadRow, Reason
from vlm_data_plugin.hashing import RecordHash
from vlm_data_plugin.log import logger
from vlm_data_plugin.sources.json_file import MOST_RECORD_BYTES, parse_record
from vlm_data_plugin.storage.archive import Archive, Shard
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.stored_file import StoredFile
from vlm_data_plugin.types import KINDS, Location, Record

_KIND_BY_EXTENSION = {".webp": "image", ".mkv": "video", ".flac": "audio"}  # missing from some MIME tables


class TarShard:
    """A source for the samples of one tar file.

    The media columns of a record hold member names, and `home` returns the tar file that contains those members.
    """

    def __init__(self, place: StoredFile, cache: Cache) -> None:
        self._archive = Archive(place, cache)
        self._rows = int(self._archive.query("SELECT COALESCE(MAX(sample), -1) + 1 FROM members")[0][0])
        self.fingerprint = xxhash.xxh3_128_hexdigest(repr([self._archive.totals[:4]]).encode())
        logger.debug("Reading the %d samples of %s through its index.", self._rows, place.name)

    def __len__(self) -> int:
        return self._rows

    def read(self, row: int) -> Record:
        found = self._archive.query("SELECT name FROM members WHERE sample = ? ORDER BY start", row)
        names = [name for (name,) in found]
        annotations = [name for name in names if name.lower().endswith(".json")]
        if not annotations:
            raise BadRow(Reason.MALFORMED_RECORD, f"the sample has no .json member, only {', '.join(names)}.")
        record = parse_record(self._archive.read(annotations[0], MOST_RECORD_BYTES))
        _link_media(record, names)
        return record

    def locate(self, row: int) -> Location:
        return Location(self._archive.place.name, row)

    def home(self, row: int) -> str:
        shard = Shard(self._archive.place.base)
        shard.archive = self._archive
        return shard

    def record_hashes(self, rows: Sequence[int], with_media: bool) -> list[RecordHash | None]:
        """Returns the hash of each record from the index, or None for a sample that has no hashed .json member."""
        samples = ",".join(map(str, rows))
        found = self._archive.query(
            f"SELECT sample, SUM(hash), MIN(text_hash) FROM members WHERE sample IN ({samples}) "
            "AND (? OR text_hash IS NOT NULL) GROUP BY sample",
            with_media,
        )
        hashes = {sample: RecordHash(whole, text) for sample, whole, text in found if text is not None}
        return list(map(hashes.get, rows))


def _link_media(record: Record, names: list[str]) -> None:
    """Replaces the names in the record's media columns with full member names.

    If the record lists no media of a kind, such as images, the record gets all of the sample's members of that kind.
    """
    # A record may name its media in full, or by the part after the first dot: `0.jpg` for `00017.0.jpg`.
    members = {posixpath.basename(name).partition(".")[2]: name for name in names}
    members |= {posixpath.basename(name): name for name in names}
    for kind in KINDS:
        column = kind if kind in record else f"{kind}s"
        listed = record.get(column)
        if not listed:
            listed = [name for name in names if _kind_of(name) == kind]
        elif not isinstance(listed, list):
            listed = [listed]
        if listed:
            record[column] = [members.get(item, item) if isinstance(item, str) else item for item in listed]


def _kind_of(name: str) -> str:
    extension = posixpath.splitext(name)[1].lower()
    if extension in _KIND_BY_EXTENSION:
        return _KIND_BY_EXTENSION[extension]
    mime_type, _ = mimetypes.guess_type(name)
    return mime_type.partition("/")[0] if mime_type else ""
