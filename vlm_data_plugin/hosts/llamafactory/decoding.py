"""Makes LLaMA-Factory decode each media file only once.

The multimodal plugin opens every file twice: to count its tokens, and again to collate it. Here each file is prepared
(decoded and resized) once by the multimodal plugin's own code, and a subclass passes prepared media through unchanged.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from llamafactory.data.mm_plugin import BasePlugin
from PIL import Image
from transformers import ProcessorMixin

from vlm_data_plugin.config import MediaLimits
from vlm_data_plugin.hosts.llamafactory.patches import Patches
from vlm_data_plugin.hosts.llamafactory.video_loop import (
    Prepared,
    choose_by_true_header,
    decoding_chosen_frames,
    plan_frames,
)
from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.media.frame_cache import NO_FRAME_CACHE, FrameCache
from vlm_data_plugin.media.images import render_image
from vlm_data_plugin.media.lazy_image import LazyImage
from vlm_data_plugin.media.render import as_path, render_video
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.types import KINDS, Decoding, Kind, Media, MediaSource

_PREPARED = "_vlm_stream_prepared"  # an attribute that marks images which the multimodal plugin has already resized
# Maps each field of `MediaLimits` to the name of the processor's attribute for that limit.
LIMITS = {name: name for name in MediaLimits._fields} | {"video_max_frames": "video_maxlen"}


class VideoPath(str):
    """The path of a video, which also stores the frames once they are decoded.

    It is a string because some multimodal plugins count tokens from the file's header, and need a path to do so.
    """

    path: str  # the original string; a temporary file is deleted when its path object is released
    how: Decoding | None
    max_pixels: int | None  # the pixel limit for each frame, if fitting has lowered the run's limit
    cache: FrameCache
    source: MediaSource  # identifies the video in the frame cache
    frames: Prepared | None = None

    @classmethod
    def at(cls, path: str, media: Media, how: Decoding | None, cache: FrameCache) -> "VideoPath":
        """Returns a `VideoPath` for `media`, whose file is at `path`. Nothing is decoded yet."""
        video = cls(path)
        video.path, video.how, video.max_pixels, video.cache = path, how, media.max_pixels, cache
        video.source = path if media.blank else media.source
        return video

    def prepare(self, plugin: BasePlugin, run_loop: Callable[[], Prepared]) -> Prepared:
        """Returns the result of `run_loop`, the multimodal plugin's video loop, for this video.

        If faster decoding is allowed, the frames are planned first, so that they can come from the frame cache.
        Otherwise, or if that fails, the loop runs on real frames.
        """
        if self.how in ("exact", "fast"):
            with ExitStack() as opened:
                prepared: Prepared | None = self.cache.run_plan(
                    self.source, lambda: plan_frames(plugin, run_loop, self.path, opened)
                )
            if prepared:
                return prepared
        with decoding_chosen_frames(plugin, self.path, self.how):
            return run_loop()


class FrameList(list[Image.Image]):
    """A video that is a list of images. It also stores the frames as they were resized under its dataset's limits."""

    path = "a list of frames"
    frames: Prepared | None = None

    def __init__(self, frames: list[Image.Image], max_pixels: int | None) -> None:
        super().__init__(frames)
        self.max_pixels = max_pixels

    def prepare(self, plugin: BasePlugin, run_loop: Callable[[], Prepared]) -> Prepared:
        """Returns the result of `run_loop`, the multimodal plugin's video loop, for these frames."""
        return run_loop()


class _DecodesOnce:
    """A mixin for the multimodal plugin that passes prepared images through, and prepares each video only once."""

    def _regularize_images(self, images: list[MediaSource], **settings: Any) -> dict[str, list[MediaSource]]:
        stock = super()._regularize_images  # type: ignore[misc]
        prepared = [image if hasattr(image, _PREPARED) else stock([image], **settings)["images"][0] for image in images]
        return {"images": prepared}

    def _regularize_videos(self, videos: list[MediaSource], **settings: Any) -> Any:
        stock = super()._regularize_videos  # type: ignore[misc]
        if not videos or not all(isinstance(video, VideoPath | FrameList) for video in videos):
            return stock(videos, **settings)
        for video in videos:
            if not video.frames:
                with blaming_the_file(video.path):
                    video.frames = video.prepare(self, partial(stock, [video], **_lowered_for(video, settings)))
        # Each key, such as `videos` or `durations`, has a list with an item for each video.
        return {key: [copy.copy(value) for video in videos for value in video.frames[key]] for key in videos[0].frames}

    def _get_mm_inputs(
        self,
        images: list[MediaSource],
        videos: list[MediaSource],
        audios: list[MediaSource],
        processor: ProcessorMixin,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Runs the processor on the media, with a separate call for each video if any video needs a lower minimum.

        The video processor applies one minimum number of pixels to all the videos of a call.
        """
        stock = super()._get_mm_inputs  # type: ignore[misc]
        if not any(_lowered_minimum(video, processor) for video in videos):
            return stock(images, videos, audios, processor, *args, **kwargs)
        parts = [stock(images, [], audios, processor, *args, **kwargs)]
        for video in videos:
            with _within_limits_of(video, processor):
                parts.append(stock([], [video], [], processor, *args, **kwargs))
        return _joined(parts)

    def _get_qwen_video_grid_metadata(self, videos: list[MediaSource], processor: ProcessorMixin) -> Any:
        """Computes the video grids from the headers, under each video's own pixel limits, so as to match decoding."""
        stock = super()._get_qwen_video_grid_metadata  # type: ignore[misc]
        if not any(getattr(video, "max_pixels", None) for video in videos):
            return stock(videos, processor)
        parts = []
        for video in videos:
            with _within_limits_of(video, processor):
                parts.append(stock([video], processor))
        return None if None in parts else _joined(parts)

    def _get_qwen_video_stream_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the header data from which Qwen-VL counts a video's tokens, or None if the header is unreliable.

        After None, the multimodal plugin counts the decoded frames instead.
        """
        with Patches.CHOOSE_FRAMES.wrapped(choose_by_true_header, on=self):
            metadata = super()._get_qwen_video_stream_metadata(*args, **kwargs)  # type: ignore[misc]
        return metadata if metadata and metadata["sample_indices"] is not None else None


def _lowered_for(video: VideoPath | FrameList, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the multimodal plugin's settings, lowered to the pixel limit that fitting chose for one video.

    The minimum is lowered too, so that it does not enlarge the video again.
    """
    if not video.max_pixels:
        return settings
    limits = {"image_max_pixels": video.max_pixels, "image_min_pixels": video.max_pixels // 2}
    return {name: min(value, limits[name]) if name in limits else value for name, value in settings.items()}


def _lowered_minimum(video: MediaSource, processor: ProcessorMixin) -> int | None:
    """Returns a lower minimum of pixels for the video processor, or None if its own would not enlarge this video."""
    least = (getattr(video, "max_pixels", None) or 0) // 2
    size = getattr(getattr(processor, "video_processor", None), "size", None) or {}
    # If both keys are set, they are numbers of pixels. Either key alone is the length of a side.
    counts_pixels = size.get("shortest_edge") and size.get("longest_edge")
    return least if counts_pixels and 0 < least < size["shortest_edge"] else None


@contextmanager
def _within_limits_of(video: MediaSource, processor: ProcessorMixin) -> Iterator[None]:
    """Sets the processor's pixel limits to those of one video, for the duration of a `with` block."""
    with ExitStack() as settings:
        if getattr(video, "max_pixels", None):
            own = {"image_max_pixels": processor.video_max_pixels, "image_min_pixels": processor.video_min_pixels}
            for name, value in _lowered_for(video, own).items():
                settings.enter_context(assigned(processor, name.replace("image", "video"), value))
        if least := _lowered_minimum(video, processor):
            size = copy.copy(processor.video_processor.size)
            size["shortest_edge"] = least
            settings.enter_context(assigned(processor.video_processor, "size", size))
            if getattr(processor.video_processor, "min_pixels", None):  # transformers 4 reads this attribute
                settings.enter_context(assigned(processor.video_processor, "min_pixels", least))
        yield


def _joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Merges the results of several calls of the multimodal plugin into the result that one call would have had."""
    joined = {}
    for name in dict.fromkeys(itertools.chain(*parts)):
        values = [part[name] for part in parts if name in part]
        if torch.is_tensor(values[0]):
            joined[name] = torch.cat(values)
        else:
            joined[name] = list(itertools.chain(*values)) if isinstance(values[0], list) else values[0]
    return joined


def extended(plugin: BasePlugin, mixin: type) -> BasePlugin:
    """Returns a copy of `plugin` in which the methods of `mixin` override the original methods."""
    plugin = copy.copy(plugin)
    # Templates are global, so a second run in the same process gets a multimodal plugin that is already extended.
    if not isinstance(plugin, mixin):
        plugin.__class__ = type(type(plugin).__name__, (mixin, type(plugin)), {})
    return plugin


class Decoder:
    """Decodes and resizes media with the multimodal plugin's own code and limits.

    Attributes:
        plugin: A copy of the multimodal plugin that accepts the prepared media, and does not decode it again.
    """

    def __init__(self, plugin: BasePlugin, processor: ProcessorMixin | None, frame_cache: FrameCache) -> None:
        self.plugin = extended(plugin, _DecodesOnce)
        self._processor = processor
        self._frame_cache = frame_cache
        self._captured: dict[object, dict[str, Any] | None] = {}

    def open(self, media: Media, how: Decoding | None) -> MediaSource:
        """Returns `media` in the form to pass to `self.plugin`. A video file is decoded only later, when it is needed.

        Raises:
            BadRow: If an image or an audio file cannot be decoded.
        """
        if media.kind == "video":
            kept = self._frame_cache if how in ("exact", "fast") else NO_FRAME_CACHE
            video = render_video(media)
            if isinstance(video, str):
                return VideoPath.at(video, media, how, kept)
            return FrameList(video, media.max_pixels)
        item = render_image(media, how) if media.kind == "image" else as_path(media.source)
        settings = self.settings(media.kind)
        if settings is None:
            return item
        with blaming_the_file(media.source):
            regularize = getattr(self.plugin, f"_regularize_{media.kind}s")
            item = regularize([item], **settings)[f"{media.kind}s"][0]
        if media.kind == "image":
            if item is media.source:  # the image that the row holds must not be marked as prepared
                item = item.copy()
            if isinstance(item, LazyImage):
                item.pixels()  # so that a bad file fails here, and not in the collator
            setattr(item, _PREPARED, True)
        return item

    def finish(self, video: MediaSource) -> MediaSource:
        """Decodes a video from `open`, unless counting its tokens has already decoded it, and returns the video."""
        if isinstance(video, VideoPath | FrameList):
            settings = self.settings("video")
            if settings is not None:
                self.plugin._regularize_videos([video], **settings)
        return video

    def settings(self, kind: Kind) -> dict[str, Any] | None:
        """Returns the keyword arguments, such as limits, that the multimodal plugin passes to its `_regularize_*`.

        Returns None if the multimodal plugin does not call that method for this kind of media.
        """
        key = kind, *(getattr(self._processor, name, None) for name in LIMITS.values())
        if key not in self._captured:
            self._captured[key] = self._capture_settings(kind)
        return self._captured[key]

    def _capture_settings(self, kind: Kind) -> dict[str, Any] | None:
        """Returns the arguments that the multimodal plugin passes to `_regularize_*` for dummy media, or None."""
        captured: list[dict[str, Any]] = []

        def capture(items: object, **settings: Any) -> None:
            captured.append(settings)
            raise InterruptedError  # the rest of the multimodal plugin's work is not needed

        plugin = copy.copy(self.plugin)
        setattr(plugin, f"_regularize_{kind}s", capture)
        image = Image.new("RGB", (64, 64))
        sample = {"image": image, "video": [image, image], "audio": np.zeros(1600)}[kind]
        media = [[sample] if each == kind else [] for each in KINDS]
        try:
            plugin._get_mm_inputs(*media, self._processor)
        except Exception:  # either the interruption above, or a real error that will occur again on a real row
            return captured[0] if captured else None
        return None
