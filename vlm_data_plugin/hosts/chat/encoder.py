"""An encoder and a collator for any Hugging Face processor that has a chat template."""

from typing import TYPE_CHECKING, Any

import torch
from transformers.audio_utils import load_audio

from vlm_data_plugin.errors import Reason, StreamError
from vlm_data_plugin.hosts.chat.labels import labels_for, unmarked, with_answers_marked
from vlm_data_plugin.hosts.chat.rows import messages_with, open_media, with_system_prompt
from vlm_data_plugin.hosts.chat.videos import sampled
from vlm_data_plugin.hosts.feature_check import FeatureCheck
from vlm_data_plugin.hosts.normalising import normalising_late
from vlm_data_plugin.media.faults import blaming_the_file, blaming_the_row
from vlm_data_plugin.media.frame_cache import NO_FRAME_CACHE
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.types import IGNORED_LABEL, KINDS, Batch, Encoded, Features, Media, MediaSource, Row

if TYPE_CHECKING:
    from transformers import ProcessorMixin

_FPS = 2
_MOST_FRAMES = 64


class ChatEncoder(Encoder):
    """Encodes a row with the processor's chat template. `collate` makes a batch of such rows.

    The answers are labelled, each with the token that ends its turn. A video file is sampled at 2 frames a second,
    and at most 64 in all.
    """

    frame_list_fps = _FPS
    most_video_seconds = _MOST_FRAMES / _FPS
    faster_kinds = ("image", "video")
    decodes_to_count = True
    _frame_cache = NO_FRAME_CACHE  # until `open_dataset` gives it that of its options

    def __init__(self, processor: "ProcessorMixin", max_length: int) -> None:
        if not getattr(processor, "chat_template", None):
            raise StreamError(f"{type(processor).__name__} has no chat template. Set `chat_template` on it.")
        self.limit = max_length
        self._processor = processor
        self._tokenizer = processor.tokenizer
        self._check = FeatureCheck(processor)
        tokens = [getattr(processor, f"{kind}_token", None) for kind in KINDS]
        self._media_tokens = set(self._tokenizer.convert_tokens_to_ids([str(token) for token in tokens if token]))

    def encode(self, row: Row) -> Encoded:
        row = with_system_prompt(row)
        self._check.check_text(row)
        messages = messages_with(row, lambda media: open_media(media, self.decoding_of(media.kind)))
        parts = [part for message in messages for part in message["content"]]
        images, videos, sounds = ([part[kind] for part in parts if part["type"] == kind] for kind in KINDS)
        media = self._media_inputs(images, videos, sounds)
        faster = [kind for kind in self.faster_kinds if self.decoding_of(kind) in ("exact", "fast")]
        processors = [getattr(self._processor, f"{kind}_processor", None) for kind in faster]
        # Here and not in `shortcuts`, so that a script's own collator meets nothing that is patched.
        with normalising_late(*processors), blaming_the_row(Reason.REJECTED_BY_TEMPLATE):
            marked = self._processor.apply_chat_template(with_answers_marked(messages), tokenize=False)
            text = unmarked(marked)
            bos = self._tokenizer.bos_token
            has_bos = bool(bos) and text.startswith(bos)  # some templates write it themselves
            features = dict(self._processor(text=[text], **media, add_special_tokens=not has_bos, return_tensors="pt"))
        tokens = features["input_ids"][0].tolist()
        labels = labels_for(tokens, marked, self._tokenizer, self._media_tokens)
        features["labels"] = torch.tensor([labels])
        return Encoded(tokens, any(label != IGNORED_LABEL for label in labels), lambda: features, labels=labels)

    def collate(self, rows: list[Features]) -> dict[str, Any]:
        """For the trainer's `data_collator`. It pads on the right."""
        fillers = {"input_ids": self._tokenizer.pad_token_id or 0, "labels": IGNORED_LABEL}
        names = dict.fromkeys(name for row in rows for name in row)
        return {
            name: _joined([torch.as_tensor(row[name]) for row in rows if name in row], fillers.get(name, 0))
            for name in names
        }

    def footprint(self, media: Media) -> int:
        frames = media.shape.frames if media.shape else 1
        return super().footprint(media) * (frames if media.is_frame_list else min(frames, _MOST_FRAMES))

    def verify(self, batch: Batch) -> None:
        self._check.check_batch(batch)

    def _media_inputs(
        self, images: list[MediaSource], videos: list[MediaSource], sounds: list[MediaSource]
    ) -> dict[str, Any]:
        """The processor's arguments for them."""
        inputs: dict[str, Any] = {"images": [images]} if images else {}
        if videos:
            cache = self._frame_cache if self.decoding_of("video") in ("exact", "fast") else NO_FRAME_CACHE
            frames, metadata = zip(*(sampled(video, _FPS, _MOST_FRAMES, cache) for video in videos), strict=True)
            inputs |= {"videos": list(frames), "video_metadata": list(metadata), "do_sample_frames": False}
        for sound in sounds:
            with blaming_the_file(sound):
                inputs.setdefault("audio", []).append(
                    load_audio(sound, self._processor.feature_extractor.sampling_rate)
                )
        return inputs


def _joined(tensors: list[torch.Tensor], filler: int) -> torch.Tensor:
    """End to end along the first axis, and padded along the others."""
    if len(tensors) == 1:
        return tensors[0]
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    joined = tensors[0].new_full((sum(map(len, tensors)), *shape), filler)
    start = 0
    for tensor in tensors:
        stop = start + len(tensor)
        unpadded = [slice(size) for size in tensor.shape[1:]]
        joined[(slice(start, stop), *unpadded)] = tensor
        start = stop
    return joined
