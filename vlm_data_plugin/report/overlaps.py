"""Finds exact duplicates, and validation rows that share a media file with a training row."""

import json
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image

from vlm_data_plugin.types import MediaSource, Row


class RowIdentity(NamedTuple):
    """Hashes of a row as it is read, before any transform. A file counts by its path, other media by its bytes."""

    whole: int
    media: Sequence[int]

    @classmethod
    def of(cls, row: Row) -> "RowIdentity":
        """Returns the hashes of a row. No media file is read."""
        sources = [media.source for media in row.all_media()]
        media = [_hash_of(each) for source in sources for each in (source if isinstance(source, list) else [source])]
        text = json.dumps([_content_of(row), media], default=repr, skipkeys=True)
        return cls(xxhash.xxh3_64_intdigest(text.encode()), media)


@dataclass
class Identities:
    """The hashes of the usable rows of one source, at 12 bytes for each row and 8 for each media file."""

    rows: "array[int]" = field(default_factory=lambda: array("Q"))
    media: "array[int]" = field(default_factory=lambda: array("Q"))
    media_counts: "array[int]" = field(default_factory=lambda: array("I"))

    def append(self, identity: RowIdentity) -> None:
        """Adds one row."""
        self.rows.append(identity.whole)
        self.media.extend(identity.media)
        self.media_counts.append(len(identity.media))

    def extend(self, other: "Identities") -> None:
        """Adds the rows of `other`."""
        self.rows.extend(other.rows)
        self.media.extend(other.media)
        self.media_counts.extend(other.media_counts)


def count_duplicates(sources: Sequence[Identities]) -> list[int]:
    """Returns how many rows of each source are the same as an earlier row, of that source or of an earlier source."""
    hashes = np.concatenate([np.asarray(source.rows, np.uint64) for source in sources])
    owners = np.repeat(np.arange(len(sources)), [len(source.rows) for source in sources])
    firsts = np.bincount(owners[np.unique(hashes, return_index=True)[1]], minlength=len(sources))
    return [len(source.rows) - int(count) for source, count in zip(sources, firsts, strict=True)]


def count_rows_sharing_media(source: Identities, training: Sequence[Identities]) -> int:
    """Returns how many rows of `source` have a media file that a row of `training` has too."""
    media, is_shared = np.asarray(source.media, np.uint64), np.zeros(len(source.media), bool)
    for other in training:
        is_shared |= np.isin(media, np.asarray(other.media, np.uint64))
    return len(np.unique(np.repeat(np.arange(len(source.rows)), np.asarray(source.media_counts, np.int64))[is_shared]))


def _content_of(row: Row) -> list[Any]:
    fields = {name: value for name, value in row.fields.items() if name != "dataset"}  # ms-swift adds that field
    others = {name: _content_of(other) for name, other in row.others.items()}
    return [row.messages, row.replies, row.marks, row.media_settings, fields, others]


def _hash_of(source: MediaSource) -> int:
    if isinstance(source, str):
        content = os.fsencode(os.path.realpath(source))  # the path of a download is derived from its URL
    elif isinstance(source, Image.Image | np.ndarray):
        content = source.tobytes()
    else:
        content = source if isinstance(source, bytes) else repr(source).encode()
    return xxhash.xxh3_64_intdigest(content)
