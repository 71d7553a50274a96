"""Makes the plugin's video loop, which decodes every frame, decode only what its chosen frames need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from llamafactory.data import mm_plugin

from vlm_data_plugin.hosts.seams import assigned, replaced
from vlm_data_plugin.media.frames import FrameReader, open_clip
from vlm_data_plugin.media.picture import Picture


@contextmanager
def skimming(plugin: Any, path: str, fast: bool) -> Iterator[None]:
    chosen: list[int] = []

    def choose(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        numbers = stock(*args, **kwargs)
        chosen[:] = map(int, numbers)
        return numbers

    def decode(stream: Any) -> Iterator[Any]:
        """The loop counts frames, and looks only at those that it chose."""
        if not chosen:
            yield from container.decode(stream)
        given = 0
        for number, frame in FrameReader(path, container).read(chosen):
            yield from [*[None] * (number - given), SimpleNamespace(to_image=partial(_to_image, frame, fast))]
            given = number + 1

    with open_clip(path) as container:
        opened = SimpleNamespace(streams=container.streams, seek=lambda offset: None, decode=decode)
        stand_in = SimpleNamespace(open=lambda *args, **kwargs: opened)
        with assigned(mm_plugin, "av", stand_in), replaced(plugin, "_get_video_sample_indices", choose):
            yield


def _to_image(frame: Any, fast: bool) -> Any:
    image = frame.to_image()
    return Picture(image, is_fast=True) if fast else image
