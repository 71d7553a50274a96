"""Encodes a row with ms-swift's own template, with the template's truncation turned off."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch

from vlm_data_plugin.config import MediaLimits
from vlm_data_plugin.errors import BadRow, OverlongRow, Reason, StreamError
from vlm_data_plugin.fitting.placeholders import reveal_placeholders
from vlm_data_plugin.hosts.feature_check import FeatureCheck, audio_window_of
from vlm_data_plugin.hosts.normalising import normalising_late
from vlm_data_plugin.hosts.pairs import SIDES, rejected_of, with_rejected
from vlm_data_plugin.hosts.swift.audio import reading_true_audio
from vlm_data_plugin.hosts.swift.frame_plan import RowVideos
from vlm_data_plugin.hosts.swift.media_limits import Limiter
from vlm_data_plugin.hosts.swift.pairs import has_second_prompt
from vlm_data_plugin.hosts.swift.patches import Patches
from vlm_data_plugin.hosts.swift.rows import PLACEHOLDERS, to_inputs
from vlm_data_plugin.hosts.swift.templates import need_of
from vlm_data_plugin.hosts.swift.versions import INFERENCE_MODE, Template
from vlm_data_plugin.hosts.swift.videos import (
    SEGMENT,
    explaining_missing_frames,
    frame_limit_setting,
    marked,
    obey_pixel_limits,
    segment_of,
    showing_at_most,
)
from vlm_data_plugin.log import logger
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.media.frame_cache import NO_FRAME_CACHE, FrameCache
from vlm_data_plugin.media.images import render_image
from vlm_data_plugin.media.render import as_path, render_video
from vlm_data_plugin.media.video_writer import in_common_codec, seekable, write_blank_video
from vlm_data_plugin.patching import assigned, require
from vlm_data_plugin.protocols import Encoder, image_bytes
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import (
    IGNORED_LABEL,
    KINDS,
    Batch,
    Columns,
    Encoded,
    Features,
    Kind,
    Media,
    MediaSource,
    Row,
    Shape,
    Tokenized,
    describe,
    text_of,
)

_NO_LIMIT = 2**40

# Templates do not expose how they sample a video, so estimates use these typical values.
_PIXEL_FEATURES = ("pixel_values", "pixel_values_videos")
_USUAL_FPS = 2
_USUAL_MOST_FRAMES = 768
_USUAL_FRAME_PIXELS = 448 * 448


class TemplateEncoder(Encoder):
    """An encoder that returns the same features as ms-swift's template.

    Templates work directly on pixels, so `encode` decodes the media.

    Args:
        template: The run's template, which the collator uses too.
        for_generation: Whether the rows are for `--predict_with_generate`. The trainer then expects rows that are not
            encoded, so encoding serves only to check and fit the rows.
        pack_length: The most tokens in a pack. A value turns packing on in `template`, and so in the collator.
        frame_cache: Stores decoded video frames.
    """

    most_video_seconds = _USUAL_MOST_FRAMES / _USUAL_FPS
    faster_kinds = ("image", "video")
    decodes_to_count = True

    def __init__(
        self,
        template: Template,
        for_generation: bool = False,
        pack_length: int | None = None,
        frame_cache: FrameCache = NO_FRAME_CACHE,
    ) -> None:
        require(Patches.library(), template, "encode", "_tokenize", "max_length", "use_model")
        obey_pixel_limits()
        self._template = template
        self._frame_cache = frame_cache
        self._for_generation = for_generation
        self._limiter = Limiter(template, lambda row: len(self.encode(row).tokens))
        self._limits = MediaLimits()
        if template.use_megatron and template.sequence_parallel_size > 1:  # that size is Megatron's context parallelism
            self.sequence_multiple = 2 * template.sequence_parallel_size
            Patches.PAD_SEQUENCES.wrap(_pad_copies, on=template)
        in_a_pack = pack_length and pack_length - pack_length % self.sequence_multiple
        self.limit = min(template.max_length or _NO_LIMIT, in_a_pack or _NO_LIMIT)
        if pack_length:
            self.pack_length = pack_length
            template.packing = template.padding_free = True
        self.sequences_per_row = max(self.sequences_per_row, 1 + (template.mode == "rlhf"))
        self.pads = not template.padding_free
        self.drop_oldest = template.truncation_strategy == "left"
        self.grounds_in_pixels = template.norm_bbox == "none"
        self.frame_limit_setting = frame_limit_setting(template)
        self.audio_window = audio_window_of(template.processor)
        self.hears_videos = bool(getattr(template, "use_audio_in_video", False))
        self.in_process = for_generation or need_of(template).rules_out_workers
        if self.in_process:
            reason = "the rows are for generation" if for_generation else "the template may run a neural network"
            logger.debug("%s encodes rows in the rank, with no workers: %s", type(template).__name__, reason)
        ids = [token for token in template.placeholder_tokens if isinstance(token, int) and token >= 0]
        self._check = FeatureCheck(template.processor, template.tokenizer.convert_ids_to_tokens(ids))

    def encode(self, row: Row) -> Encoded:
        self._check.check_text(row)
        takes_pairs = self._template.mode == "rlhf"
        if self._template.task_type == "seq_cls" and not takes_pairs:
            self._check_classes(row.fields.get("label"))
        media = {kind: [self._open(item) for item in row.of_kind(kind)] for kind in KINDS}
        # A synthetic row that measures media has no rejected side, but the template requires a pair.
        if takes_pairs and not rejected_of(row) and not has_second_prompt(row):
            row = with_rejected(row, row.messages[-1:])
        try:
            features = self._run_template(row, media)
        except BadRow:
            videos = list(map(_for_any_reader, row.of_kind("video"), media["video"]))
            if videos == media["video"]:
                raise
            media["video"] = videos
            features = self._run_template(row, media)
        if self._for_generation:
            plain = to_inputs(row.with_text(lambda message: reveal_placeholders(text_of(message))), media)
            return Encoded(features["input_ids"], True, lambda: plain)
        return self._encoded(row, features, media)

    def _encoded(self, row: Row, features: Features, media: Columns) -> Encoded:
        """Returns the encoding of a row, from the template's `features` for the row's opened `media`."""
        if self._template.mode == "rlhf":
            return self._pair(row, features)
        if self._template.task_type == "seq_cls":
            return Encoded(features["input_ids"], "labels" in features, lambda: features)
        trains = has_labels(features.get("labels", ()))
        return Encoded(features["input_ids"], trains, lambda: features, sides=[self._side(features, "")])

    def shares_media(self, row: Row) -> bool:
        return not has_second_prompt(row)

    def limit_setting(self, tokens: int) -> str:
        return f"--max_length {'and --packing_length ' if self.pack_length else ''}to {tokens}"

    def _check_classes(self, label: object) -> None:
        """Raises BadRow if a classification label is not one of the model's classes.

        Such a label would crash the step, index from the end if negative, or be rounded down if fractional.
        """
        config = self._template.config
        if label is not None and config.problem_type != "regression":
            classes = label if isinstance(label, list) else [label]
            if config.problem_type == "single_label_classification":
                classes = [int(label) if isinstance(label, str) and label.strip().isdecimal() else label]
            if not all(each in range(config.num_labels) for each in classes):
                detail = f"the row's label is {label!r:.50}, but --num_labels allows only 0 to {config.num_labels - 1}."
                raise BadRow(Reason.MALFORMED_RECORD, detail)

    def _decoding_once(self, videos: list[Media], opened: list[MediaSource]) -> AbstractContextManager[None]:
        """Returns a context in which each video file is decoded only once, if the self-check has allowed that."""
        sources = {
            path: video.source
            for video, path in zip(videos, opened, strict=True)
            if isinstance(path, str) and not video.blank  # a blank video is cheap to read and not worth caching
        }
        if not sources or not self._is_faster("video"):
            return nullcontext()
        return RowVideos(self._template, sources, self._frame_cache).decoded_once()

    def _is_faster(self, kind: Kind) -> bool:
        return self.decoding_of(kind) in ("exact", "fast")

    def _run_template(self, row: Row, media: Columns) -> Features:
        """Runs the template with no length limit, and turns the template's errors into BadRow."""
        template, inputs = self._template, to_inputs(row, media)
        # Images are already decoded, so any file that the template fails to read is a video or audio file.
        unread = next((describe(item.source) for item in row.media if item.kind != "image"), None)
        with ExitStack() as settings:
            settings.enter_context(self._decoding_once(row.of_kind("video"), media["video"]))
            settings.enter_context(reading_true_audio(template, row, media["video"]))
            settings.enter_context(explaining_missing_frames(row))
            settings.enter_context(blaming_the_row(Reason.REJECTED_BY_TEMPLATE, unread))
            settings.enter_context(assigned(template, "max_length", None))
            settings.enter_context(Patches.TOKENIZE.wrapped(_tokenize, on=template))
            if self._for_generation:  # encode only the prompt, as the trainer will
                settings.enter_context(assigned(template, "mode", INFERENCE_MODE))
                if inputs["messages"][-1]["role"] == "assistant":
                    inputs["messages"].pop()
            features: Features = template.encode(inputs, return_length=True)
        return features

    def _pair(self, row: Row, features: Features) -> Encoded:
        """Returns the encoding of a preference pair. Raises OverlongRow for a long pair that cannot be fitted."""
        # The features for a reward model have no labels, and need none.
        trains = "chosen_labels" not in features or has_labels(features["chosen_labels"])
        encoded = Encoded.of_sides([self._side(features, f"{name}_") for name in SIDES], trains, lambda: features)
        length = len(encoded.tokens)
        if length > self.limit and has_second_prompt(row):
            detail = (
                f"the pair has {length:,} tokens, which is over the length limit. The pair cannot be shortened, "
                "because the rejected side has its own prompt or media."
            )
            raise OverlongRow(Reason.CANNOT_BE_FITTED, detail, None, length)
        return encoded

    def _side(self, features: Features, prefix: str) -> Tokenized:
        """Returns the sequence whose feature names start with `prefix`, such as `chosen_`."""
        labels = None if self._template.is_encoder_decoder else features.get(f"{prefix}labels")
        return Tokenized(
            features[f"{prefix}input_ids"], labels, features.get(f"{prefix}loss_scale"), prefix.rstrip("_")
        )

    def shown_shape(self, media: Media, row: Row) -> Shape | None:
        settings = row.media_settings
        if media.shape and media.is_video_file and settings.keys() & SEGMENT and self._reads_segments:
            return segment_of(media.shape, settings)
        return media.shape

    @cached_property
    def _reads_segments(self) -> bool:
        """Whether the template obeys a row's `video_start` and `video_end`. Most templates show the whole video.

        The test encodes a blank video twice. A template that obeys produces fewer tokens for a segment.
        """
        video = Media("video", ScratchPath(), PLACEHOLDERS["video"])
        write_blank_video(video.source.file, Shape(64, 64, frames=16, seconds=15, has_audio=self.hears_videos))
        messages = {"role": "user", "content": video.placeholder}, {"role": "assistant", "content": "Yes."}
        sampling = {"fps": 1, "max_frames": 16}  # overrides the environment variables
        whole = Row(messages, (video,), media_settings=sampling)
        segment = Row(messages, (video,), media_settings=sampling | {"video_end": 2})
        return len(self.encode(segment).tokens) < len(self.encode(whole).tokens)

    def _open(self, media: Media) -> MediaSource:
        """Returns the image, video or audio in the form that the template is given."""
        if media.is_video_file and media.shape and media.shape.seconds and not media.blank:
            return marked(as_path(seekable(media.source, media.shape)), media)
        if media.kind == "video":
            return marked(render_video(media), media)
        if media.kind == "audio":
            return as_path(media.source)
        if not self._for_generation and self._template.load_images:
            return render_image(media, self.decoding_of("image"))
        image = render_image(media)  # decode the whole file, to validate it before passing on its path
        is_unchanged_file = isinstance(media.source, str) and not media.target and not media.blank
        return media.source if is_unchanged_file else image

    def _require_own_limits(self, limits: MediaLimits) -> None:
        """Raises StreamError if a dataset cannot have media limits of its own."""
        if self._for_generation:  # the trainer encodes the row again, without these limits
            raise StreamError(
                f"--predict_with_generate cannot obey {', '.join(limits.given())} in per_dataset. "
                "Set --val_dataset to a dataset that has no media limits in per_dataset."
            )

    @contextmanager
    def limited_to(self, limits: MediaLimits) -> Iterator[None]:
        self._require_own_limits(limits)
        with self._limiter.applying(limits), assigned(self, "_limits", limits):
            yield

    def showing_at_most(self, frames: int) -> AbstractContextManager[None]:
        return showing_at_most(self._template, frames)

    @contextmanager
    def shortcuts(self) -> Iterator[None]:
        kinds = [kind for kind in self.faster_kinds if self._is_faster(kind)]
        processors = [getattr(self._template.processor, f"{kind}_processor", None) for kind in kinds]
        collating = Patches.COLLATE_MEDIA.wrapped(_collate_media) if kinds else nullcontext()
        with normalising_late(*processors), collating:
            yield

    def footprint(self, media: Media) -> int:
        shape = media.shape
        if not shape:
            return 0
        pixels, limits = shape.width * shape.height, self._limits
        if media.kind == "image":
            most = limits.image_max_pixels or self._template.max_pixels or float(os.environ.get("MAX_PIXELS", "inf"))
            return image_bytes(pixels, most)
        frames = min(shape.frames, limits.video_max_frames or _USUAL_MOST_FRAMES)
        sampled = math.ceil(shape.seconds * (limits.video_fps or _USUAL_FPS))
        if sampled:
            frames = min(frames, sampled)
        return frames * image_bytes(pixels, limits.video_max_pixels or _USUAL_FRAME_PIXELS)

    def verify_row(self, row: Row, tokens: Sequence[int]) -> None:
        self._check.check_row(row, tokens)

    def verify(self, batch: Batch) -> None:
        self._check.check_batch(batch)


def _for_any_reader(video: Media, opened: MediaSource) -> MediaSource:
    """Returns a copy of the video in a common codec, or `opened` if the codec cannot be the problem.

    The template's reader may lack the original codec. For example, decord cannot decode AV1.
    """
    copy = in_common_codec(video.source) if video.is_video_file and not video.blank else None
    return marked(copy, video) if copy else opened


def has_labels(labels: Sequence[int]) -> bool:
    """Returns whether any token is in the loss."""
    return any(label != IGNORED_LABEL for label in labels)


def _collate_media(stock: Callable[..., Batch], template: Template, rows: list[Features]) -> Batch:
    """Collates the media of a micro-batch, but does not copy the pixels of a single row.

    For a large photo, that copy would take 5% of the row's CPU time.
    """
    if len(rows) > 1:
        return stock(template, rows)
    pixels = {name: rows[0][name] for name in _PIXEL_FEATURES if torch.is_tensor(rows[0].get(name))}
    batch = stock(template, [rows[0] | {name: values[:0] for name, values in pixels.items()}])
    return batch | {name: values.contiguous() for name, values in pixels.items()}


def _pad_copies(stock: Callable[[list[Features]], None], rows: list[Features]) -> None:
    for row in rows:
        row.update({name: list(value) for name, value in row.items() if isinstance(value, list)})
    stock(rows)


def _tokenize(stock: Callable[..., list[int]], text: object, **kwargs: Any) -> list[int]:
    """Restores placeholders that are only literal text, and then calls the template's own `_tokenize`."""
    return stock(reveal_placeholders(text) if isinstance(text, str) else text, **kwargs)
