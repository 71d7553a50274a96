"""Cuts encoded features after so many tokens, which is the only way to end an answer with nothing added."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from vlm_data_plugin.errors import OverlongRow, Reason
from vlm_data_plugin.types import SIDES, Encoded, Features

_PER_TOKEN = re.compile(r"(ids|labels|mask|loss_scale|types|inputs_embeds)$")
_OF_MEDIA = re.compile(r"pixel|feature|grid|size|^(images|videos|audios)$")  # these match a length only by chance


def truncated(encoded: Encoded, ends: Sequence[int]) -> Encoded:
    """`ends` has the tokens to keep of each side. The media has to lie before them."""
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
    return Encoded(kept[-1], True, load, len(kept[0]) if len(kept) == 2 else 0)


def _cut_side(features: Features, prefix: str, length: int, end: int) -> None:
    names = [name for name in features if name.startswith(prefix) and not _OF_MEDIA.search(name)]
    shapes = {name: _shape_of(features[name]) for name in names}
    per_token = [name for name in names if length in shapes[name] and _PER_TOKEN.search(name)]
    # A length that is off by one, as of labels that are shifted already, would be left behind.
    unknown = [name for name in names if name not in per_token and {length - 1, length, length + 1} & {*shapes[name]}]
    if unknown or f"{prefix}input_ids" not in per_token:
        fault = f"how to cut {', '.join(unknown)} is not known" if unknown else "no input_ids were found to cut"
        raise OverlongRow(Reason.CANNOT_BE_FITTED, f"its answer is too long, and {fault}.", None, length)
    for name in names:
        if name in per_token:
            features[name] = _cut(features[name], length, end)
        elif "len" in name and isinstance(features[name], int) and features[name] == length:
            features[name] = end


def _shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value), *(_shape_of(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def _cut(value: Any, length: int, end: int) -> Any:
    if isinstance(value, list | tuple):
        return value[:end] if len(value) == length else [_cut(inner, length, end) for inner in value]
    return value[tuple(slice(end if size == length else None) for size in value.shape)]
