"""Makes a template read a video within the pixel limit that fitting chose, and by the row's `chat_template_kwargs`."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from vlm_data_plugin.errors import BadRow, MissingPackage, Reason
from vlm_data_plugin.hosts.normalising import blank_tensor
from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.versions import Template
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.types import Media, MediaSource, Row, Shape, describe

SEGMENT = ("video_start", "video_end")

# The libraries that templates use to read videos. Each library has one patch for reading and one for resizing.
_LIBRARIES = {
    "qwen_vl_utils": (Patches.FETCH_VIDEO, Patches.QWEN_TRANSFORMS),
    "qwen_omni_utils": (Patches.FETCH_OMNI_VIDEO, Patches.OMNI_TRANSFORMS),
}
# The attributes that limit the number of frames in templates that use neither library.
_FRAME_LIMITS = ("video_segments", "max_num_frames", "num_frames")
_LEAST_PIXELS = 56 * 56  # four tokens


class MarkedPath(str):
    """A video path that also tells `fetch_video` the video's pixel limit, and whether the video is blank.

    The path itself carries these facts, because for generation the trainer encodes a row again long after the plugin
    did.
    """

    path: str  # the original path object; this reference keeps a scratch file from being deleted
    max_pixels: int | None
    is_blank: bool

    def __repr__(self) -> str:
        # The repr is used as a key, and must differ from the key of the same video at full size.
        return f"{self.path!r} within {self.max_pixels} pixels"


def marked(video: MediaSource, media: Media) -> MediaSource:
    """Returns `video` marked for `fetch_video` with the pixel limit of `media`, and with whether `media` is blank.

    A path becomes a `MarkedPath`. For a list of frames, only the limit is stored, in the `info` of the first frame.
    """
    if isinstance(video, list) and media.max_pixels:
        video[0].info["max_pixels"] = media.max_pixels  # ms-swift copies the list, but not the frames
    if not isinstance(video, str) or not (media.max_pixels or media.blank):
        return video
    path = MarkedPath(video)
    path.path, path.max_pixels, path.is_blank = video, media.max_pixels, media.blank
    return path


def obey_pixel_limits() -> None:
    """Patches the video libraries so that they obey the marks that `marked` adds.

    Only imported libraries are patched. ms-swift imports the library that a model needs while loading the processor.
    """
    for name in _LIBRARIES.keys() & sys.modules.keys():
        _patch_library(name)


@cache
def _patch_library(name: str) -> None:
    fetching, resizing = _LIBRARIES[name]
    fetching.wrap(partial(_fetch_as_marked, sys.modules[name].vision_process, resizing))


def _fetch_as_marked(
    library: ModuleType, resizing: Patches, stock: Callable[..., Any], ele: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Calls the library's `fetch_video` with the pixel limit that the video is marked with.

    `ele` is a dictionary with the video and the video's settings. The minimum size is lowered too, so that the library
    does not enlarge the frames again.

    Raises:
        MissingPackage: If no working video reader is installed.
        BadRow: If the installed reader cannot read the video.
    """
    video = ele["video"]
    first = video[0] if isinstance(video, list) and video else None
    most = video.max_pixels if isinstance(video, MarkedPath) else getattr(first, "info", {}).get("max_pixels")
    with ExitStack() as patches:
        if most:
            ele = pixel_settings(ele, most)
            # If a limit is above the library's own limit, the library uses its own limit and logs a warning each time.
            patches.enter_context(assigned(library.logger, "disabled", True))
        if isinstance(video, MarkedPath) and video.is_blank:
            transforms = SimpleNamespace(functional=SimpleNamespace(resize=_resize_blank))
            patches.enter_context(resizing.replaced(transforms))
        try:
            return stock(ele, *args, **kwargs)
        except AttributeError as error:
            if error.name != "read_video":
                raise
            # The library falls back to torchvision, whose recent versions have no `read_video`.
            if library.get_video_reader_backend() == "torchvision":
                raise MissingPackage("ms-swift has no video reader in this environment. Install decord.") from None
            name = describe(getattr(video, "path", video))
            detail = f"{library.get_video_reader_backend()} cannot read {name} ({str(error.__context__)[:200]})."
            raise BadRow(Reason.UNDECODABLE_MEDIA, detail, name) from None


def pixel_settings(settings: Mapping[str, Any], most: int) -> dict[str, Any]:
    """Returns a video's settings for `fetch_video`, with a limit of `most` pixels for each frame."""
    return {
        **settings,
        "max_pixels": min(most, settings.get("max_pixels", most)),
        "min_pixels": min(most, _LEAST_PIXELS),
    }


def _resize_blank(frames: torch.Tensor, size: list[int], **_: Any) -> SimpleNamespace:
    """Returns blank frames of the new size that take no memory, and that stay uint8 when `.float()` is called."""
    resized = blank_tensor(*frames.shape[:2], *size)
    return SimpleNamespace(float=lambda: resized)


def frame_limit_setting(template: Template) -> str | None:
    """Returns the environment variable that limits the frames of a video for this template."""
    own = next((name.upper() for name in _FRAME_LIMITS if hasattr(template, name)), None)
    return own or ("FPS_MAX_FRAMES" if _LIBRARIES.keys() & sys.modules.keys() else None)


@contextmanager
def showing_at_most(template: Template, frames: int) -> Iterator[None]:
    """Limits each video to `frames` frames inside a `with` block, as the variable of `frame_limit_setting` would."""
    with ExitStack() as settings:
        for name in _FRAME_LIMITS:
            if hasattr(template, name):
                settings.enter_context(assigned(template, name, frames))
        for name in _LIBRARIES.keys() & sys.modules.keys():
            settings.enter_context(assigned(sys.modules[name].vision_process, "FPS_MAX_FRAMES", frames))
        yield


def segment_of(shape: Shape, settings: Mapping[str, Any]) -> Shape:
    """Returns the shape of the part of a video between `video_start` and `video_end`.

    If the bounds are invalid, the function returns `shape` unchanged and leaves the error for the template to report.
    """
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
    """Returns the `chat_template_kwargs` for a row, without the settings that do not apply to a blank video.

    A blank video already has the length of the segment, so `video_start` and `video_end` are removed. `nframes` is
    removed too if the blank videos have only two frames.
    """
    blanks = [video.shape.frames for video in row.media if video.is_video_file and video.blank and video.shape]
    if not blanks:
        return dict(row.media_settings)
    settings = {name: value for name, value in row.media_settings.items() if name not in SEGMENT}
    if max(blanks) == 2:
        settings.pop("nframes", None)
    return settings


@contextmanager
def explaining_missing_frames(row: Row) -> Iterator[None]:
    """Replaces the template's error with a clear BadRow if `nframes` is more than a video's number of frames.

    In that case the template's reader tries another library, and reports that library's unrelated error.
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
                detail = f"nframes is {wanted}, but {name} has only {video.shape.frames} frames to show. Lower nframes."
                raise BadRow(Reason.REJECTED_BY_TEMPLATE, detail, name) from error
        raise
