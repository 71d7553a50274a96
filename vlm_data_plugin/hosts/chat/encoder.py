"""An encoder and a collator for any Hugging Face processor that has a chat template."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from transformers.audio_utils import load_audio
from transformers.video_utils import VideoMetadata

from vlm_data_plugin.errors import BadRow, Reason, StreamError
from vlm_data_plugin.hosts.chat import labels
from vlm_data_plugin.hosts.chat.collating import PER_TOKEN, Packer, concatenate, pad_together
from vlm_data_plugin.hosts.chat.rows import messages_with, open_media, with_system_prompt
from vlm_data_plugin.hosts.chat.turns import COMPLETION, PLACEHOLDERS
from vlm_data_plugin.hosts.feature_check import FeatureCheck, audio_window_of
from vlm_data_plugin.hosts.grounding import grounds_in_pixels
from vlm_data_plugin.hosts.normalising import normalising_late
from vlm_data_plugin.hosts.records import parsed_json
from vlm_data_plugin.media.faults import blaming_the_file, blaming_the_row
from vlm_data_plugin.media.frame_cache import NO_FRAME_CACHE, FrameCache, Frames
from vlm_data_plugin.media.video_reader import FrameReader, frame_rate, open_video
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.types import IGNORED_LABEL, KINDS, Batch, Encoded, Features, Media, MediaSource, Row, Shape

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin

_FPS = 2
_MOST_FRAMES = 64
_DUMMY = Shape(64, 64)


class ChatEncoder(Encoder):
    """Encodes rows with a processor's chat template. Pass the `collate` method to the trainer as its `data_collator`.

    Each answer is in the loss, together with the token that ends its turn. Tool calls are in the loss, and their
    results are masked. For a record with a prompt and a completion, the whole completion is in the loss and nothing
    else, as in TRL. A video file is sampled at 2 frames per second, up to 64 frames in total.

    Args:
        processor: A Hugging Face processor that has a chat template.
        max_length: The maximum number of tokens in a row. A longer row is fitted to this limit, or skipped.
        pack_for: The model to train. If it is given, training rows are packed to `max_length`. A batch is then one
            sequence with `position_ids` and no attention mask, so use a batch size of 1 unless the model uses flash
            attention. Qwen2.5-VL, Qwen3-VL, InternVL and LLaVA are supported.
        dummy_image: Whether to add a black image to a batch that has no image or video. The image does not change the
            loss, but its tokens may go beyond `max_length`. Without it, such a batch can hang the other ranks under
            ZeRO-3 or FSDP.

    Raises:
        StreamError: If the processor has no chat template, or the model in `pack_for` is not supported.
    """

    most_video_seconds = _MOST_FRAMES / _FPS
    faster_kinds = ("image", "video")
    decodes_to_count = True
    _frame_cache = NO_FRAME_CACHE  # `open_dataset` replaces this with the cache that the options ask for
    chat_template: str | None = None  # if set, overrides the processor's chat template
    adds_special_tokens = True  # whether the tokenizer adds tokens that the template does not write, such as BOS

    def __init__(
        self,
        processor: "ProcessorMixin",
        max_length: int,
        *,
        pack_for: "PreTrainedModel | None" = None,
        dummy_image: bool = False,
    ) -> None:
        if not getattr(processor, "chat_template", None):
            raise StreamError(f"{type(processor).__name__} has no chat template. Set `chat_template` on it.")
        self.limit = max_length
        self.pack_length = None if pack_for is None else max_length
        self._packer = None if pack_for is None else Packer(pack_for)
        self._adds_dummy = dummy_image
        self.grounds_in_pixels = grounds_in_pixels(processor)
        self.audio_window = audio_window_of(processor)
        self._processor = processor
        self._tokenizer = processor.tokenizer
        self._check = FeatureCheck(processor)
        tokens = [getattr(processor, f"{kind}_token", None) for kind in KINDS]
        self._media_tokens = set(self._tokenizer.convert_tokens_to_ids([str(token) for token in tokens if token]))

    def encode(self, row: Row) -> Encoded:
        """Returns the tokens, labels and features of `row`, without truncation. This decodes all of the row's media.

        Raises:
            BadRow: If the row is malformed, a media file cannot be decoded, or the template or the processor rejects
                the row.
        """
        row = with_system_prompt(row)
        is_plain_text = any(message.get(COMPLETION) == "text" for message in row.messages)
        if is_plain_text and (row.media or len(row.messages) > 2):
            raise BadRow(
                Reason.MALFORMED_RECORD,
                "the row has media or a `system` prompt, so its `prompt` and `completion` must be lists of messages, "
                "not plain text.",
            )
        self._check.check_text(row)
        messages = messages_with(row, lambda media: open_media(media, self.decoding_of(media.kind)))
        parts = [part for message in messages for part in message["content"]]
        images, videos, audios = ([part[kind] for part in parts if part["type"] == kind] for kind in KINDS)
        media = self._media_inputs(images, videos, audios, row)
        faster = [kind for kind in self.faster_kinds if self.decoding_of(kind) in ("exact", "fast")]
        processors = [getattr(self._processor, f"{kind}_processor", None) for kind in faster]
        # The processors are patched here and not in `shortcuts`, so that a script's own collator sees them unpatched.
        with normalising_late(*processors), blaming_the_row(Reason.REJECTED_BY_TEMPLATE):
            has_completion = any(COMPLETION in message for message in row.messages)
            features = (self._completion if has_completion else self._conversation)(row, messages, media)
        label_ids = features["labels"][0].tolist()
        has_labels = any(label != IGNORED_LABEL for label in label_ids)
        return Encoded(features["input_ids"][0].tolist(), has_labels, lambda: features, labels=label_ids)

    def collate(self, rows: list[Any]) -> Batch:
        """Joins encoded rows into a batch. Pass this method to the trainer as its `data_collator`.

        Args:
            rows: The features of each row. With packing, each item is one pack, which is a list of such features.

        Returns:
            A dictionary of model inputs. Rows are padded on the right, and packs are joined into one sequence.
        """
        is_packed = isinstance(rows[0], list)
        rows = [row for pack in rows for row in pack] if is_packed else list(rows)
        needs_dummy = self._adds_dummy and not any("pixel_values" in name for row in rows for name in row)
        if is_packed and self._packer:
            return self._packer([*rows, self._dummy] if needs_dummy else rows)
        if needs_dummy:  # the dummy image goes at the end of a row, where no token in the loss can attend to it
            shortest = min(range(len(rows)), key=lambda number: rows[number]["input_ids"].shape[1])
            rows[shortest] = concatenate([rows[shortest], self._dummy])
        fillers = {"input_ids": self._tokenizer.pad_token_id or 0, "labels": IGNORED_LABEL}
        return pad_together(rows, fillers, self.pad_multiple)

    def added_tokens(self, row: Row) -> int:
        is_visual = any(media.kind != "audio" for media in row.media)
        return self._dummy["input_ids"].shape[1] if self._adds_dummy and not is_visual else 0

    def footprint(self, media: Media) -> int:
        frames = media.shape.frames if media.shape else 1
        return super().footprint(media) * (frames if media.is_frame_list else min(frames, _MOST_FRAMES))

    def verify_row(self, row: Row, tokens: Sequence[int]) -> None:
        self._check.check_row(row, tokens)

    def verify(self, batch: Batch) -> None:
        self._check.check_batch(batch)

    def _conversation(self, row: Row, messages: list[dict[str, Any]], media: dict[str, Any]) -> Features:
        """Returns the features of a conversation, with every answer in the loss."""
        render = self._renderer(row)
        marked = render(labels.with_answers_marked(messages))
        if labels.has_whole_turns(messages):
            marked = labels.with_whole_turns_marked(marked, messages, labels.TurnFrame.of(render))
        text, bos = labels.unmarked(marked), self._tokenizer.bos_token
        has_bos = bool(bos) and text.startswith(bos)  # some templates write it themselves
        features = self._process(text, media, self.adds_special_tokens and not has_bos)
        label_ids = labels.labels_for(features["input_ids"][0].tolist(), marked, self._tokenizer, self._media_tokens)
        return features | {"labels": torch.tensor([label_ids])}

    def _completion(self, row: Row, messages: list[dict[str, Any]], media: dict[str, Any]) -> Features:
        """Returns the features of a prompt and a completion, with only the completion in the loss.

        The prompt is tokenized separately from the completion, as it will be for generation.
        """
        start = next(number for number, message in enumerate(row.messages) if COMPLETION in message)
        if any(part["type"] != "text" for message in messages[start:] for part in message["content"]):
            raise BadRow(Reason.MALFORMED_RECORD, "the row's completion has media. Only the prompt may have media.")
        if row.messages[start][COMPLETION] == "text":
            prompt, completion = ("".join(part["text"] for part in message["content"]) for message in messages)
        else:
            render = partial(self._renderer(row), **row.fields.get("chat_template_kwargs", {}))
            ending = "continue_final_message" if messages[start - 1]["role"] == "assistant" else "add_generation_prompt"
            whole = render(messages)
            prompt = labels.common_start(render(messages[:start], **{ending: True}), whole)
            completion = whole[len(prompt) :]
        features = self._process(prompt, media, add_special_tokens=False)
        tokens = torch.tensor([self._tokenizer.encode(completion, add_special_tokens=False)], dtype=torch.long)
        if self._media_tokens.intersection(tokens[0].tolist()):
            raise BadRow(
                Reason.REJECTED_BY_TEMPLATE,
                "the chat template renders the prompt differently when a completion follows it, so the prompt's media "
                "tokens would be in the loss.",
            )
        features["labels"] = torch.full_like(features["input_ids"], IGNORED_LABEL)
        answer = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}
        return features | concatenate([{name: features[name] for name in PER_TOKEN if name in features}, answer])

    def _renderer(self, row: Row) -> Callable[..., str]:
        """Returns a function that renders messages as text with the chat template and the row's tools."""
        tools = parsed_json(row.fields.get("tools") or None, "the row's `tools` field") or None
        return partial(
            self._processor.apply_chat_template, chat_template=self.chat_template, tools=tools, tokenize=False
        )

    def _process(self, text: str, media: dict[str, Any], add_special_tokens: bool) -> Features:
        return dict(self._processor(text=[text], **media, add_special_tokens=add_special_tokens, return_tensors="pt"))

    @cached_property
    def _dummy(self) -> Features:
        """The features of a user message that holds only one black image. All of its tokens are masked."""
        image = Media("image", Image.new("RGB", (_DUMMY.width, _DUMMY.height)), PLACEHOLDERS["image"], shape=_DUMMY)
        return self.encode(Row(({"role": "user", "content": image.placeholder},), (image,))).load()

    def _media_inputs(
        self, images: list[MediaSource], videos: list[MediaSource], audios: list[MediaSource], row: Row
    ) -> dict[str, Any]:
        """Returns the processor's keyword arguments for a row's media. This decodes the videos and the audio files."""
        inputs: dict[str, Any] = {"images": [images]} if images else {}
        if videos:
            cache = self._frame_cache if self.decoding_of("video") in ("exact", "fast") else NO_FRAME_CACHE
            sized = zip(videos, (video.target for video in row.of_kind("video")), strict=True)
            frames, metadata = zip(
                *(sampled(video, _FPS, _MOST_FRAMES, size, cache) for video, size in sized), strict=True
            )
            inputs |= {"videos": list(frames), "video_metadata": list(metadata), "do_sample_frames": False}
        for audio in audios:
            with blaming_the_file(audio):
                inputs.setdefault("audio", []).append(
                    load_audio(audio, self._processor.feature_extractor.sampling_rate)
                )
        return inputs


def sampled(
    video: MediaSource, fps: float, most: int, size: Shape | None, cache: FrameCache
) -> tuple[NDArray[np.uint8], VideoMetadata]:
    """Returns evenly spaced frames of a video, and the metadata from which the processor computes their timestamps.

    Args:
        video: The path of a file, or a list of frames. A list is used whole, and already has its target size.
        fps: The frames to take per second of a file. For a list, the frame rate to report.
        most: The maximum number of frames to take from a file.
        size: The size that the frames of a file are resized to, or None to keep their size.
        cache: Stores the decoded frames of a file.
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
