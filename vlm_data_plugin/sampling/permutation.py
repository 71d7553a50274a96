"""Computes a shuffle without storing it, by using a keyed Feistel network with cycle walking.

Checkpoints depend on these exact numbers. Any change to the results requires a new version of the data state.
"""

import hashlib
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8
_MASK = 2**64 - 1
_CHUNK = 2**15  # arrays of this length stay in the processor's cache

Indices = NDArray[np.int64]
Number = TypeVar("Number", int, NDArray[Any])  # an integer, or an array of unsigned 64-bit integers


def derive_key(*labels: int | str) -> int:
    """Returns a 64-bit key that depends on all the labels, and is the same in every process."""
    digest = hashlib.blake2b("/".join(map(str, labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def scramble(value: Number) -> Number:
    """Returns a fast 64-bit hash of `value`, computed with the SplitMix64 finalizer."""
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    result: Number = value ^ (value >> 31)
    return result


def permute(index: int, size: int, key: int) -> int:
    """Returns the element at `index` of the permutation of range(size) that `key` selects.

    Raises IndexError if `index` is outside range(size).
    """
    if not 0 <= index < size:
        raise IndexError(f"{index} is outside a shuffle of {size}")
    half_bits = _half_bits(size)
    # The network permutes a range whose length is a power of two. Applying the network repeatedly until the result is
    # below `size` (cycle walking) produces a permutation of range(size).
    while True:
        index = _network(index, half_bits, key)
        if index < size:
            return index


def permute_all(indices: Indices, size: int, key: int) -> Indices:
    """Returns `permute(index, size, key)` for each of `indices`."""
    result = indices.astype(np.uint64)
    for start in range(0, len(result), _CHUNK):
        walking = np.arange(start, min(start + _CHUNK, len(result)))
        while len(walking):
            result[walking] = _network(result[walking], _half_bits(size), key)
            walking = walking[result[walking] >= size]
    return result.astype(np.int64)


def _half_bits(size: int) -> int:
    """Halves with few bits mix poorly, so a very small size uses a larger domain of 64 values."""
    return max(3, ((size - 1).bit_length() + 1) // 2)


def _network(index: Number, half_bits: int, key: int) -> Number:
    half_mask = (1 << half_bits) - 1
    left, right = index >> half_bits, index & half_mask
    for round_number in range(_ROUNDS):
        noise = scramble(key ^ ((round_number << 56) | right)) & half_mask
        left, right = right, left ^ noise
    result: Number = (left << half_bits) | right
    return result
