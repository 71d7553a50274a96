"""The longest rows of a run, with pictures of what fitting does to them."""

import bisect
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import Image, ImageFilter, ImageStat

from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.media.images import open_image
from vlm_data_plugin.media.video_reader import FrameReader, open_video
from vlm_data_plugin.report.source_stats import ROWS_LISTED, SourceStats, all_rows
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import Sample
from vlm_data_plugin.rows.row_visitor import RowVisitor
from vlm_data_plugin.types import Location, Media, Shape

_SIDE = 220
_CROP_SIDE = 280
_MEDIA_SHOWN = 2
_CHARACTERS_SHOWN = 160


class Figure(NamedTuple):
    caption: str
    png: bytes


class ExampleRow(NamedTuple):
    where: Location
    tokens_before: int
    tokens_after: int
    changes: Sequence[str]
    excerpts: Sequence[str]
    figures: Sequence[Figure]


def longest_rows(dataset: LazyDataset, sources: Sequence[SourceStats], workers: int) -> Iterator[ExampleRow]:
    rows = all_rows(dataset)
    longest = sorted((row for source in sources for row in source.longest), reverse=True)[:ROWS_LISTED]
    for outcome, shown in scan_rows(RowVisitor(rows, _show), [position for _, position in longest], workers):
        if shown:
            yield shown._replace(where=rows.locate(rows.sampler.row_at(0, outcome.position)))


def _show(sample: Sample) -> ExampleRow:
    excerpts = [reveal_placeholders(text) for text in sample.row.texts()[-2:]]
    excerpts = [text[:_CHARACTERS_SHOWN] + "…" * (len(text) > _CHARACTERS_SHOWN) for text in excerpts]
    changes = [*sample.changes, "answer cut short"] if sample.is_answer_cut else sample.changes
    figures = [figure for media in sample.row.media[:_MEDIA_SHOWN] for figure in _figures(media)]
    return ExampleRow(Location("", 0), sample.tokens_before, sample.tokens, changes, excerpts, figures)


def _figures(media: Media) -> list[Figure]:
    """The original and any smaller version to one scale, and then a detail that shows what is left to read."""
    if not (original := media.shape):
        return []
    picture, scale = _first_picture(media).convert("RGB"), min(_SIDE / max(original.width, original.height), 1)

    def thumbnail(label: str, shape: Shape) -> Figure:
        frames = f", {shape.frames:,} frames" if shape.frames > 1 else ""
        small = picture.resize((max(round(shape.width * scale), 1), max(round(shape.height * scale), 1)))
        return _figure(f"{label}: {shape.width} x {shape.height}{frames}", small)

    if not (target := media.target):
        return [thumbnail("Unchanged", original)]
    detail = _busiest_crop(picture.resize((target.width, target.height)))
    caption = f"Pixel for pixel as the model gets it, at {media.scale:.0%} of the trainer's own size"
    return [thumbnail("Before", original), thumbnail("After", target), _figure(caption, detail)]


def _busiest_crop(picture: Image.Image) -> Image.Image:
    """The middle of a page may well be empty."""
    width, height = (min(side, _CROP_SIDE) for side in picture.size)
    corners = itertools.product(*({0, spare // 2, spare} for spare in (picture.width - width, picture.height - height)))
    crops = (picture.crop((left, top, left + width, top + height)) for left, top in sorted(corners))
    return max(crops, key=lambda crop: ImageStat.Stat(crop.convert("L").filter(ImageFilter.FIND_EDGES)).mean[0])


def _figure(caption: str, picture: Image.Image) -> Figure:
    picture.save(file := io.BytesIO(), "PNG")  # JPEG would add a blur of its own
    return Figure(caption, file.getvalue())


def _first_picture(media: Media) -> Image.Image:
    if not media.is_video_file:
        return open_image(media.source if media.kind == "image" else media.source[0])
    with blaming_the_file(media.source), open_video(media.source) as container:
        reader = FrameReader(media.source, container)
        first = bisect.bisect_left(reader.times, media.shape.start if media.shape else 0)
        picture: Image.Image = next(reader.read_all([first]))[1].to_image()
        return picture
