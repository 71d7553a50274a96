"""Cuts encoded features to a given number of tokens.

Cutting after encoding is the only way to end an answer early without the template adding anything after the answer.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from vlm_data_plugin.errors import OverlongRow, Reason
from vlm_data_plugin.types import Encoded, Features, Tokenized

_Array: TypeAlias = Any  # nested lists or tuples, a numpy array or a tensor

# Features are classified by their names.
_PER_TOKEN = re.compile(r"(ids|labels|mask|loss_scale|types|inputs_embeds)$")
# If a dimension of a media feature equals the sequence length, that is only a coincidence.
_OF_MEDIA = re.compile(r"pixel|feature|grid|size|^(images|videos|audios)$")


def truncated(encoded: Encoded, end: int) -> Encoded:
    """Returns the encoding with only its first `end` tokens. All the media must lie within those tokens.

    The features are cut later, when the result's `load` is called. That call raises OverlongRow if the plugin does not
    know how to cut one of the features.
    """
    length = len(encoded.tokens)
    if end == length:
        return encoded
    whole = encoded.tokenized()[0]
    side = Tokenized(whole.tokens[:end], whole.labels and whole.labels[:end], whole.weights and whole.weights[:end])
    return Encoded(side.tokens, True, lambda: cut_features(encoded.load(), length, end), sides=[side])


def cut_features(loaded: object, length: int, end: int) -> Features:
    """Returns the features with each per-token value cut from `length` to `end` entries, and with the new length."""
    features = dict(loaded) if isinstance(loaded, Mapping) else {}
    shapes = {name: _shape_of(value) for name, value in features.items() if not _OF_MEDIA.search(name)}
    per_token = [name for name, shape in shapes.items() if length in shape and _PER_TOKEN.search(name)]
    # Also refuse a feature whose length is off by one, such as labels that are already shifted. Such a feature would
    # otherwise be left uncut.
    near_length = {length - 1, length, length + 1}
    unknown = [name for name, shape in shapes.items() if name not in per_token and near_length.intersection(shape)]
    if unknown or "input_ids" not in per_token:
        fault = f"the plugin does not know how to cut {', '.join(unknown)}" if unknown else "it has no input_ids to cut"
        detail = f"the row is too long, and {fault}. Raise the length limit to keep the row."
        raise OverlongRow(Reason.CANNOT_BE_FITTED, detail, tokens=length)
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
    """Cuts `value` to `end` entries along the axes that have `length` entries.

    An array is cut along all such axes. Nested lists are cut only along the outermost such axis.
    """
    if isinstance(value, list | tuple):
        return value[:end] if len(value) == length else [_cut(inner, length, end) for inner in value]
    slices = tuple(slice(end) if size == length else slice(None) for size in value.shape)
    return value[slices]
