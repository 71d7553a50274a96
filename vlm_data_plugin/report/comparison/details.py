"""Puts the first difference between our value and stock's into words."""

import itertools
from typing import Any

import numpy as np

from vlm_data_plugin.report.tokenizer import Tokenizer
from vlm_data_plugin.rows.matching import Mismatch, is_tensor

_TOKENS_SHOWN = 8


def describe_mismatch(mismatch: Mismatch, tokenizer: Tokenizer) -> str:
    """A sentence that follows the mismatch's key."""
    key, ours, theirs = mismatch
    are_tensors = is_tensor(ours) and is_tensor(theirs)
    if are_tensors and key in ("input_ids", "labels") and len(ours) == len(theirs) and not ours.equal(theirs):
        our_row, their_row = next((a, b) for a, b in zip(ours, theirs, strict=True) if not a.equal(b))
        return _describe_tokens(our_row.tolist(), their_row.tolist(), tokenizer)
    if are_tensors and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype):
        first = int((ours != theirs).flatten().byte().argmax())
        index = tuple(int(each) for each in np.unravel_index(first, ours.shape))
        return f"at {list(index)} it is {ours[index].item():g} here and {theirs[index].item():g} in stock."
    return f"it is {_in_brief(ours)} here and {_in_brief(theirs)} in stock."


def _describe_tokens(ours: list[int], theirs: list[int], tokenizer: Tokenizer) -> str:
    shorter = min(len(ours), len(theirs))
    place = next((i for i in range(shorter) if ours[i] != theirs[i]), shorter)
    here = _decode(ours[place : place + _TOKENS_SHOWN], tokenizer)
    there = _decode(theirs[place : place + _TOKENS_SHOWN], tokenizer)
    return f"from token {place} it reads {here!r} here and {there!r} in stock."


def _decode(tokens: list[int], tokenizer: Tokenizer) -> str:
    runs = itertools.groupby(tokens, lambda token: token < 0)
    return "".join("(not learnt)" if is_ignored else tokenizer.decode(list(run)) for is_ignored, run in runs)


def _in_brief(value: Any) -> str:
    if is_tensor(value):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"
    return "absent" if value is None else f"{value!r:.80}"
