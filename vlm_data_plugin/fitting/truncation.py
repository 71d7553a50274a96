"""Cuts encoded features after so many tokens, which is the only way to end an answer with nothing added."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from vlm_data_plugin.errors import OverlongRow, Reason
from vlm_data_plugin.types import SIDES, Encoded, Features

_Array: TypeAlias = Any  # nested lists or tuples, a numpy array or a tensor

# Features are told apart by their names.
_PER_TOKEN = re.compile(r"(ids|labels|mask|loss_scale|types|inputs_embeds)$")
_OF_MEDIA = re.compile(r"pixel|feature|grid|size|^(images|videos|audios)$")  # these match a length only by chance


def truncated(encoded: Encoded, ends: Sequence[int]) -> Encoded:
    """With only the first `ends[i]` tokens of each side. The media has to lie within them.

    The features are cut when they are loaded, which raises OverlongRow if it is not known how.
    """
    sides = encoded.tokenized()
    if list(ends) == [len(side.tokens) for side in sides]:
        return encoded

    def load() -> Features:
        loaded = encoded.load()
        features = dict(loaded) if isinstance(loaded, Mapping) else {}
        prefixes = [f"{name}_" for name in SIDES] if len(sides) == 2 else [""]
        for prefix, side, end in zip(prefixes, sides, ends, strict=True):
            if end < len(side.tokens):
                _cut_side(features, prefix, len(side.tokens), end)
        if "lengths" in features:
            features["lengths"] = list(ends)
        return features

    kept = sorted((side.tokens[:end] for side, end in zip(sides, ends, strict=True)), key=len)
    paired_tokens = len(kept[0]) if len(kept) == 2 else 0
    return Encoded(kept[-1], has_labels=True, load=load, paired_tokens=paired_tokens)


def _cut_side(features: Features, prefix: str, length: int, end: int) -> None:
    """Cuts the features whose names start with `prefix` from `length` tokens to `end`, in place."""
    names = [name for name in features if name.startswith(prefix) and not _OF_MEDIA.search(name)]
    shapes = {name: _shape_of(features[name]) for name in names}
    per_token = [name for name in names if length in shapes[name] and _PER_TOKEN.search(name)]
    # A length that is off by one, as of labels that are shifted already, would be left behind.
    near_length = {length - 1, length, length + 1}
    unknown = [name for name in names if name not in per_token and near_length.intersection(shapes[name])]
    if unknown or f"{prefix}input_ids" not in per_token:
        fault = f"how to cut {', '.join(unknown)} is not known" if unknown else "no input_ids were found to cut"
        raise OverlongRow(Reason.CANNOT_BE_FITTED, f"its answer is too long, and {fault}.", tokens=length)
    for name in names:
        if name in per_token:
            features[name] = _cut(features[name], length, end)
        elif "len" in name and isinstance(features[name], int) and features[name] == length:
            features[name] = end


def _shape_of(value: object) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        inner = _shape_of(value[0]) if value else ()
        return (len(value), *inner)
    return tuple(getattr(value, "shape", ()))


def _cut(value: _Array, length: int, end: int) -> _Array:
    """Along the axes that have `length` entries: all of them in an array, and the outermost in nested lists."""
    if isinstance(value, list | tuple):
        return value[:end] if len(value) == length else [_cut(inner, length, end) for inner in value]
    slices = tuple(slice(end) if size == length else slice(None) for size in value.shape)
    return value[slices]
