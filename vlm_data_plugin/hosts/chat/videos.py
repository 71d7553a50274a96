"""Samples the frames of a video for a processor."""

import numpy as np
from numpy.typing import NDArray
from transformers.video_utils import VideoMetadata

from vlm_data_plugin.media.faults import blaming_the_file
from vlm_data_plugin.media.frame_cache import FrameCache, Frames
from vlm_data_plugin.media.video_reader import FrameReader, frame_rate, open_video
from vlm_data_plugin.types import MediaSource, Shape


def sampled(
    video: MediaSource, fps: float, most: int, size: Shape | None, cache: FrameCache
) -> tuple[NDArray[np.uint8], VideoMetadata]:
    """Returns frames at even times over the whole video, and the metadata that gives them their timestamps.

    The frames of a file are resized to any `size`. Those of a list have that size already.
    """
    if isinstance(video, list):
        pixels = np.stack([np.asarray(frame.convert("RGB")) for frame in video])
        return pixels, VideoMetadata(len(video), fps=float(fps), frames_indices=list(range(len(video))))
    frames = cache.frames(video, ("evenly", fps, most, size), lambda: _decode(video, fps, most, size))
    return frames.pixels, VideoMetadata(**frames.facts)


def _decode(video: str, fps: float, most: int, size: Shape | None) -> Frames:
    with blaming_the_file(video), open_video(video) as container:
        reader = FrameReader(video, container)
        rate = float(frame_rate(container.streams.video[0]))
        total = len(reader.times)
        count = min(max(round(total / rate * fps), 2), total, most)
        numbers = np.linspace(0, total - 1, count).round().astype(int).tolist()
        resizing = {"width": size.width, "height": size.height, "interpolation": "BICUBIC"} if size else {}
        frames = [frame.to_ndarray(format="rgb24", **resizing) for _, frame in reader.read_all(numbers)]
    return Frames(np.stack(frames), {"total_num_frames": total, "fps": rate, "frames_indices": numbers})
