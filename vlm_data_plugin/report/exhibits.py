"""The longest rows of a run, with pictures of what fitting does to them."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import Image

from vlm_data_plugin.fit.placeholders import reveal
from vlm_data_plugin.media.faults import decoding
from vlm_data_plugin.media.frames import FrameReader, open_clip
from vlm_data_plugin.media.images import open_image
from vlm_data_plugin.media.item import Media, Shape
from vlm_data_plugin.pipeline.dataset import LazyDataset
from vlm_data_plugin.pipeline.sample import Sample
from vlm_data_plugin.pipeline.survey import Surveyor
from vlm_data_plugin.report.census import ROWS_LISTED, Census, all_rows
from vlm_data_plugin.sources.base import Location

_SIDE = 220
_MEDIA_SHOWN = 2
_CHARACTERS_SHOWN = 160


class Thumbnail(NamedTuple):
    shape: Shape
    jpeg: bytes


class Exhibit(NamedTuple):
    where: Location
    tokens_before: int
    tokens_after: int
    changes: Sequence[str]
    excerpts: Sequence[str]
    pictures: Sequence[Sequence[Thumbnail]]  # for each medium, the original and any smaller version, to one scale


def longest_rows(dataset: LazyDataset, sources: Sequence[Census], workers: int) -> Iterator[Exhibit]:
    rows = all_rows(dataset)
    longest = sorted((row for source in sources for row in source.longest), reverse=True)[:ROWS_LISTED]
    for outcome, shown in Surveyor(rows, rows.load, _show).findings([position for _, position in longest], workers):
        if shown:
            yield shown._replace(where=rows.locate(rows.schedule.row_at(0, outcome.position)))


def _show(sample: Sample) -> Exhibit:
    excerpts = [reveal(text) for text in sample.row.texts()[-2:]]
    excerpts = [text[:_CHARACTERS_SHOWN] + "…" * (len(text) > _CHARACTERS_SHOWN) for text in excerpts]
    pictures = [_thumbnails(media, media.shape) for media in sample.row.media[:_MEDIA_SHOWN] if media.shape]
    return Exhibit(Location("", 0), sample.tokens_before, sample.tokens, sample.changes, excerpts, pictures)


def _thumbnails(media: Media, original: Shape) -> list[Thumbnail]:
    picture, scale = _first_picture(media).convert("RGB"), min(_SIDE / max(original.width, original.height), 1)
    thumbnails = []
    for shape in filter(None, [original, media.target]):
        size = max(round(shape.width * scale), 1), max(round(shape.height * scale), 1)
        picture.resize(size, Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=85)
        thumbnails.append(Thumbnail(shape, file.getvalue()))
    return thumbnails


def _first_picture(media: Media) -> Image.Image:
    if media.kind == "image" or isinstance(media.source, list):
        return open_image(media.source if media.kind == "image" else media.source[0])
    with decoding(media.source), open_clip(media.source) as container:
        picture: Image.Image = next(FrameReader(media.source, container).read_all([0]))[1].to_image()
        return picture
