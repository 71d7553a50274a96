"""Decodes each file once.

LLaMA-Factory's multimodal plugin opens every file twice, to count its tokens and again to collate it. Here the
plugin's own code opens it ahead of time, and a subclass lets what is already prepared pass through.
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

_PREPARED = "_vlm_stream_prepared"  # an attribute of the images that the plugin has already resized
# The processor's attribute for each of `MediaLimits`.
LIMITS = {name: name for name in MediaLimits._fields} | {"video_max_frames": "video_maxlen"}


class VideoPath(str):
    """A path that keeps its frames once they are decoded. Some plugins count from the header of a path alone."""

    path: str  # keeps a scratch file alive
    how: Decoding | None
    max_pixels: int | None  # of a frame, if fitting has lowered the limit of the run
    cache: FrameCache
    source: MediaSource  # what the cache knows it by
    frames: Prepared | None = None

    @classmethod
    def at(cls, path: str, media: Media, how: Decoding | None, cache: FrameCache) -> "VideoPath":
        video = cls(path)
        video.path, video.how, video.max_pixels, video.cache = path, how, media.max_pixels, cache
        video.source = path if media.blank else media.source
        return video

    def prepare(self, plugin: BasePlugin, run_loop: Callable[[], Prepared]) -> Prepared:
        """What the plugin's loop makes of it."""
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
    """A video that is a list of images. It keeps them as they were resized under its dataset's limits."""

    path = "a list of frames"
    frames: Prepared | None = None

    def __init__(self, frames: list[Image.Image], max_pixels: int | None) -> None:
        super().__init__(frames)
        self.max_pixels = max_pixels

    def prepare(self, plugin: BasePlugin, run_loop: Callable[[], Prepared]) -> Prepared:
        return run_loop()


class _DecodesOnce:
    """A mixin for the host's multimodal plugin. Prepared images pass through, and a video is prepared once."""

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
        """The video processor has one minimum for each call, so a video that has to go below it needs its own call."""
        stock = super()._get_mm_inputs  # type: ignore[misc]
        if not any(_lowered_minimum(video, processor) for video in videos):
            return stock(images, videos, audios, processor, *args, **kwargs)
        parts = [stock(images, [], audios, processor, *args, **kwargs)]
        for video in videos:
            with _within_limits_of(video, processor):
                parts.append(stock([], [video], [], processor, *args, **kwargs))
        return _joined(parts)

    def _get_qwen_video_grid_metadata(self, videos: list[MediaSource], processor: ProcessorMixin) -> Any:
        """Counting from the headers has to go by the limits of each video, as decoding does."""
        stock = super()._get_qwen_video_grid_metadata  # type: ignore[misc]
        if not any(getattr(video, "max_pixels", None) for video in videos):
            return stock(videos, processor)
        parts = []
        for video in videos:
            with _within_limits_of(video, processor):
                parts.append(stock([video], processor))
        return None if None in parts else _joined(parts)

    def _get_qwen_video_stream_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """Qwen-VL counts tokens from the header. Given None, it counts the frames that were decoded."""
        with Patches.CHOOSE_FRAMES.wrapped(choose_by_true_header, on=self):
            metadata = super()._get_qwen_video_stream_metadata(*args, **kwargs)  # type: ignore[misc]
        return metadata if metadata and metadata["sample_indices"] is not None else None


def _lowered_for(video: VideoPath | FrameList, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the plugin's settings with the pixel limits of one video. The minimum must not enlarge it again."""
    if not video.max_pixels:
        return settings
    limits = {"image_max_pixels": video.max_pixels, "image_min_pixels": video.max_pixels // 2}
    return {name: min(value, limits[name]) if name in limits else value for name, value in settings.items()}


def _lowered_minimum(video: MediaSource, processor: ProcessorMixin) -> int | None:
    """Returns the pixels that replace the video processor's own minimum, if that would enlarge a fitted video."""
    least = (getattr(video, "max_pixels", None) or 0) // 2
    size = getattr(getattr(processor, "video_processor", None), "size", None) or {}
    counts_pixels = size.get("shortest_edge") and size.get("longest_edge")  # either one alone is the length of a side
    return least if counts_pixels and 0 < least < size["shortest_edge"] else None


@contextmanager
def _within_limits_of(video: MediaSource, processor: ProcessorMixin) -> Iterator[None]:
    """Gives the processor the pixel limits of one video."""
    with ExitStack() as settings:
        if getattr(video, "max_pixels", None):
            own = {"image_max_pixels": processor.video_max_pixels, "image_min_pixels": processor.video_min_pixels}
            for name, value in _lowered_for(video, own).items():
                settings.enter_context(assigned(processor, name.replace("image", "video"), value))
        if least := _lowered_minimum(video, processor):
            size = copy.copy(processor.video_processor.size)
            size["shortest_edge"] = least
            settings.enter_context(assigned(processor.video_processor, "size", size))
            if getattr(processor.video_processor, "min_pixels", None):  # transformers 4 goes by this
                settings.enter_context(assigned(processor.video_processor, "min_pixels", least))
        yield


def _joined(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns what one call of the plugin would have made of the media of several calls."""
    joined = {}
    for name in dict.fromkeys(itertools.chain(*parts)):
        values = [part[name] for part in parts if name in part]
        if torch.is_tensor(values[0]):
            joined[name] = torch.cat(values)
        else:
            joined[name] = list(itertools.chain(*values)) if isinstance(values[0], list) else values[0]
    return joined


def extended(plugin: BasePlugin, mixin: type) -> BasePlugin:
    """A copy of `plugin` whose class has `mixin` in front."""
    plugin = copy.copy(plugin)
    if not isinstance(plugin, mixin):  # templates are global, so a second run in one process meets its own plugin
        plugin.__class__ = type(type(plugin).__name__, (mixin, type(plugin)), {})
    return plugin


class Decoder:
    """Prepares media with the plugin's own code and limits. `plugin` is the copy that takes what was prepared."""

    def __init__(self, plugin: BasePlugin, processor: ProcessorMixin | None, frame_cache: FrameCache) -> None:
        self.plugin = extended(plugin, _DecodesOnce)
        self._processor = processor
        self._frame_cache = frame_cache
        self._captured: dict[object, dict[str, Any] | None] = {}

    def open(self, media: Media, how: Decoding | None) -> MediaSource:
        """What the plugin is given. A video is not decoded until it is asked for."""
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
            if item is media.source:  # the row's own image must not get the mark
                item = item.copy()
            if isinstance(item, LazyImage):
                item.pixels()  # so that a bad file fails here, and not in the collator
            setattr(item, _PREPARED, True)
        return item

    def finish(self, video: MediaSource) -> MediaSource:
        """Decodes a video that `open` gave, unless counting has already."""
        if isinstance(video, VideoPath | FrameList):
            settings = self.settings("video")
            if settings is not None:
                self.plugin._regularize_videos([video], **settings)
        return video

    def settings(self, kind: Kind) -> dict[str, Any] | None:
        """The limits that the plugin passes to its own decoding step, or None if it takes another route."""
        key = kind, *(getattr(self._processor, name, None) for name in LIMITS.values())
        if key not in self._captured:
            self._captured[key] = self._capture_settings(kind)
        return self._captured[key]

    def _capture_settings(self, kind: Kind) -> dict[str, Any] | None:
        captured: list[dict[str, Any]] = []

        def capture(items: object, **settings: Any) -> None:
            captured.append(settings)
            raise InterruptedError  # the rest of the plugin's work is not needed

        plugin = copy.copy(self.plugin)
        setattr(plugin, f"_regularize_{kind}s", capture)
        image = Image.new("RGB", (64, 64))
        sample = {"image": image, "video": [image, image], "audio": np.zeros(1600)}[kind]
        media = [[sample] if each == kind else [] for each in KINDS]
        try:
            plugin._get_mm_inputs(*media, self._processor)
        except Exception:  # whatever is wrong will show again on the real row
            return captured[0] if captured else None
        return None
