"""Encodes a row with LLaMA-Factory's own template and dataset processor, with truncation turned off."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from llamafactory.data import Template, loader
from llamafactory.extras.constants import IGNORE_INDEX
from llamafactory.hparams import DataArguments
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from vlm_data_plugin.config import MediaLimits
from vlm_data_plugin.errors import BadRow, Reason, StreamError
from vlm_data_plugin.hosts.feature_check import FeatureCheck, audio_window_of
from vlm_data_plugin.hosts.grounding import grounds_in_pixels
from vlm_data_plugin.hosts.llamafactory.counting import counting_plugin, dummy_tokens
from vlm_data_plugin.hosts.llamafactory.decoding import LIMITS, Decoder
from vlm_data_plugin.hosts.llamafactory.patches import Patches
from vlm_data_plugin.hosts.llamafactory.rows import to_columns
from vlm_data_plugin.hosts.llamafactory.tile_order import keeping_tile_order, visual_features
from vlm_data_plugin.hosts.llamafactory.versions import fixing_packs
from vlm_data_plugin.hosts.normalising import normalising_late
from vlm_data_plugin.hosts.pairs import SIDES, rejected_of, with_rejected
from vlm_data_plugin.media.faults import blaming_the_row
from vlm_data_plugin.media.frame_cache import NO_FRAME_CACHE, FrameCache
from vlm_data_plugin.media.images import SizeOnly
from vlm_data_plugin.patching import assigned
from vlm_data_plugin.protocols import Encoder, image_bytes
from vlm_data_plugin.types import KINDS, Batch, Columns, Encoded, Features, Kind, Media, MediaSource, Row, Tokenized

_NO_CUTOFF = 2**40


class TemplateEncoder(Encoder):
    """Produces the same features as the host's dataset processor, with media that the collator need not decode again.

    Unless `counting_method` is "pixels", the tokens of images are counted from their sizes, and the images are decoded
    only by `Encoded.load`.

    Args:
        template: The host's template. Its `mm_plugin` is replaced by a copy that accepts prepared media, because the
            host's collator uses the same template.
        tokenizer: The model's tokenizer.
        processor: The model's processor, or None for a text-only model.
        data_args: The host's data settings, such as `cutoff_len` and `packing`.
        stage: "sft", "kto", or "rm" for preference pairs.
        frame_cache: Stores decoded video frames.
    """

    pad_multiple = 8
    frame_limit_setting = LIMITS["video_max_frames"]
    faster_kinds = ("image", "video")

    def __init__(
        self,
        template: Template,
        tokenizer: PreTrainedTokenizerBase,
        processor: ProcessorMixin | None,
        data_args: DataArguments,
        stage: str = "sft",
        frame_cache: FrameCache = NO_FRAME_CACHE,
    ) -> None:
        self.limit = data_args.cutoff_len
        self.grounds_in_pixels = grounds_in_pixels(processor)
        self.most_video_seconds = _most_video_seconds(processor)
        self.audio_window = audio_window_of(processor)
        self._reserved_tokens = int(bool(data_args.packing))  # the host lowers cutoff_len by one when it packs
        self._takes_pairs = stage == "rm"
        self.sequences_per_row = 1 + self._takes_pairs
        self._processor = processor
        self._decoder = Decoder(keeping_tile_order(template.mm_plugin), processor, frame_cache)
        template.mm_plugin = self._decoder.plugin
        self._check = FeatureCheck(processor, (getattr(template.mm_plugin, f"{kind}_token") for kind in KINDS))
        self._dummy_tokens = cache(partial(dummy_tokens, template.mm_plugin, tokenizer, processor))

        if data_args.packing and stage == "sft":
            self.pack_length = data_args.cutoff_len
            self._packer = loader._get_dataset_processor(data_args, stage, template, tokenizer, processor)

        # Change only copies, because the collator and the packer continue to use the originals.
        template, data_args = copy.copy(template), copy.copy(data_args)
        data_args.packing = False
        data_args.cutoff_len = _NO_CUTOFF
        template.mm_plugin = counting_plugin(template.mm_plugin, processor)
        self.counting_method = template.mm_plugin.method
        self.decodes_to_count = self.counting_method == "pixels"
        self._dataset_processor_arguments = data_args, stage, template, tokenizer, processor
        self._dataset_processor = loader._get_dataset_processor(*self._dataset_processor_arguments)

    def for_generation(self) -> "TemplateEncoder":
        """Returns a copy of this encoder for `predict_with_generate`.

        The copy encodes the prompt and the answer separately, and accepts a row that has no answer. Only the prompt
        counts against the length limit.
        """
        encoder = copy.copy(self)
        encoder._dataset_processor = loader._get_dataset_processor(*self._dataset_processor_arguments, do_generate=True)
        encoder.keeps_prompts = True
        return encoder

    def encode(self, row: Row) -> Encoded:
        self._check.check_text(row)
        conversation = [message for message in row.messages if message["role"] != "system"]
        has_answer = len(conversation) % 2 == 0
        if not has_answer and not self.keeps_prompts:
            raise BadRow(Reason.NO_LABELS, "the row has no answer to learn from.")
        media = {kind: [self._for_counting(item) for item in row.of_kind(kind)] for kind in KINDS}
        if self._takes_pairs and not rejected_of(row):  # a synthetic row, used to measure media, has no rejected answer
            row = with_rejected(row, row.messages[-1:])
        with blaming_the_row(Reason.REJECTED_BY_TEMPLATE):
            features = self._features_of(row, media)

        def load() -> Features:
            images = [
                self._open(item) if isinstance(counted, SizeOnly) else counted
                for item, counted in zip(row.of_kind("image"), media["image"], strict=True)
            ]
            videos = [self._decoder.finish(video) for video in media["video"]]
            return features | visual_features(self._decoder.plugin, row, images, videos)

        return self._encoded(features, load)

    def _features_of(self, row: Row, media: Columns) -> Features:
        columns = self._dataset_processor.preprocess_dataset(to_columns(row, media))
        return {name: values[0] for name, values in columns.items()}

    def _encoded(self, features: Features, load: Callable[[], Features]) -> Encoded:
        if self._takes_pairs:
            sides = [Tokenized(features[f"{side}_input_ids"], features[f"{side}_labels"], name=side) for side in SIDES]
            return Encoded.of_sides(sides, _has_labels(features["chosen_labels"]), load)
        if self.keeps_prompts:
            return Encoded(features["input_ids"], True, load)
        return Encoded(features["input_ids"], _has_labels(features["labels"]), load, labels=features["labels"])

    def limit_setting(self, tokens: int) -> str:
        return f"cutoff_len to {tokens + self._reserved_tokens}"

    def added_tokens(self, row: Row) -> int:
        """Returns the tokens of the dummy media that the collator may add to this row.

        The collator adds a dummy image to a batch with no image or video, and dummy audio to a batch with no audio.
        """
        kinds = {media.kind for media in row.media}
        image = 0 if kinds & {"image", "video"} else self._dummy_tokens("image")
        return image + (0 if "audio" in kinds else self._dummy_tokens("audio"))

    def pack(self, rows: list[Features]) -> Features:
        """Joins encoded rows into one pack with the host's own packing code.

        That code expects conversations, and encodes them itself. So it gets empty conversations, and its encoding
        method is patched to return the tokens of `rows`.
        """
        encoded = iter(rows)
        columns = {f"_{kind}s": [row[f"{kind}s"] for row in rows] for kind in KINDS}
        columns |= {name: [[None]] * len(rows) for name in ("_prompt", "_response", "_system", "_tools")}

        def next_row(**_: Any) -> tuple[list[int], list[int]]:
            row = next(encoded)
            return row["input_ids"], row["labels"]

        with Patches.ENCODE_FOR_PACK.replaced(next_row, on=self._packer):
            return {name: pack for name, (pack,) in self._packer.preprocess_dataset(columns).items()}

    def order_in_pack(self, lengths: Sequence[int]) -> Sequence[int]:
        """The host takes the longest row first, and of two rows with the same length the later row."""
        return sorted(range(len(lengths)), key=lengths.__getitem__)[::-1]

    def _for_counting(self, media: Media) -> MediaSource:
        """Returns a `SizeOnly` stand-in for an image that can be counted by its size, and otherwise opens the media."""
        shape = media.target or media.shape
        if media.kind == "image" and self.counting_method != "pixels" and shape:
            return SizeOnly((shape.width, shape.height))
        return self._open(media)

    def _open(self, media: Media) -> MediaSource:
        return self._decoder.open(media, self.decoding_of(media.kind))

    @contextmanager
    def limited_to(self, limits: MediaLimits) -> Iterator[None]:
        """Sets one dataset's media limits on the processor, which is where the multimodal plugin reads them.

        The collator needs no such limits, because it passes prepared media through unchanged.

        Raises:
            StreamError: If the template cannot apply one of the limits.
        """
        with ExitStack() as settings:
            for name, value in limits.given().items():
                kind: Kind = "image" if name.startswith("image") else "video"
                if not getattr(self._decoder.plugin, f"{kind}_token") or self._decoder.settings(kind) is None:
                    raise StreamError(
                        f"This template cannot apply {name} to a single dataset. Remove that option from per_dataset."
                    )
                settings.enter_context(assigned(self._processor, LIMITS[name], value))
            settings.enter_context(assigned(self, "most_video_seconds", _most_video_seconds(self._processor)))
            yield

    def showing_at_most(self, frames: int) -> AbstractContextManager[None]:
        return assigned(self._processor, self.frame_limit_setting, frames)

    @contextmanager
    def shortcuts(self) -> Iterator[None]:
        kinds = [kind for kind in self.faster_kinds if self.decoding_of(kind) in ("exact", "fast")]
        processors = [getattr(self._processor, f"{kind}_processor", None) for kind in kinds]
        with normalising_late(*processors), fixing_packs():
            yield

    def footprint(self, media: Media) -> int:
        shape = media.shape
        if not shape:
            return 0
        frames, processor = shape.frames, self._processor
        if shape.seconds:
            frames = min(frames, getattr(processor, "video_maxlen", 128))
            frames = min(frames, math.ceil(shape.seconds * getattr(processor, "video_fps", 2)))
        return frames * image_bytes(shape.width * shape.height, getattr(processor, f"{media.kind}_max_pixels", 0))

    def verify_row(self, row: Row, tokens: Sequence[int]) -> None:
        self._check.check_row(row, tokens)

    def verify(self, batch: Batch) -> None:
        self._check.check_batch(batch)


def _most_video_seconds(processor: ProcessorMixin | None) -> float:
    """Returns the duration in seconds at which a video reaches the processor's limit on frames."""
    return float(getattr(processor, "video_maxlen", math.inf) / (getattr(processor, "video_fps", None) or 1))


def _has_labels(labels: list[int]) -> bool:
    """Returns whether any token is in the loss. The first label does not count, because no token predicts it."""
    return labels[1:].count(IGNORE_INDEX) < len(labels) - 1
