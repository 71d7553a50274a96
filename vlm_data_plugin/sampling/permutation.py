"""A shuffle that is computed rather than stored: a keyed Feistel network with cycle walking.

Checkpoints depend on these exact numbers. A change here needs a new data state version.
"""

import hashlib

_ROUNDS = 8
_MASK = 2**64 - 1


def derive_key(*labels: int | str) -> int:
    """64 bits that depend on all the labels, and are the same in every process."""
    digest = hashlib.blake2b("/".join(map(str, labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def scramble(value: int) -> int:
    """A quick hash of 64 bits: the SplitMix64 finaliser."""
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    return value ^ (value >> 31)


def permute(index: int, size: int, key: int) -> int:
    """Where `index` goes in the shuffle of range(size) that `key` picks."""
    if not 0 <= index < size:
        raise IndexError(f"{index} is outside a shuffle of {size}")
    # Narrow halves mix poorly, so tiny sizes walk a larger domain.
    half_bits = max(3, ((size - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    # The network shuffles a power of two. Applying it until the result is within `size` keeps it a bijection.
    while True:
        left, right = index >> half_bits, index & half_mask
        for round_number in range(_ROUNDS):
            noise = scramble(key ^ ((round_number << 56) | right)) & half_mask
            left, right = right, left ^ noise
        index = (left << half_bits) | right
        if index < size:
            return index
