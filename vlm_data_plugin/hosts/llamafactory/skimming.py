"""Feeds the plugin's video loop.

That loop decodes every frame, and trusts the header's count of them, which many containers lack or get wrong.
Here it gets a true count, and only the frames that it chose.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from types import SimpleNamespace
from typing import Any

from llamafactory.data import mm_plugin

from vlm_data_plugin.hosts.seams import assigned, replaced
from vlm_data_plugin.media.frames import FrameReader, frame_rate, open_clip, starts_hidden, states_its_frames
from vlm_data_plugin.media.item import Decoding
from vlm_data_plugin.media.picture import Picture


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

    with open_clip(path) as container:
        reader = FrameReader(path, container, may_skip=how in ("exact", "fast"))
        opened = SimpleNamespace(streams=[_measured(container.streams.video[0], reader)], seek=int, decode=decode)
        stand_in = SimpleNamespace(open=lambda *args, **kwargs: opened)
        with assigned(mm_plugin, "av", stand_in), replaced(plugin, "_get_video_sample_indices", choose):
            yield


def choose_by_true_header(stock: Callable[..., Any], stream: Any, **settings: Any) -> Any:
    """The frames that the plugin would choose, or None if the header is not to be trusted."""
    return stock(stream, **settings) if states_its_frames(stream, starts_hidden(stream)) else None


def _measured(stream: Any, reader: FrameReader) -> Any:
    if reader.agrees_with_header():
        return stream
    frames, rate = len(reader.times), frame_rate(stream)
    seconds = Fraction(round((reader.times[-1] * rate + 1) if frames else 0)) / rate
    return SimpleNamespace(type="video", frames=frames, average_rate=rate, duration=seconds, time_base=1)


def _to_image(frame: Any, fast: bool) -> Any:
    image = frame.to_image()
    return Picture(image, is_fast=True) if fast else image
