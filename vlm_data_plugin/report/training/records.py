"""Reads the text and the images of a recorded row from its annotation file, as that file is now."""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from PIL import Image

from vlm_data_plugin.config import read_config
from vlm_data_plugin.errors import StreamError, UnusableRow
from vlm_data_plugin.loader.step_record import RecordedFile
from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.media.finding import MediaFinder, fetched, remotes_in
from vlm_data_plugin.media.images import open_image
from vlm_data_plugin.media.video_reader import open_video
from vlm_data_plugin.sources.files import Files
from vlm_data_plugin.sources.folders import is_media, is_readable
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.types import Location, MediaSource

_THUMBNAIL_SIDE = 440
_MOST_IMAGES, _MOST_TEXTS, _MOST_CHARACTERS = 4, 12, 800
_SPEAKER_KEYS = ("role", "from")


class ShownRecord(NamedTuple):
    """What the page shows of a record. If the record cannot be read, `problem` says why."""

    where: Location
    texts: Sequence[tuple[str, str]] = ()  # each text with its column or its speaker
    jpegs: Sequence[bytes] = ()
    problem: str = ""


class RecordReader:
    """Opens each annotation file once. No column has to be known, because the whole record is shown."""

    def __init__(self) -> None:
        config = read_config()
        self._cache = Cache(config.cache_dir, config.cache_bytes)
        self._finder = MediaFinder(self._cache)
        self._open = cache(lambda address: Files([address], self._cache))

    def show(self, file: RecordedFile, row: int, media: int) -> ShownRecord:
        """Returns the texts of a record, and thumbnails if the row trained with any of its `media`."""
        where = Location(file.source, row)
        if not is_readable(file.source):
            return ShownRecord(where, problem="Only the trainer can open this dataset. Use `vlm-stream preview --row`.")
        try:
            source = self._open(file.source)
            if row >= len(source) or file.has_lost_rows(source.place_of(row)):
                return ShownRecord(
                    where, problem="The file has lost rows since this row trained, so the row is not known."
                )
            values, where = list(_values_in(source.read(row), "")), source.locate(row)
        except (StreamError, UnusableRow, OSError) as error:
            return ShownRecord(where, problem=str(error))
        texts = [(name, _shortened(str(value))) for name, value in values if not isinstance(value, bytes)]
        if len(texts) > _MOST_TEXTS:
            left_out = ("…", f"{len(texts) - _MOST_TEXTS} more values")
            texts = [*texts[: _MOST_TEXTS // 2], left_out, *texts[-_MOST_TEXTS // 2 :]]
        found = [self._find(value, [*file.media_roots, source.home(row)]) for _, value in values] if media else []
        # A record may also name the URL from which its local file once came.
        wanted = [each for each in found if each and not remotes_in(each)] or list(filter(None, found))
        jpegs = list(filter(None, map(_thumbnail, wanted[:_MOST_IMAGES])))
        notes = ["No image of this row was found."] * bool(media and not jpegs)
        if source.place_of(row).fingerprint != file.fingerprint:
            notes.append("The file has changed since this row trained. This is the record that it has there now.")
        return ShownRecord(where, texts, jpegs, " ".join(notes))

    def _find(self, value: object, roots: list[str]) -> MediaSource:
        if isinstance(value, str) and (is_media(value.partition("?")[0]) or value.startswith("data:")):
            with contextlib.suppress(UnusableRow, StreamError, OSError):
                return self._finder.find(value, roots)
        return value if isinstance(value, bytes) else None


def _values_in(value: object, name: str) -> Iterator[tuple[str, object]]:
    """Yields each value that is nested in `value`, named by its speaker in a conversation or else by its key."""
    if isinstance(value, Mapping):
        speaker = next((str(value[key]) for key in _SPEAKER_KEYS if key in value), None)
        for key, inner in value.items():
            if key not in (*_SPEAKER_KEYS, "type") and not (key == "path" and value.get("bytes")):
                yield from _values_in(inner, speaker or (name if "type" in value else str(key)))
    elif isinstance(value, list) and not all(isinstance(item, int | float) for item in value):
        for inner in value:
            yield from _values_in(inner, name)
    elif value not in (None, "", []):
        yield name, value


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]} … {text[-half:]}" if len(text) > _MOST_CHARACTERS else text


def _thumbnail(source: MediaSource) -> bytes | None:
    """Returns a JPEG of an image or of the first frame of a video, or None for any other file."""
    try:
        source = fetched(source)
        try:
            image: Image.Image = open_image(source)
        except UnusableRow:
            with blaming_the_file(source), open_video(source) as container:
                image = next(container.decode(video=0)).to_image()
    except (UnusableRow, StreamError, OSError):
        return None
    image, file = image.convert("RGB"), io.BytesIO()
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(file, "JPEG", quality=85)
    return file.getvalue()
