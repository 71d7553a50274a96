"""Makes a template decode each video only once for both sides of a pair and, with the frame cache, for all epochs.

The template's own sampling and resizing code first runs on stand-in frames. That run reveals which frames the template
wants and at which size, and those facts form the cache key. If the code does anything else with the frames, the code
runs again on the real video.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlm_data_plugin.hosts.swift.decord_video import DecordVideo
from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.versions import Template
from vlm_data_plugin.media.frame_cache import FrameCache, FramePlan, Pixels, RandomStateWatch, Unplannable
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import MediaSource

_Function = Callable[..., Any]


class _PlannedTensor:
    """A stand-in for the frames in qwen-vl-utils, which reads their shape, resizes them and converts them to float."""

    def __init__(self, video: DecordVideo) -> None:
        height, width, channels = video.frame_shape
        self.shape = len(video.marks()), channels, height, width

    def resized(self, *args: Any, **kwargs: Any) -> "_ResizedTensor":
        return _ResizedTensor(args, kwargs)


class _ResizedTensor:
    """Records the arguments of the resize call, and whether the result was converted to float."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs, self.is_float = args, kwargs, False

    def float(self) -> "_ResizedTensor":
        self.is_float = True
        return self


class RowVideos:
    """Decodes the video files of one row while a template encodes that row.

    Args:
        template: The template whose video loading is patched.
        sources: Maps each path that the template is given to the original video, which identifies the file in the
            cache.
        cache: Stores the decoded frames.
    """

    def __init__(self, template: Template, sources: Mapping[str, MediaSource], cache: FrameCache) -> None:
        self._template, self._sources, self._cache = template, sources, cache
        self._results: dict[str, Any] = {}

    @contextmanager
    def decoded_once(self) -> Iterator[None]:
        """Patches the template's video loaders to reuse decoded frames inside a `with` block."""
        with ExitStack() as patches:
            patches.enter_context(Patches.VIDEO_TO_IMAGES.wrapped(self._video_to_images, on=self._template))
            patches.enter_context(Patches.LOAD_WHOLE_VIDEOS.wrapped(self._load_whole_videos))
            if "qwen_vl_utils" in sys.modules:  # ms-swift imports it while loading a processor that needs it
                patches.enter_context(Patches.FETCH_VIDEO.wrapped(self._fetch_video))
            yield

    def _fetch_video(self, stock: _Function, ele: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Replaces `fetch_video` of qwen-vl-utils. `ele` is a dictionary with the video and the video's settings."""

        def fetch() -> Any:
            return stock(dict(ele), *args, **kwargs)

        def fetch_by_plan() -> Any:
            # Qwen-VL's template converts the frames straight back to uint8, so the conversion to float is skipped.
            takes_bytes = getattr(self._template.replace_tag, "__qualname__", "") == "Qwen2VLTemplate.replace_tag"
            result = self._by_plan(ele["video"], lambda video: _plan_fetch(video, fetch, takes_bytes))
            result = fetch() if result is None else result
            return _map_frames(result, torch.Tensor, torch.Tensor.byte) if takes_bytes else result

        return self._once([ele["video"]], (ele, args, kwargs), fetch_by_plan, fetch)

    def _video_to_images(self, stock: _Function, load_video_func: _Function, *args: Any, **kwargs: Any) -> Any:
        """Replaces the template's `replace_video2image`, so that `load_video_func` reuses decoded frames."""

        def load(path: MediaSource) -> Any:
            def load_by_plan() -> Any:
                return self._by_plan(path, lambda video: _plan_images(video, load_video_func)) or load_video_func(path)

            return self._once([path], (path, load_video_func), load_by_plan, partial(load_video_func, path))

        return stock(load, *args, **kwargs)

    def _load_whole_videos(self, stock: _Function, videos: list[MediaSource], *args: Any, **kwargs: Any) -> Any:
        """Replaces `load_video_hf`. The result has every frame at full size, which is too large to be worth caching."""
        load = partial(stock, videos, *args, **kwargs)
        return self._once(videos, (videos, args, kwargs), load, load)

    def _once(self, paths: list[MediaSource], call: object, run: Callable[[], Any], stock: Callable[[], Any]) -> Any:
        """Returns the result of `run`, and reuses the result for the second side of a preference pair.

        Frames that were sampled at random are not reused.

        Args:
            paths: The videos that the call loads.
            call: The arguments of the call, whose `repr` identifies the result.
            run: Loads the videos.
            stock: Is called in place of `run` if any of `paths` is not one of this row's video files.
        """
        if not all(isinstance(path, str) and path in self._sources for path in paths):
            return stock()
        key = repr(call)
        if key not in self._results:
            draws = RandomStateWatch()
            result = run()
            if self._template.mode not in ("rlhf", "kto") or draws.were_made():
                return result
            self._results[key] = result
            return _sharing_frames(result)
        return self._results.pop(key)

    def _by_plan(self, path: str, plan: Callable[[DecordVideo], FramePlan]) -> Any:
        """Returns the result of the frame plan for a video, or None if the template must read the video itself."""
        source = self._sources[path]
        if isinstance(source, ScratchPath):  # a blank video, which is cheap to read
            return None
        return self._cache.run_plan(source, lambda: plan(DecordVideo(path, source, self._cache)))


def _plan_fetch(video: DecordVideo, fetch: Callable[[], Any], takes_bytes: bool) -> FramePlan:
    """Returns the frame plan for a call to `fetch_video` of qwen-vl-utils.

    Each frame is resized as soon as it is decoded, so only one frame is held at full size.
    """
    library = Patches.QWEN_READERS.owner
    if library.get_video_reader_backend() != "decord":
        raise Unplannable("qwen-vl-utils does not read with decord")
    read, resize = library.VIDEO_READER_BACKENDS["decord"], library.transforms.functional.resize
    _require_unreplaced(read, library._read_video_decord, resize)

    def read_marks(settings: dict[str, Any]) -> tuple[Any, ...]:
        with Patches.DECORD_READER.replaced(video.as_reader):
            marks, *rest = read({**settings, "video": video})
        if not np.array_equal(marks.permute(0, 2, 3, 1), video.marks()):
            raise Unplannable("the reader of qwen-vl-utils modifies the decoded frames")
        return _PlannedTensor(video), *rest

    transforms = SimpleNamespace(functional=SimpleNamespace(resize=_PlannedTensor.resized))
    with Patches.QWEN_READERS.replaced({"decord": read_marks}), Patches.QWEN_TRANSFORMS.replaced(transforms):
        result = fetch()
    planned = result
    while isinstance(planned, tuple):
        planned = planned[0]
    args, kwargs = planned.args, planned.kwargs

    def finish(frame: Pixels) -> Pixels:
        batch_of_one = torch.from_numpy(frame)[None].permute(0, 3, 1, 2)
        return np.asarray(resize(batch_of_one, *args, **kwargs)[0])

    resizer = torch.__version__, library.torchvision.__version__, torch.backends.cpu.get_cpu_capability()

    def to_result(pixels: Pixels) -> Any:
        frames = torch.from_numpy(pixels)
        return _map_frames(
            result, _ResizedTensor, lambda _: frames.float() if planned.is_float and not takes_bytes else frames
        )

    return video.plan(finish, (resizer, args, kwargs), to_result)


def _plan_images(video: DecordVideo, load: _Function) -> FramePlan:
    """Returns the frame plan for a template that shows a video as images, such as InternVL's or MiniCPM-V's.

    The plan does not resize the frames, because these templates resize the images later.
    """
    _require_unreplaced(load.func if isinstance(load, partial) else load)
    with Patches.DECORD_READER.replaced(video.as_reader):
        marks = load(video)
    if not all(isinstance(mark, Image.Image) for mark in marks) or not np.array_equal(np.stack(marks), video.marks()):
        raise Unplannable("the template modifies the decoded frames")
    return video.plan(np.asarray, (), lambda pixels: list(map(Image.fromarray, pixels)))


def _require_unreplaced(*functions: _Function) -> None:
    """Raises Unplannable unless every function belongs to ms-swift, qwen-vl-utils or torchvision.

    Other code might leave the tiny stand-in frames unchanged and still change real frames, for example by shrinking
    only large frames.
    """
    for function in functions:
        if function.__module__.partition(".")[0] not in ("swift", "qwen_vl_utils", "torchvision"):
            raise Unplannable(f"{function} does not belong to ms-swift, qwen-vl-utils or torchvision")


def _map_frames(result: Any, kind: type, change: _Function) -> Any:
    """Returns a result of `fetch_video` with `change` applied to the frames, if the frames have the type `kind`.

    The frames are either the whole result, or the first item of nested tuples.
    """
    if isinstance(result, tuple):
        return _map_frames(result[0], kind, change), *result[1:]
    return change(result) if isinstance(result, kind) else result


def _sharing_frames(result: Any) -> Any:
    """Returns a copy of `result` that shares only the pixels, since templates modify lists and metadata in place."""
    if isinstance(result, list | tuple):
        return type(result)(map(_sharing_frames, result))
    return result if isinstance(result, torch.Tensor | np.ndarray | Image.Image) else copy.deepcopy(result)
