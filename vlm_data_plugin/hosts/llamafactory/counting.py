"""Counts the tokens of images without their pixels, by running the plugin's own code on stand-ins.

Not every processor takes every stand-in. So each method is tried against real pixels at start-up, and the
cheapest one that agrees is used.
"""

import contextlib
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from vlm_data_plugin.hosts.api import SizeOnly, assigned, reveal_placeholders
from vlm_data_plugin.hosts.llamafactory.decoding import extended
from vlm_data_plugin.hosts.llamafactory.rows import PLACEHOLDERS
from vlm_data_plugin.hosts.llamafactory.versions import true_timestamps

Method = Literal["shapes", "blanks", "pixels"]
Size = tuple[int, int]

_STAND_INS: dict[Method, Callable[[Size], Any]] = {
    "shapes": lambda size: torch.empty(3, size[1], size[0], dtype=torch.uint8, device="meta"),
    "blanks": lambda size: Image.new("RGB", size),
}
_TRIAL_SIZES = [(230, 470), (100, 90)]
_LARGEST_KEPT = 4096  # elements; anything larger is pixels, of which counting needs only the shape


class _Counts:
    method: Method
    processor: Any
    inputs_for_sizes: Callable[[tuple[Size, ...]], Any]

    def process_messages(self, messages: Any, images: Any, videos: Any, audios: Any, processor: Any) -> Any:
        stock = super().process_messages  # type: ignore[misc]
        if videos and any(kind.__name__ == "Qwen3VLPlugin" for kind in type(self).__mro__):
            # It gives every clip the first one's frame count, and timestamps by message. So each goes in alone.
            spans = iter([_span_of(video, stock, processor) for video in videos])
            fill = partial(re.sub, re.escape(PLACEHOLDERS["video"]), lambda match: next(spans))
            messages, videos = [{**message, "content": fill(message["content"])} for message in messages], []
        messages = stock(messages, images, videos, audios, processor)
        return [{**message, "content": reveal_placeholders(message["content"])} for message in messages]

    def _regularize_images(self, images: list[Any], **settings: Any) -> Any:
        images = super()._regularize_images(images, **settings)["images"]  # type: ignore[misc]
        return {"images": [_STAND_INS[self.method](i.size) if isinstance(i, SizeOnly) else i for i in images]}

    def _get_mm_inputs(self, images: Any, videos: Any, audios: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
        if videos or audios or args or kwargs or not all(isinstance(image, SizeOnly) for image in images):
            return super()._get_mm_inputs(images, videos, audios, processor, *args, **kwargs)  # type: ignore[misc]
        return _hollow(self.inputs_for_sizes(tuple(image.size for image in images)))  # a copy, since plugins pop keys

    def _inputs_for_sizes(self, sizes: tuple[Size, ...]) -> Any:
        inputs = partial(super()._get_mm_inputs, list(map(SizeOnly, sizes)), [], [], self.processor)  # type: ignore[misc]
        try:
            return _hollow(inputs())
        except Exception:
            with assigned(self, "method", "blanks"):  # these sizes may take a path that the trial did not
                return _hollow(inputs())


def _span_of(video: Any, process_messages: Callable[..., Any], processor: Any) -> Any:
    alone = [{"role": "user", "content": PLACEHOLDERS["video"]}]
    with true_timestamps(processor, getattr(video, "thinned", None)):
        return process_messages(alone, [], [video], [], processor)[0]["content"]


def counting_plugin(plugin: Any, processor: Any) -> Any:
    """Its `method` says what it takes for an image: `pixels` the decoded one, the others a `SizeOnly`."""

    def build(method: Method) -> Any:
        counter = extended(plugin, _Counts)
        counter.method, counter.processor = method, processor
        counter.inputs_for_sizes = lru_cache(maxsize=1024)(counter._inputs_for_sizes)
        return counter

    def expand(plugin: Any, images: list[Any]) -> Any:
        messages = [{"role": "user", "content": PLACEHOLDERS["image"] * len(images)}]
        return plugin.process_messages(messages, images, [], [], processor)

    if plugin.image_token is None or processor is None:
        return build("pixels")
    noise = np.random.default_rng(0)
    pictures = [Image.fromarray(noise.integers(0, 256, (h, w, 3), np.uint8)) for w, h in _TRIAL_SIZES]
    for method in _STAND_INS:
        with contextlib.suppress(Exception):
            if expand(counter := build(method), list(map(SizeOnly, _TRIAL_SIZES))) == expand(plugin, pictures):
                return counter
    return build("pixels")


def _hollow(value: Any) -> Any:
    """The same structure and shapes, holding no memory for pixels."""
    if isinstance(value, torch.Tensor) and (value.is_meta or value.numel() > _LARGEST_KEPT):
        return torch.zeros((), dtype=value.dtype).expand(value.shape) if value.is_floating_point() else value
    if isinstance(value, Mapping):
        return {key: _hollow(inner) for key, inner in value.items()}
    return list(map(_hollow, value)) if isinstance(value, list) else value
