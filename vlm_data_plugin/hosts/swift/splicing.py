"""Encodes a prompt with any completion, without decoding or processing the prompt's media again.

A completion changes only the text after the last image, video or audio file. So a worker encodes the prompt once with
its media, and once as text alone. To encode a completion, the training process encodes only the new text, finds where
the two texts part, and joins the new end to the worker's features. That works for any template whose media features do
not depend on later text, which prompts.py tests on a real row.
"""

import base64
import copy
import json
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any, NamedTuple

import torch
import xxhash

from vlm_data_plugin.hosts.swift.rows import PLACEHOLDERS
from vlm_data_plugin.hosts.swift.versions import Template
from vlm_data_plugin.types import Features, Record, text_of

_MEDIA = ("images", "videos", "audios")
_OF_THE_TEXT = ("input_ids", "labels", "loss_scale")
_OF_THE_CALL = ("length", "lengths", "template_inputs", "_extra_kwargs", "channel")
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids", "image_token_types", "attention_mask")  # the same for all text


@dataclass(frozen=True)
class ForVllm:
    """What the template returns to vLLM's engine for the prompt whose text has the token ids `text`."""

    text: Sequence[int]
    features: Features = field(compare=False)  # holds images and tensors, which `==` cannot compare


class Encoding(NamedTuple):
    """One prompt, encoded with its media and with some answer.

    Attributes:
        key: The result of `key_of` for the prompt.
        features: The template's features in training mode.
        text: The features of the same conversation as text alone. It is empty if the features cannot be spliced.
        for_vllm: The encoding for a vLLM engine in the training process, if the run has one.
    """

    key: str | None
    features: Features
    text: Features
    for_vllm: ForVllm | None = None

    def with_text(self, text: Features) -> Features | None:
        """Returns the features of the conversation that has the features `text` without its media.

        Returns None if the two conversations differ before the end of their media.
        """
        names = [name for name in _OF_THE_TEXT if name in text]
        if not all(name in self.text and name in self.features for name in names):
            return None
        shared = min(_shared_length(self.text[name], text[name]) for name in names)
        old_end = self.text["input_ids"][shared:]
        kept, added = len(self.features["input_ids"]) - len(old_end), len(text["input_ids"]) - shared
        if self.features["input_ids"][kept:] != old_end:
            return None
        of_media = {name: value for name, value in self.features.items() if name not in (*_OF_THE_TEXT, *_OF_THE_CALL)}
        features = text | {name: _own(value) for name, value in of_media.items()}
        features |= {name: self.features[name][:kept] + text[name][shared:] for name in names}
        features |= {name: _continued(of_media[name], kept, added) for name in _TOKEN_TYPES if name in of_media}
        lengths = {"length": kept + added, "lengths": [kept + added]}
        return features | {name: value for name, value in lengths.items() if name in text}


def key_of(inputs: Record) -> str | None:
    """Returns a digest of the media, its settings, and the messages up to its last placeholder.

    Returns None for a row without media, and for a row with boxes, whose text depends on the size of its images.
    """
    if inputs.get("objects") or not any(map(inputs.get, _MEDIA)):
        return None
    messages = [message for message in inputs["messages"] if message["role"] != "system"]  # trainers add the default
    while messages and not any(placeholder in text_of(messages[-1]) for placeholder in PLACEHOLDERS.values()):
        messages.pop()
    media = [[_as_in_a_request(item) for item in inputs.get(name) or ()] for name in _MEDIA]
    content = [media, inputs.get("chat_template_kwargs") or None, list(map(text_of, messages))]
    try:
        return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode()) if messages else None
    except TypeError:  # the media is already decoded
        return None


def as_text_only(inputs: Record) -> Record:
    """Returns the template's inputs without media, and with a letter in place of each placeholder."""
    messages = list(map(dict, inputs["messages"]))
    for message in filter(text_of, messages):
        for kind, placeholder in PLACEHOLDERS.items():
            if inputs.get(f"{kind}s"):
                message["content"] = message["content"].replace(placeholder, "x")
    return {name: value for name, value in inputs.items() if name not in (*_MEDIA, "objects")} | {"messages": messages}


class Splicer:
    """Answers calls of `Template.encode` in the training process from the encodings of the latest `batches` batches."""

    def __init__(self, batches: int) -> None:
        self._batches: deque[dict[str, Encoding]] = deque(maxlen=batches)
        self._spliced_features: set[frozenset[str]] = set()

    def add(self, encodings: Iterable[Encoding]) -> None:
        """Stores the encodings of a new batch, and forgets the oldest batch."""
        self._batches.appendleft({encoding.key: encoding for encoding in encodings if encoding.key})
        self._spliced_features.update(_names_in(each.features) for each in self._batches[0].values() if each.text)

    def encode(self, template: Template, stock: Callable[..., Features], given: Any, *args: Any, **kwargs: Any) -> Any:
        """Replaces `template.encode`. A call that no stored encoding can answer goes to `stock`."""
        inputs = asdict(given) if is_dataclass(given) and hasattr(given, "messages") else given  # type: ignore[arg-type]
        key = key_of(inputs) if isinstance(inputs, dict) and self._batches else None
        if not key:
            return stock(given, *args, **kwargs)
        encoding, text = ChainMap(*self._batches).get(key), stock(as_text_only(inputs), *args, **kwargs)
        if template.mode == "vllm":
            known = encoding and encoding.for_vllm
            if known and known.text == text["input_ids"] and "template_inputs" in text:
                return {name: _own(value) for name, value in known.features.items()}
        elif encoding and (features := encoding.with_text(text)):
            return features
        features = stock(given, *args, **kwargs)
        if not encoding and template.mode == "train" and _names_in(features) in self._spliced_features:
            # Dynamic sampling has brought this prompt from another rank, and its other copies follow.
            self._batches[0][key] = Encoding(key, {name: _own(value) for name, value in features.items()}, text)
        return features


def _names_in(features: Features) -> frozenset[str]:
    return frozenset(features).difference(_OF_THE_CALL)


def _own(value: Any) -> Any:
    """Returns a value that a collator may change. Tensors are shared, because collators do not write to them."""
    return value if torch.is_tensor(value) else copy.copy(value)


def _as_in_a_request(item: object) -> object:
    """Returns an item of a media column in the form that a request to the rollout engine has."""
    if not isinstance(item, dict):
        return item
    return base64.b64encode(item["bytes"]).decode() if item.get("bytes") else item.get("path")


def _shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((position for position, (first, second) in pairs if first != second), min(len(one), len(other)))


def _continued(types: Any, kept: int, added: int) -> Any:
    """Returns the first `kept` token types, followed by `added` copies of the last token's type."""
    if isinstance(types, list):
        return types[:kept] + types[-1:] * added
    return torch.cat([types[..., :kept], types[..., -1:].expand(*types.shape[:-1], added)], -1)
