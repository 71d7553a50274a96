"""Compares two batches."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_LEAST_DECIBELS = 38
_FIRST_KEYS = ("input_ids", "labels")  # compared first, since a difference here explains the other differences


class Mismatch(NamedTuple):
    """One value that differs between a batch and the expected batch."""

    key: str
    value: Any  # None for a key that is absent
    expected: Any

    @property
    def is_in_pixels(self) -> bool:
        """Whether both values are floating-point pixel tensors with the same shape and dtype."""
        return _have_one_form(self.value, self.expected) and "pixel" in self.key and self.value.is_floating_point()

    @property
    def is_slight(self) -> bool:
        """Whether the difference is within the tolerance of `decode: fast`, which is a PSNR of at least 38 dB."""
        if not (_have_one_form(self.value, self.expected) and self.expected.is_floating_point()):
            return False
        span = max(float(self.expected.max() - self.expected.min()), 1)
        error = math.sqrt(float((self.value.float() - self.expected.float()).square().mean()))
        return bool(error <= span / 10 ** (_LEAST_DECIBELS / 20))


def mismatches(value: Any, expected: Any, key: str = "") -> Iterator[Mismatch]:
    """Yields each difference between two batches, looking inside dictionaries, lists and tuples.

    `key` is the path to `value` and `expected` within their batches, and is empty for whole batches.
    """
    if isinstance(value, Mapping) and isinstance(expected, Mapping):
        value, expected = dict(value), dict(expected)  # VideoMetadata has no working `get`
        for name in dict.fromkeys([*_FIRST_KEYS, *expected, *value]):
            yield from mismatches(value.get(name), expected.get(name), f"{key}.{name}" if key else name)
    elif isinstance(value, list | tuple) and isinstance(expected, list | tuple) and len(value) == len(expected):
        for number, pair in enumerate(zip(value, expected, strict=True)):
            yield from mismatches(pair[0], pair[1], f"{key}[{number}]")
    elif is_tensor(value) or is_tensor(expected):
        if not (_have_one_form(value, expected) and value.equal(expected)):
            yield Mismatch(key, value, expected)
    elif isinstance(value, list | tuple) or isinstance(expected, list | tuple) or not np.array_equal(value, expected):
        yield Mismatch(key, value, expected)


def is_tensor(value: Any) -> bool:
    """Returns whether `value` is a torch tensor, without importing torch."""
    return hasattr(value, "is_floating_point")


def _have_one_form(value: Any, expected: Any) -> bool:
    return is_tensor(value) and is_tensor(expected) and (value.shape, value.dtype) == (expected.shape, expected.dtype)
