"""An encoder and a collator for any Hugging Face processor that has a chat template.

Finds the answers among a processor's tokens, for chat templates that do not say where they are.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers.audio_utils import load_audio
from transformers.video_utils import VideoMetadata

from vlm_data_plugin.errors import BadRow, Reason, StreamError
from vlm_data_plugin.hosts.chat.rows import chat_messages, with_system_prompt
from vlm_data_plugin.hosts.feature_check import FeatureCheck
from vlm_data_plugin.media.faults import blaming_the_row, decoding
from vlm_data_plugin.media.video_reader import FrameReader, frame_rate, open_video
from vlm_data_plugin.protocols import Encoder
from vlm_data_plugin.types import IGNORED_LABEL, KINDS, Encoded, Features, Media, Row

_FPS, _MOST_FRAMES = 2, 64

_OPEN, _CLOSE = "\ufdd1", "\ufdd2"  # noncharacters, which no text holds
# Templates strip answers and cut their reasoning out, so each place where one may come to start is marked.
_STARTS = re.compile(r"\A\s*(<think>\s*)?|</think>\s*")
_CONTEXT_TOKENS = 3
_TOKENS_TO_END_OF_TURN = 2


class ChatEncoder(Encoder):
    frame_list_fps = _FPS

    def __init__(self, processor: Any, max_length: int) -> None:
        """The answers are labelled, each with the token that ends its turn."""
        if not getattr(processor, "chat_template", None):
            raise StreamError(f"{type(processor).__name__} has no chat template. Set `chat_template` on it.")
        self.limit = max_length
        self._processor = processor
        self._tokenizer = processor.tokenizer
        self._check = FeatureCheck(processor)
        names = [str(token) for kind in KINDS if (token := getattr(processor, f"{kind}_token", None))]
        self._media_tokens = set(self._tokenizer.convert_tokens_to_ids(names))

    def encode(self, row: Row) -> Encoded:
        row = with_system_prompt(row)
        self._check.check_text(row)
        messages = chat_messages(row)
        parts = [part for message in messages for part in message["content"]]
        media = self._media_inputs(*([part[kind] for part in parts if part["type"] == kind] for kind in KINDS))
        with blaming_the_row(Reason.REJECTED_BY_TEMPLATE):
            marked = self._processor.apply_chat_template(with_answers_marked(messages), tokenize=False)
            text, first = unmarked(marked), self._tokenizer.bos_token
            needs_first = not (first and text.startswith(first))
            features = dict(self._processor(text=[text], **media, add_special_tokens=needs_first, return_tensors="pt"))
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
        return super().footprint(media) * min(media.shape.frames if media.shape else 1, _MOST_FRAMES)

    def verify(self, batch: Any) -> None:
        self._check.check_batch(batch)

    def _media_inputs(self, images: list[Any], videos: list[Any], sounds: list[Any]) -> dict[str, Any]:
        inputs: dict[str, Any] = {"images": [images]} if images else {}
        if videos:
            frames, metadata = zip(*map(_sampled, videos), strict=True)
            inputs |= {"videos": list(frames), "video_metadata": list(metadata), "do_sample_frames": False}
        for sound in sounds:
            with decoding(sound):
                inputs.setdefault("audio", []).append(
                    load_audio(sound, self._processor.feature_extractor.sampling_rate)
                )
        return inputs


def _sampled(video: Any) -> tuple[Any, Any]:
    """Frames at even times over the whole clip, and the metadata that gives them their timestamps."""
    if isinstance(video, list):
        frames, total, rate = [np.asarray(frame.convert("RGB")) for frame in video], len(video), float(_FPS)
        numbers = list(range(total))
    else:
        with decoding(video), open_video(video) as container:
            reader, rate = FrameReader(video, container), float(frame_rate(container.streams.video[0]))
            total = len(reader.times)
            count = min(max(round(total / rate * _FPS), 2), total, _MOST_FRAMES)
            numbers = np.linspace(0, total - 1, count).round().astype(int).tolist()
            frames = [frame.to_ndarray(format="rgb24") for _, frame in reader.read_all(numbers)]
    return np.stack(frames), VideoMetadata(total_num_frames=total, fps=rate, frames_indices=numbers)


def _joined(tensors: list[Any], filler: int) -> Any:
    """End to end along the first axis, and padded along the others."""
    if len(tensors) == 1:
        return tensors[0]
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    joined, start = tensors[0].new_full((sum(map(len, tensors)), *shape), filler), 0
    for tensor in tensors:
        joined[(slice(start, start := start + len(tensor)), *map(slice, tensor.shape[1:]))] = tensor
    return joined


def with_answers_marked(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    def mark(part: dict[str, Any]) -> dict[str, Any]:
        if not (text := part.get("text", "").rstrip()):
            return part
        return part | {"text": _STARTS.sub(lambda start: start[0] + _OPEN, text) + _CLOSE + part["text"][len(text) :]}

    return [m | {"content": list(map(mark, m["content"]))} if m["role"] == "assistant" else m for m in messages]


def unmarked(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def labels_for(tokens: Sequence[int], marked_text: str, tokenizer: Any, media_tokens: set[int]) -> list[int]:
    """`tokens` are those of the text after its media was expanded, which moves the answers but leaves them whole."""
    labels, place = [IGNORED_LABEL] * len(tokens), 0
    for context, answer in _answers(marked_text, tokenizer, media_tokens):
        sought = context + answer
        starts = (i for i in range(place, len(tokens)) if tokens[i] == sought[0])
        if (start := next((i for i in starts if list(tokens[i : i + len(sought)]) == sought), None)) is None:
            raise BadRow(Reason.REJECTED_BY_TEMPLATE, "an answer is not among the tokens that the processor made.")
        place = start + len(sought)
        labels[place - len(answer) : place] = answer
    return labels


def _answers(marked_text: str, tokenizer: Any, media_tokens: set[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Each with the few tokens before it, which tell it from the same words in a question."""
    encoding = tokenizer(unmarked(marked_text), add_special_tokens=False, return_offsets_mapping=True)
    tokens, special = encoding["input_ids"], set(tokenizer.get_added_vocab().values()) - media_tokens
    for match in re.finditer(f"{_OPEN}[^{_CLOSE}]*{_CLOSE}", marked_text):
        first, last = (len(unmarked(marked_text[:end])) for end in match.span())
        inside = [i for i, (start, stop) in enumerate(encoding["offset_mapping"]) if start < last and stop > first]
        start, stop = inside[0], inside[-1] + 1
        following = tokens[stop : stop + _TOKENS_TO_END_OF_TURN]
        stop += next((i + 1 for i, token in enumerate(following) if token in special), 0)
        context = tokens[max(start - _CONTEXT_TOKENS, 0) : start]
        while media_tokens.intersection(context):
            context = context[1:]
        yield context, tokens[start:stop]
