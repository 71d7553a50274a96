"""How a template reads a video: within the pixel limit that fitting chose, and by the row's `chat_template_kwargs`."""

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

# The libraries that templates read videos with, each with the patches for its reading and for its resizing.
_LIBRARIES = {
    "qwen_vl_utils": (Patches.FETCH_VIDEO, Patches.QWEN_TRANSFORMS),
    "qwen_omni_utils": (Patches.FETCH_OMNI_VIDEO, Patches.OMNI_TRANSFORMS),
}
_FRAME_LIMITS = ("video_segments", "max_num_frames", "num_frames")  # attributes of the templates that use neither
_LEAST_PIXELS = 56 * 56  # four tokens


class MarkedPath(str):
    """The path of a video that `fetch_video` has to read in a special way.

    The marks travel with the video, since generation encodes a row again long after we did.
    """

    path: str  # keeps a scratch file alive
    max_pixels: int | None
    is_blank: bool

    def __repr__(self) -> str:
        return f"{self.path!r} within {self.max_pixels} pixels"  # so that it differs as a key from the whole video


def marked(video: MediaSource, media: Media) -> MediaSource:
    """Returns a path or a list of frames that tells `fetch_video` the pixel limit of `media`, and if it is a blank."""
    if isinstance(video, list) and media.max_pixels:
        video[0].info["max_pixels"] = media.max_pixels  # the host makes new lists, but keeps the frames
    if not isinstance(video, str) or not (media.max_pixels or media.blank):
        return video
    path = MarkedPath(video)
    path.path, path.max_pixels, path.is_blank = video, media.max_pixels, media.blank
    return path


def obey_pixel_limits() -> None:
    """Patches the libraries that templates read videos with. The host has imported them with the processor."""
    for name in _LIBRARIES.keys() & sys.modules.keys():
        _patch_library(name)


@cache
def _patch_library(name: str) -> None:
    fetching, resizing = _LIBRARIES[name]
    fetching.wrap(partial(_fetch_as_marked, sys.modules[name].vision_process, resizing))


def _fetch_as_marked(
    library: ModuleType, resizing: Patches, stock: Callable[..., Any], ele: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """`ele` is the video with its settings. The library's minimum must not enlarge the frames again."""
    video = ele["video"]
    first = video[0] if isinstance(video, list) and video else None
    most = video.max_pixels if isinstance(video, MarkedPath) else getattr(first, "info", {}).get("max_pixels")
    with ExitStack() as patches:
        if most:
            ele = ele | {"max_pixels": min(most, ele.get("max_pixels", most)), "min_pixels": min(most, _LEAST_PIXELS)}
            # The library warns of each limit that is above its own, and keeps its own.
            patches.enter_context(assigned(library.logger, "disabled", True))
        if isinstance(video, MarkedPath) and video.is_blank:
            transforms = SimpleNamespace(functional=SimpleNamespace(resize=_resize_blank))
            patches.enter_context(resizing.replaced(transforms))
        try:
            return stock(ele, *args, **kwargs)
        except AttributeError as error:
            if error.name != "read_video":
                raise
            # The library's last resort is torchvision, which no longer reads videos.
            if library.get_video_reader_backend() == "torchvision":
                raise MissingPackage("ms-swift has no video reader here. Install decord.") from None
            name = describe(getattr(video, "path", video))
            detail = f"{library.get_video_reader_backend()} cannot read {name} ({str(error.__context__)[:200]})."
            raise BadRow(Reason.UNDECODABLE_MEDIA, detail, name) from None


def _resize_blank(frames: torch.Tensor, size: list[int], **_: Any) -> SimpleNamespace:
    """Gives frames of the new size that take no memory, and that stay bytes when the library asks for floats."""
    resized = blank_tensor(*frames.shape[:2], *size)
    return SimpleNamespace(float=lambda: resized)


def frame_limit_setting(template: Template) -> str | None:
    """Returns the environment variable that limits the frames of a video for this template."""
    own = next((name.upper() for name in _FRAME_LIMITS if hasattr(template, name)), None)
    return own or ("FPS_MAX_FRAMES" if _LIBRARIES.keys() & sys.modules.keys() else None)


@contextmanager
def showing_at_most(template: Template, frames: int) -> Iterator[None]:
    """Has the effect of giving the variable of `frame_limit_setting` this value."""
    with ExitStack() as settings:
        for name in _FRAME_LIMITS:
            if hasattr(template, name):
                settings.enter_context(assigned(template, name, frames))
        for name in _LIBRARIES.keys() & sys.modules.keys():
            settings.enter_context(assigned(sys.modules[name].vision_process, "FPS_MAX_FRAMES", frames))
        yield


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
    """Returns the row's settings. A blank video is already the segment, and may be a pair of frames."""
    blanks = [video.shape.frames for video in row.media if video.is_video_file and video.blank and video.shape]
    if not blanks:
        return dict(row.media_settings)
    settings = {name: value for name, value in row.media_settings.items() if name not in SEGMENT}
    if max(blanks) == 2:
        settings.pop("nframes", None)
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
