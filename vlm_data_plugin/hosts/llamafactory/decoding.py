"""Decodes each file once.

LLaMA-Factory's multimodal plugin opens every file twice, to count its tokens and again to collate it. Here the
plugin's own code opens it ahead of time, and a subclass lets what is already prepared pass through.

Feeds the plugin's video loop.

That loop decodes every frame, and trusts the header's count of them, which many containers lack or get wrong.
Here it gets a true count, and only the frames that it chose.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from vlm_data_plugin.hosts.api import (
    KINDS,
    Decoding,
    FrameReader,
    Kind,
    LazyImage,
    Media,
    Shape,
    as_path,
    blaming_the_file,
    frame_rate,
    has_reliable_frame_count,
    naming_unreadable_sound,
    open_video,
    render_image,
    render_video,
    starts_hidden,
)
from vlm_data_plugin.hosts.llamafactory.patches import Patches

_PREPARED = "_vlm_stream_prepared"


class VideoPath(str):
    """A path that keeps its frames once they are decoded. Some plugins count from the header of a path alone."""

    path: str  # keeps a scratch file alive
    how: Decoding | None
    thinned: Shape | None
    frames: Mapping[str, list[Any]] | None = None

    @classmethod
    def at(cls, path: str, how: Decoding | None, thinned: Shape | None) -> "VideoPath":
        clip = cls(path)
        clip.path, clip.how, clip.thinned = path, how, thinned
        return clip


class _DecodesOnce:
    def _regularize_images(self, images: list[Any], **settings: Any) -> Any:
        stock = super()._regularize_images  # type: ignore[misc]
        return {"images": [i if hasattr(i, _PREPARED) else stock([i], **settings)["images"][0] for i in images]}

    def _regularize_videos(self, videos: list[Any], **settings: Any) -> Any:
        stock = super()._regularize_videos  # type: ignore[misc]
        if not videos or not all(isinstance(video, VideoPath) for video in videos):
            return stock(videos, **settings)
        for clip in videos:
            if not clip.frames:
                with blaming_the_file(clip.path), skimming(self, clip.path, clip.how):
                    clip.frames = stock([clip], **settings)
        return {key: [copy.copy(value) for clip in videos for value in clip.frames[key]] for key in videos[0].frames}

    def _get_qwen_video_stream_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """Qwen-VL counts tokens from the header. Given None, it counts the frames that were decoded."""
        with Patches.CHOOSE_FRAMES.wrapped(choose_by_true_header, on=self):
            metadata = super()._get_qwen_video_stream_metadata(*args, **kwargs)  # type: ignore[misc]
        return metadata if metadata and metadata["sample_indices"] is not None else None


def extended(plugin: Any, mixin: type) -> Any:
    """A copy of `plugin` whose class has `mixin` in front."""
    plugin = copy.copy(plugin)
    if not isinstance(plugin, mixin):  # templates are global, so a second run in one process meets its own plugin
        plugin.__class__ = type(type(plugin).__name__, (mixin, type(plugin)), {})
    return plugin


class Decoder:
    def __init__(self, plugin: Any, processor: Any) -> None:
        self.plugin = extended(plugin, _DecodesOnce)
        self._processor = processor
        self._settings = cache(self._overhear_settings)

    def open(self, media: Media, how: Decoding | None) -> Any:
        """What the plugin is given. A clip is not decoded until it is asked for."""
        if media.kind == "video":
            video = render_video(media)
            return VideoPath.at(video, how, media.target) if isinstance(video, str) else video
        item = render_image(media, how) if media.kind == "image" else as_path(media.source)
        if (settings := self._settings(media.kind)) is None:
            return item
        with naming_unreadable_sound([media]), blaming_the_file(media.source):
            item = getattr(self.plugin, f"_regularize_{media.kind}s")([item], **settings)[f"{media.kind}s"][0]
        if media.kind == "image":
            item = item.copy() if item is media.source else item
            item.load()
            setattr(item, _PREPARED, True)
        return item

    def finish(self, video: Any) -> Any:
        if isinstance(video, VideoPath) and (settings := self._settings("video")) is not None:
            self.plugin._regularize_videos([video], **settings)
        return video

    def _overhear_settings(self, kind: Kind) -> dict[str, Any] | None:
        """The limits that the plugin passes to its own decoding step, or None if it takes another route."""
        heard: list[dict[str, Any]] = []

        def listen(items: Any, **settings: Any) -> None:
            heard.append(settings)
            raise InterruptedError

        plugin, picture = copy.copy(self.plugin), Image.new("RGB", (64, 64))
        setattr(plugin, f"_regularize_{kind}s", listen)
        sample = {"image": picture, "video": [picture, picture], "audio": np.zeros(1600)}[kind]
        media = [[sample] * (each == kind) for each in KINDS]
        try:
            plugin._get_mm_inputs(*media, self._processor)
        except Exception:  # whatever is wrong will show again on the real row
            return heard[0] if heard else None
        return None


@contextmanager
def skimming(plugin: Any, path: str, how: Decoding | None) -> Iterator[None]:
    chosen: list[int] = []

    def choose(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        numbers = stock(*args, **kwargs)
        chosen[:] = map(int, numbers)
        return numbers

    def decode(stream: Any) -> Iterator[Any]:
        """The loop counts frames, and looks only at those that it chose."""
        given = 0
        for number, frame in reader.read_all(chosen or range(len(reader.times))):
            yield from [*[None] * (number - given), SimpleNamespace(to_image=partial(_to_image, frame, how == "fast"))]
            given = number + 1

    with open_video(path) as container:
        reader = FrameReader(path, container, may_skip=how in ("exact", "fast"))
        opened = SimpleNamespace(streams=[_measured(container.streams.video[0], reader)], seek=int, decode=decode)
        stand_in = SimpleNamespace(open=lambda *args, **kwargs: opened)
        with Patches.VIDEO_LIBRARY.replaced(stand_in), Patches.CHOOSE_FRAMES.wrapped(choose, on=plugin):
            yield


def choose_by_true_header(stock: Callable[..., Any], stream: Any, **settings: Any) -> Any:
    """The frames that the plugin would choose, or None if the header is not to be trusted."""
    return stock(stream, **settings) if has_reliable_frame_count(stream, starts_hidden(stream)) else None


def _measured(stream: Any, reader: FrameReader) -> Any:
    if reader.agrees_with_header():
        return stream
    frames, rate = len(reader.times), frame_rate(stream)
    seconds = Fraction(round((reader.times[-1] * rate + 1) if frames else 0)) / rate
    return SimpleNamespace(type="video", frames=frames, average_rate=rate, duration=seconds, time_base=1)


def _to_image(frame: Any, fast: bool) -> Any:
    image = frame.to_image()
    return LazyImage(image, is_fast=True) if fast else image
