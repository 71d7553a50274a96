"""Counts the tokens of images without decoding them, by running the multimodal plugin's own code on stand-ins.

There are three methods, from the cheapest to the most expensive. "shapes" uses tensors on the meta device, "blanks"
uses blank images, and "pixels" uses the decoded images. Not every processor accepts every stand-in. So at start-up the
methods are compared with real pixels, and the cheapest method that produces the same tokens is used.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch
from llamafactory.data.mm_plugin import BasePlugin
from PIL import Image
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.hosts.llamafactory.decoding import extended
from vlm_data_plugin.hosts.llamafactory.messages import PLACEHOLDERS
from vlm_data_plugin.log import logger
from vlm_data_plugin.media.images import SizeOnly
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.types import KINDS, Kind, MediaSource, Message

Method = Literal["shapes", "blanks", "pixels"]
Size = tuple[int, int]  # width and height
MediaInputs = dict[str, Any]  # the processor's output for the media of a row

_STAND_INS: dict[Method, Callable[[Size], torch.Tensor | Image.Image]] = {
    "shapes": lambda size: torch.empty(3, size[1], size[0], dtype=torch.uint8, device="meta"),
    "blanks": lambda size: Image.new("RGB", size),
}
_SELF_CHECK_SIZES = [(230, 470), (100, 90)]
_LARGEST_KEPT = 4096  # in elements; a larger float tensor is taken to be pixels, and counting needs only its shape


class _Counts:
    """A mixin that lets the multimodal plugin expand the placeholders of `SizeOnly` images.

    Use it only to encode text, because the pixel values that it returns are not real.
    """

    method: Method
    processor: ProcessorMixin
    inputs_for_sizes: Callable[[tuple[Size, ...], int | None], MediaInputs]  # `_inputs_for_sizes` with a cache

    def process_messages(
        self,
        messages: list[Message],
        images: list[MediaSource],
        videos: list[MediaSource],
        audios: list[MediaSource],
        processor: ProcessorMixin,
    ) -> list[Message]:
        stock = super().process_messages  # type: ignore[misc]
        if videos and any(base.__name__ == "Qwen3VLPlugin" for base in type(self).__mro__):
            # Qwen3VLPlugin uses the first video's frame count for every video, and looks timestamps up by message and
            # not by video. So each video is expanded in a separate call.
            expanded = iter([_expand_video(video, stock, processor) for video in videos])
            fill = partial(re.sub, re.escape(PLACEHOLDERS["video"]), lambda match: next(expanded))
            messages = [{**message, "content": fill(message["content"])} for message in messages]
            videos = []
        messages = stock(messages, images, videos, audios, processor)
        return [{**message, "content": reveal_placeholders(message["content"])} for message in messages]

    def _regularize_images(self, images: list[MediaSource], **settings: Any) -> dict[str, list[MediaSource]]:
        resized = super()._regularize_images(images, **settings)["images"]  # type: ignore[misc]
        return {
            "images": [
                _STAND_INS[self.method](image.size) if isinstance(image, SizeOnly) else image for image in resized
            ]
        }

    def _get_mm_inputs(
        self,
        images: list[MediaSource],
        videos: list[MediaSource],
        audios: list[MediaSource],
        processor: ProcessorMixin,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if videos or audios or args or kwargs or not all(isinstance(image, SizeOnly) for image in images):
            stock = super()._get_mm_inputs  # type: ignore[misc]
            # InternVL concatenates images with real video frames, so a row with videos needs blank images.
            with assigned(self, "method", "blanks" if videos else self.method):
                return stock(images, videos, audios, processor, *args, **kwargs)
        sizes = tuple(image.size for image in images)
        memoised = self.inputs_for_sizes(sizes, getattr(processor, "image_max_pixels", None))
        return _without_pixels(memoised)  # returns a copy, because multimodal plugins pop keys from the result

    def _inputs_for_sizes(self, sizes: tuple[Size, ...], max_pixels: int | None) -> Any:
        """Returns the processor's output for images of these sizes, without pixel data.

        `max_pixels` is the processor's current limit. It is an argument only so that it is part of the cache key.
        """
        stock = super()._get_mm_inputs  # type: ignore[misc]
        images = [SizeOnly(size) for size in sizes]
        try:
            return _without_pixels(stock(images, [], [], self.processor))
        except Exception as error:  # these sizes may reach processor code that the start-up comparison did not
            logger.debug(
                "Counting image tokens by %s fails for the sizes %s, so blank images are used: %r",
                self.method,
                sizes,
                error,
            )
            with assigned(self, "method", "blanks"):
                return _without_pixels(stock(images, [], [], self.processor))


def counting_plugin(plugin: BasePlugin, processor: ProcessorMixin | None) -> BasePlugin:
    """Returns a copy of `plugin` that counts image tokens by the cheapest method that matches real pixels.

    The copy's `method` attribute says which images to pass to it: decoded images for "pixels", and `SizeOnly` images
    for the other methods.
    """
    if plugin.image_token is None or processor is None:
        logger.debug("The template takes no images, so there are none to count")
        return _counter(plugin, processor, "pixels")
    noise = np.random.default_rng(0)
    images = [
        Image.fromarray(noise.integers(0, 256, (height, width, 3), np.uint8)) for width, height in _SELF_CHECK_SIZES
    ]
    for method in _STAND_INS:
        try:
            counter = _counter(plugin, processor, method)
            sizes = [SizeOnly(size) for size in _SELF_CHECK_SIZES]
            if _expand_images(counter, sizes, processor) == _expand_images(plugin, images, processor):
                logger.debug("Image tokens are counted by %s", method)
                return counter
            logger.debug("Counting image tokens by %s does not match counting by real pixels", method)
        except Exception as error:  # a processor may raise any exception for a stand-in that it does not accept
            logger.debug("Counting image tokens by %s fails: %r", method, error)
    logger.debug("Image tokens are counted by pixels")
    return _counter(plugin, processor, "pixels")


def dummy_tokens(
    plugin: BasePlugin, tokenizer: PreTrainedTokenizerBase, processor: ProcessorMixin | None, kind: Kind
) -> int:
    """Returns the number of tokens of the dummy image or dummy audio that the host's collator adds to a batch.

    Returns 0 if the template does not take this kind of media.
    """
    if getattr(plugin, f"{kind}_token") is None:
        return 0
    dummy = Image.new("RGB", (64, 64)) if kind == "image" else np.zeros(1600)
    media = [[dummy] if each == kind else [] for each in KINDS]
    (message,) = plugin.process_messages([{"role": "user", "content": PLACEHOLDERS[kind]}], *media, processor)
    tokens = tokenizer.encode(message["content"], add_special_tokens=False)
    tokens, _ = plugin.process_token_ids(tokens, None, *media, tokenizer, processor)
    return len(tokens)


def _counter(plugin: BasePlugin, processor: ProcessorMixin | None, method: Method) -> BasePlugin:
    counter = extended(plugin, _Counts)
    counter.method = method
    counter.processor = processor
    counter.inputs_for_sizes = lru_cache(maxsize=1024)(counter._inputs_for_sizes)
    return counter


def _expand_images(plugin: BasePlugin, images: list[MediaSource], processor: ProcessorMixin) -> object:
    messages = [{"role": "user", "content": PLACEHOLDERS["image"] * len(images)}]
    return plugin.process_messages(messages, images, [], [], processor)


def _expand_video(video: MediaSource, process_messages: Callable[..., list[Message]], processor: ProcessorMixin) -> str:
    """Returns the text that replaces the placeholder of one video."""
    alone = [{"role": "user", "content": PLACEHOLDERS["video"]}]
    text: str = process_messages(alone, [], [video], [], processor)[0]["content"]
    return text


def _without_pixels(value: Any) -> Any:
    """Returns a copy of `value` in which each tensor of pixels keeps its shape but uses almost no memory."""
    if isinstance(value, torch.Tensor):
        is_pixels = (value.is_meta or value.numel() > _LARGEST_KEPT) and value.is_floating_point()
        return torch.zeros((), dtype=value.dtype).expand(value.shape) if is_pixels else value
    if isinstance(value, Mapping):
        return {key: _without_pixels(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_pixels(inner) for inner in value]
    return value
