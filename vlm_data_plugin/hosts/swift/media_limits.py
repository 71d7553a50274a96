"""Applies one dataset's own media limits, by temporarily overriding the limits that ms-swift keeps for the run."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

from vlm_data_plugin.config import MediaLimits
from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.swift.rows import PLACEHOLDERS
from vlm_data_plugin.hosts.swift.versions import Template
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.types import Media, Row, Shape

# ms-swift copies the environment variables MAX_PIXELS, VIDEO_MAX_PIXELS, FPS and FPS_MAX_FRAMES into this module.
_QWEN = "qwen_vl_utils.vision_process"


class Limiter:
    """Applies media limits to a template. `count` returns how many tokens the template produces for a row."""

    def __init__(self, template: Template, count: Callable[[Row], int]) -> None:
        self._template = template
        self._count = count

    @contextmanager
    def applying(self, limits: MediaLimits) -> Iterator[None]:
        """Applies `limits` inside a `with` block.

        Raises:
            StreamError: If the template has no setting for one of the limits, or a pixel limit is below the model's
                minimum.
        """
        template = self._template
        with ExitStack() as settings:
            if self._uses_qwen_vl_utils:
                for name, value in self._in_qwens_terms(limits).items():
                    settings.enter_context(assigned(sys.modules[_QWEN], name, value))
                if limits.image_max_pixels:  # otherwise --max_pixels would shrink the image first
                    settings.enter_context(assigned(template, "max_pixels", None))
            elif limits._replace(image_max_pixels=None).given():
                raise StreamError(
                    f"The template {template.template_meta.template_type} has no setting for the size, the rate or "
                    "the frames of a video. Remove the video limits from per_dataset."
                )
            else:
                settings.enter_context(assigned(template, "max_pixels", limits.image_max_pixels))
            yield

    def _in_qwens_terms(self, limits: MediaLimits) -> dict[str, float]:
        """Returns the limits as values for the module variables of qwen-vl-utils, which counts tokens, not pixels."""
        images = self._template.processor.image_processor
        pixels_per_token = (images.patch_size * images.merge_size) ** 2
        values = {
            "IMAGE_MAX_TOKEN_NUM": limits.image_max_pixels and limits.image_max_pixels // pixels_per_token,
            "VIDEO_MAX_TOKEN_NUM": limits.video_max_pixels and limits.video_max_pixels // pixels_per_token,
            "FPS": limits.video_fps,
            "FPS_MAX_FRAMES": limits.video_max_frames,
        }
        library = sys.modules[_QWEN]
        for option, pixels, variable, least_tokens in (
            ("image_max_pixels", limits.image_max_pixels, "MIN_PIXELS", library.IMAGE_MIN_TOKEN_NUM),
            ("video_max_pixels", limits.video_max_pixels, "VIDEO_MIN_PIXELS", library.VIDEO_MIN_TOKEN_NUM),
        ):
            least = least_tokens * pixels_per_token
            if pixels and pixels < least:
                raise StreamError(
                    f"per_dataset has {option}: {pixels}, but ms-swift's minimum for this model is {least} pixels. "
                    f"Raise {option}, or set the environment variable {variable} to {pixels} or less."
                )
        return {name: value for name, value in values.items() if value}

    @cached_property
    def _uses_qwen_vl_utils(self) -> bool:
        """Whether the template resizes with qwen-vl-utils.

        Templates do not expose this, so the test encodes a blank image under two limits and compares the token counts.
        """
        library = sys.modules.get(_QWEN)
        if not hasattr(library, "IMAGE_MAX_TOKEN_NUM"):
            return False
        shape = Shape(320, 320)
        image = Media("image", None, PLACEHOLDERS["image"], shape=shape, target=shape, blank=True)
        row = Row(({"role": "user", "content": image.placeholder}, {"role": "assistant", "content": "Yes."}), (image,))

        def count_at(tokens: int) -> int:
            with assigned(library, "IMAGE_MIN_TOKEN_NUM", tokens), assigned(library, "IMAGE_MAX_TOKEN_NUM", tokens):
                return self._count(row)

        return count_at(16) != count_at(64)
