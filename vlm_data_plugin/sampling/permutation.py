"""Computes a shuffle without storing it, by using a keyed Feistel network with cycle walking.

Checkpoints depend on these exact numbers. Any change to the results requires a new version of the data state.
"""

import hashlib

_ROUNDS = 8
_MASK = 2**64 - 1


def derive_key(*labels: int | str) -> int:
    """Returns a 64-bit key that depends on all the labels, and is the same in every process."""
    digest = hashlib.blake2b("/".join(map(str, labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def scramble(value: int) -> int:
    """Returns a fast 64-bit hash of `value`, computed with the SplitMix64 finalizer."""
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    return value ^ (value >> 31)


def permute(index: int, size: int, key: int) -> int:
    """Returns the element at `index` of the permutation of range(size) that `key` selects.

    Raises IndexError if `index` is outside range(size).
    """
    if not 0 <= index < size:
        raise IndexError(f"{index} is outside a shuffle of {size}")
    # Halves with few bits mix poorly, so a very small size uses a larger domain of 64 values.
    half_bits = max(3, ((size - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    # The network permutes a range whose length is a power of two. Applying the network repeatedly until the result is
    # below `size` (cycle walking) produces a permutation of range(size).
    while True:
        left, right = index >> half_bits, index & half_mask
        for round_number in range(_ROUNDS):
            noise = scramble(key ^ ((round_number << 56) | right)) & half_mask
            left, right = right, left ^ noise
        index = (left << half_bits) | right
        if index < size:
            return index
