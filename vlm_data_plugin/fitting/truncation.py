"""Cuts encoded features after so many tokens, which is the only way to end an answer with nothing added."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from vlm_data_plugin.errors import OverlongRow, Reason
from vlm_data_plugin.types import Encoded, Features

_Array: TypeAlias = Any  # nested lists or tuples, a numpy array or a tensor

# Features are told apart by their names.
_PER_TOKEN = re.compile(r"(ids|labels|mask|loss_scale|types|inputs_embeds)$")
_OF_MEDIA = re.compile(r"pixel|feature|grid|size|^(images|videos|audios)$")  # these match a length only by chance


def truncated(encoded: Encoded, end: int) -> Encoded:
    """Returns the encoding with only its first `end` tokens. The media has to lie within them.

    The features are cut when they are loaded, which raises OverlongRow if it is not known how.
    """
    length = len(encoded.tokens)
    if end == length:
        return encoded
    return Encoded(encoded.tokens[:end], has_labels=True, load=lambda: _cut_features(encoded.load(), length, end))


def _cut_features(loaded: object, length: int, end: int) -> Features:
    features = dict(loaded) if isinstance(loaded, Mapping) else {}
    shapes = {name: _shape_of(value) for name, value in features.items() if not _OF_MEDIA.search(name)}
    per_token = [name for name, shape in shapes.items() if length in shape and _PER_TOKEN.search(name)]
    # A length that is off by one, as of labels that are shifted already, would be left behind.
    near_length = {length - 1, length, length + 1}
    unknown = [name for name, shape in shapes.items() if name not in per_token and near_length.intersection(shape)]
    if unknown or "input_ids" not in per_token:
        fault = f"how to cut {', '.join(unknown)} is not known" if unknown else "no input_ids were found to cut"
        raise OverlongRow(Reason.CANNOT_BE_FITTED, f"it is too long, and {fault}.", tokens=length)
    for name in shapes:
        if name in per_token:
            features[name] = _cut(features[name], length, end)
        elif "len" in name and isinstance(features[name], int) and features[name] == length:
            features[name] = end
    if "lengths" in features:
        features["lengths"] = [end]
    return features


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
