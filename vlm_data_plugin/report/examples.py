"""Makes examples of the longest rows of a run for the HTML page.

An example has excerpts of the row's text, and images that show what fitting does to its media. Workers make them.
"""

import bisect
import io
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageFilter, ImageStat

from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.loader.scanner import scan_rows
from vlm_data_plugin.loader.work import RowVisitor
from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.media.images import open_image
from vlm_data_plugin.media.video_reader import FrameReader, open_video
from vlm_data_plugin.report.source_stats import ROWS_LISTED, SourceStats, all_rows
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.row_loader import Sample
from vlm_data_plugin.types import Location, Media, Shape

_THUMBNAIL_SIDE = 220
_CROP_SIDE = 280
_MEDIA_SHOWN = 2
_FEWEST_EXAMPLES = 2  # per source
_CHARACTERS_SHOWN = 160


class Figure(NamedTuple):
    """A small image, ready to be embedded in the page."""

    caption: str
    png: bytes


class ExampleRow(NamedTuple):
    """Everything that the page shows of one row. It is small, and holds no decoded pixels."""

    tokens_before: int
    tokens_after: int
    changes: Sequence[str]  # empty for a row that is kept whole
    excerpts: Sequence[str]  # the start of the first question and of the first answer
    figures: Sequence[Figure]


class Examples(NamedTuple):
    """The rows that the page shows of one source, with the longest row first."""

    source: str
    rows: list[tuple[Location, ExampleRow]]


def make_example(sample: Sample) -> ExampleRow:
    """Returns the excerpts and figures that the page shows of a loaded row. This runs in a worker."""
    excerpts = [_excerpt(text) for text in sample.row.texts()[sample.row.turns()[0].start :][:2]]
    figures = [figure for media in sample.row.media[:_MEDIA_SHOWN] for figure in _figures(media)]
    return ExampleRow(sample.tokens_before, sample.tokens, sample.changes, excerpts, figures)


def _excerpt(text: str) -> str:
    text = reveal_placeholders(text)
    return f"{text[:_CHARACTERS_SHOWN]}…" if len(text) > _CHARACTERS_SHOWN else text


def _figures(media: Media) -> list[Figure]:
    """Returns thumbnails of an image or video before and after fitting, both at the same scale.

    If the media was resized, a crop at the model's resolution follows, which shows what is still legible.
    """
    original, target = media.shape, media.target
    if not original:
        return []
    image = _first_frame(media).convert("RGB")
    scale = min(_THUMBNAIL_SIDE / max(original.width, original.height), 1)

    def thumbnail(label: str, shape: Shape) -> Figure:
        frames = f", {shape.frames:,} frames" if shape.frames > 1 else ""
        width = max(round(shape.width * scale), 1)
        height = max(round(shape.height * scale), 1)
        return _figure(f"{label}: {shape.width} x {shape.height}{frames}", image.resize((width, height)))

    if not target:
        return [thumbnail("Unchanged", original)]
    detail = _most_detailed_crop(image.resize((target.width, target.height)))
    caption = f"A crop at the resolution that the model gets, which is {media.scale:.0%} of the size without fitting"
    return [thumbnail("Before", original), thumbnail("After", target), _figure(caption, detail)]


def _most_detailed_crop(image: Image.Image) -> Image.Image:
    """Returns the crop with the most edges from a 3 x 3 grid, because the middle of a document may be empty."""
    width, height = min(image.width, _CROP_SIDE), min(image.height, _CROP_SIDE)

    def offsets(spare: int) -> list[int]:
        return sorted({0, spare // 2, spare})

    crops = (
        image.crop((left, top, left + width, top + height))
        for left in offsets(image.width - width)
        for top in offsets(image.height - height)
    )
    return max(crops, key=_edge_strength)


def _edge_strength(image: Image.Image) -> float:
    edges = image.convert("L").filter(ImageFilter.FIND_EDGES)
    return ImageStat.Stat(edges).mean[0]


def _figure(caption: str, image: Image.Image) -> Figure:
    file = io.BytesIO()
    image.save(file, "PNG")  # JPEG compression would add more blur
    return Figure(caption, file.getvalue())


def _first_frame(media: Media) -> Image.Image:
    """Returns the image, or for a video the first frame of the segment that the row asks for."""
    if not media.is_video_file:
        return open_image(media.source if media.kind == "image" else media.source[0])
    with blaming_the_file(media.source), open_video(media.source) as container:
        reader = FrameReader(media.source, container)
        first = bisect.bisect_left(reader.times, media.shape.start if media.shape else 0)
        _, frame = next(reader.read_all([first]))
        image: Image.Image = frame.to_image()
        return image


def longest_rows(
    dataset: LazyDataset, sources: Sequence[SourceStats], all_sources: int, workers: int
) -> list[Examples]:
    """Returns the longest rows of each source of one split. A row that fails when it is decoded is left out.

    Args:
        dataset: The rows of the split.
        sources: What `check` found in each source of the split.
        all_sources: The number of sources in all splits. With more sources, each source gets fewer examples.
        workers: The maximum number of workers that load the rows.
    """
    rows, count = all_rows(dataset), max(ROWS_LISTED // all_sources, _FEWEST_EXAMPLES)
    positions = [position for source in sources for _, position in sorted(source.longest, reverse=True)[:count]]
    examples = [Examples(f"{source.name} ({source.split})", []) for source in sources]
    for outcome, example in scan_rows(RowVisitor(rows, make_example), positions, workers):
        if example:
            row = rows.sampler.row_at(0, outcome.position)
            examples[row.component].rows.append((rows.locate(row), example))
    return examples
