"""A row's own settings for its videos (`chat_template_kwargs`), kept true when the template gets a thinned copy."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from vlm_data_plugin.hosts.api import BadRow, Reason, Row, Shape, assigned, describe, is_copied
from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.versions import Template

if TYPE_CHECKING:
    from swift.template import StdTemplateInputs

SEGMENT = ("video_start", "video_end")

_COPIES = "vlm_stream_copies"  # kept among the settings, since generation encodes a row again long after we did
_TICKS_PER_SECOND = 1000


def segment_of(shape: Shape, settings: Mapping[str, Any]) -> Shape:
    """The frames between `video_start` and `video_end`. Wrong bounds are left for the template to report."""
    start, end = (settings.get(name) for name in SEGMENT)
    if not shape.seconds or not all(isinstance(time, int | float | None) for time in (start, end)):
        return shape
    rate = (shape.frames - 1) / shape.seconds
    slack = 1e-6  # so that rounding loses no frame that lies on a bound
    first = max(math.ceil((start or 0) * rate - slack), 0)
    last = shape.frames - 1 if end is None else math.floor(min(end * rate + slack, shape.frames - 1))
    if first >= last:
        return shape
    return shape._replace(frames=last - first + 1, seconds=(last - first) / rate, start=first / rate)


def settings_of(row: Row) -> dict[str, Any]:
    """The row's settings, with the frame count and the start of each video that is a thinned copy."""
    settings, videos = dict(row.media_settings), row.of_kind("video")
    copies = [
        [video.target.frames, video.target.start] if video.target and is_copied(video) else None for video in videos
    ]
    if any(copies) and settings.keys() & {"nframes", *SEGMENT}:
        settings[_COPIES] = copies
    return settings


@contextmanager
def naming_missing_frames(row: Row) -> Iterator[None]:
    """Raises BadRow in place of the template's error, if `nframes` is more than a video has.

    The template's reader meets that by trying another library, and reports whatever that one raises.
    """
    try:
        yield
    except Exception as error:
        wanted = row.media_settings.get("nframes", 0)
        if not isinstance(wanted, int):
            raise
        for video in row.of_kind("video"):
            if video.is_video_file and video.shape and round(wanted / 2) * 2 > video.shape.frames:
                name = describe(video.source)
                detail = f"nframes is {wanted}, but {name} has only {video.shape.frames} frames to show. Lower it."
                raise BadRow(Reason.REJECTED_BY_TEMPLATE, detail, name) from error
        raise


@cache
def follow_copies(template_class: type[Template]) -> None:
    """Has such templates obey what `settings_of` says about copies. Each class is patched once."""
    Patches.REPLACE_TAG.wrap(_replace_tag, on=template_class)


def _replace_tag(
    stock: Callable[..., Any], template: Template, media_type: str, index: int, inputs: "StdTemplateInputs"
) -> Any:
    """A copy is already the segment, and may have fewer frames than the row asks for."""
    settings = dict(getattr(inputs, "chat_template_kwargs", None) or {})
    copies = settings.pop(_COPIES, None)
    if media_type != "video" or not copies or not copies[index]:
        return stock(template, media_type, index, inputs)
    frames, start = copies[index]
    settings = {name: value for name, value in settings.items() if name not in SEGMENT}
    if "nframes" in settings:
        settings["nframes"] = min(settings["nframes"], frames - frames % 2)
    with assigned(inputs, "chat_template_kwargs", settings):
        tokens = stock(template, media_type, index, inputs)
    metadata = inputs.mm_processor_kwargs.get("video_metadata", [None])[-1]
    # All readers but torchvision's count timestamps from the start of the file, and not of the segment.
    if start and metadata and metadata.get("video_backend") != "torchvision":
        times = (start + int(number) / metadata["fps"] for number in metadata["frames_indices"])
        metadata.update(frames_indices=[round(time * _TICKS_PER_SECOND) for time in times], fps=_TICKS_PER_SECOND)
    return tokens
