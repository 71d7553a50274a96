"""Encodes a row with ms-swift's own template, never letting it truncate."""

import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

from vlm_data_plugin.errors import OverlongRow
from vlm_data_plugin.fit.placeholders import reveal
from vlm_data_plugin.fit.row import Row, text_of
from vlm_data_plugin.hosts.hf.features import FeatureCheck
from vlm_data_plugin.hosts.hf.normalising import normalising_late
from vlm_data_plugin.hosts.seams import assigned, replaced, require
from vlm_data_plugin.hosts.swift.pairs import has_second_prompt
from vlm_data_plugin.hosts.swift.rows import to_inputs
from vlm_data_plugin.media.images import render_image
from vlm_data_plugin.media.item import KINDS, Media, describe
from vlm_data_plugin.media.render import as_path, render_video
from vlm_data_plugin.media.video import require_whole
from vlm_data_plugin.memory.footprint import picture_bytes
from vlm_data_plugin.pipeline.encoder import IGNORED_LABEL, Encoded, Encoder, Features, blaming_the_row

# These ask for the model only to compute position ids, which needs no weights and no GPU.
_SAFE_IN_WORKERS = {"Qwen2VLTemplate", "GLM4vPackingTemplateMixin"}
_USUAL_FPS, _USUAL_MOST_FRAMES, _USUAL_FRAME_PIXELS = 2, 768, 448 * 448


class TemplateEncoder(Encoder):
    faster_kinds = ("image",)

    def __init__(self, template: Any, for_generation: bool = False, pack_length: int | None = None) -> None:
        """For generation the trainer wants rows that are not encoded, so encoding only checks and fits them."""
        require("ms-swift", template, "encode", "_tokenize", "max_length", "use_model")
        self._template = template
        self._for_generation = for_generation
        self.limit = min(template.max_length or 2**40, pack_length or 2**40)
        if pack_length:
            self.pack_length, template.packing, template.padding_free = pack_length, True, True
        self.drop_oldest = for_generation or template.truncation_strategy == "left"
        self.in_process = for_generation or needs_weights(template)
        ids = [token for token in template.placeholder_tokens if isinstance(token, int) and token >= 0]
        self._check = FeatureCheck(template.processor, template.tokenizer.convert_ids_to_tokens(ids))

    def encode(self, row: Row) -> Encoded:
        self._check.check_text(row)
        template = self._template
        media = {kind: [self._open(item) for item in row.of_kind(kind)] for kind in KINDS}
        takes_pairs = template.mode == "rlhf"
        if takes_pairs and not row.rejected and not has_second_prompt(row):  # one that was made up to measure media
            row = replace(row, rejected=row.messages[-1:])
        inputs = to_inputs(row, media)
        unread = next((describe(item.source) for item in row.media if item.kind != "image"), None)
        with ExitStack() as settings, blaming_the_row("rejected by the template", unread):
            settings.enter_context(assigned(template, "max_length", None))
            settings.enter_context(replaced(template, "_tokenize", _tokenize))
            thinned = [item.target.frames for item in row.of_kind("video") if item.target]
            if thinned and hasattr(template, "video_segments"):  # it takes that many frames, however few there are
                settings.enter_context(assigned(template, "video_segments", min(template.video_segments, *thinned)))
            features = template.encode(inputs, return_length=True)
        if self._for_generation:
            plain = to_inputs(row.with_text(lambda message: reveal(text_of(message))), media)
            return Encoded(features["input_ids"], True, lambda: plain)
        if takes_pairs:
            return self._pair(row, features)
        return Encoded(features["input_ids"], _has_labels(features.get("labels", ())), lambda: features)

    def _pair(self, row: Row, features: Features) -> Encoded:
        shorter, longer = sorted([features["chosen_input_ids"], features["rejected_input_ids"]], key=len)
        if len(longer) > self.limit and has_second_prompt(row):
            detail = f"it has {len(longer):,} tokens, and its rejected side has a prompt or media of its own."
            raise OverlongRow("cannot be fitted", detail)
        has_labels = "chosen_labels" not in features or _has_labels(features["chosen_labels"])  # rewards have none
        return Encoded(longer, has_labels, lambda: features, len(shorter))

    def _open(self, media: Media) -> Any:
        if media.kind == "video" and media.shape and media.shape.seconds and not media.target:
            require_whole(media.source, media.shape)
        if media.kind != "image":
            return render_video(media) if media.kind == "video" else as_path(media.source)
        if not self._for_generation and self._template.load_images:
            return render_image(media, self.decoding)
        image = render_image(media)  # in full, to be sure of the file before its path is passed on
        return media.source if isinstance(media.source, str) and not media.target and not media.blank else image

    def shortcuts(self) -> AbstractContextManager[None]:
        is_on = self.decoding in ("exact", "fast")
        return normalising_late(getattr(self._template.processor, "image_processor", None) if is_on else None)

    def footprint(self, media: Media) -> int:
        if not (shape := media.shape):
            return 0
        pixels = shape.width * shape.height
        if media.kind == "image":
            return picture_bytes(pixels, self._template.max_pixels or float(os.environ.get("MAX_PIXELS", "inf")))
        frames = min(shape.frames, math.ceil(shape.seconds * _USUAL_FPS) or shape.frames, _USUAL_MOST_FRAMES)
        return frames * picture_bytes(pixels, _USUAL_FRAME_PIXELS)

    def verify(self, batch: Any) -> None:
        self._check.check_batch(batch)


def needs_weights(template: Any) -> bool:
    return template.use_model and not any(kind.__name__ in _SAFE_IN_WORKERS for kind in type(template).__mro__)


def _has_labels(labels: Sequence[int]) -> bool:
    return any(label != IGNORED_LABEL for label in labels)


def _tokenize(stock: Any, text: Any, **kwargs: Any) -> Any:
    return stock(reveal(text) if isinstance(text, str) else text, **kwargs)
