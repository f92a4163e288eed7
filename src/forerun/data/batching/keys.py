"""Counter-based random numbers: each is a function of a key, so any can be computed alone.

Kernels hold what they call in their cached code: after a change here, delete `__pycache__`.
"""

from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from forerun.data.batching.ragged import Ints, kernel

Key = np.uint64
Keys = NDArray[np.uint64]

_FEISTEL_ROUNDS = 6


class Purpose(IntEnum):
    """Each use of randomness has its own stream. The values are part of the stored formats."""

    ORDER = 1
    MASKS = 2
    HELD_OUT = 3
    DROPOUT = 4
    WEIGHTS = 5
    PAIRS = 6
    WORD_SAMPLE = 7
    MIXTURE = 8
    SAMPLING = 16
    TOKEN_DROPPING = 17
    ID_DROPOUT = 24


@kernel
def fold_in(key: Key, counter: int) -> Key:
    """Return the `counter`-th output of SplitMix64: 64 random bits, which can serve as a key."""
    bits = key + Key(counter + 1) * Key(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> Key(30)) * Key(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> Key(27)) * Key(0x94D049BB133111EB)
    return bits ^ bits >> Key(31)


@kernel
def uniform(key: Key, counter: int) -> float:
    return float(np.int64(fold_in(key, counter) >> Key(11))) * 2.0**-53


@kernel
def randint(key: Key, counter: int, bound: int) -> int:
    return int(uniform(key, counter) * bound)


@kernel
def keys_for(key: Key, numbers: Ints) -> Keys:
    keys = np.empty(len(numbers), Key)
    for index, number in enumerate(numbers):
        keys[index] = fold_in(key, number)
    return keys


@lru_cache(maxsize=16)
def make_key(seed: int, purpose: Purpose, *path: int) -> Key:
    key = Key(seed % 2**64)
    for part in (int(purpose), *path):
        key = Key(fold_in(key, part))
    return key


@kernel
def permute(positions: Ints, size: int, key: Key) -> Ints:
    """Look up these positions in a shuffle of `range(size)` that is never built. A Feistel network
    permutes the next power of four, and a value past `size` goes through it again."""
    half = _half_of_bits(size)
    mask = (1 << half) - 1
    values = positions.copy()
    for index, value in enumerate(positions):
        while True:
            left, right = value >> half, value & mask
            for round_index in range(_FEISTEL_ROUNDS):
                bits = np.int64(fold_in(fold_in(key, round_index), right))
                left, right = right, left ^ (bits & mask)
            value = left << half | right
            if value < size:
                break
        values[index] = value
    return values


@kernel
def unpermute(values: Ints, size: int, key: Key) -> Ints:
    """Invert `permute`: return the positions at which it has these values."""
    half = _half_of_bits(size)
    mask = (1 << half) - 1
    positions = values.copy()
    for index, position in enumerate(values):
        while True:
            left, right = position >> half, position & mask
            for round_index in range(_FEISTEL_ROUNDS - 1, -1, -1):
                bits = np.int64(fold_in(fold_in(key, round_index), left))
                left, right = right ^ (bits & mask), left
            position = left << half | right
            if position < size:
                break
        positions[index] = position
    return positions


@kernel
def _half_of_bits(size: int) -> int:
    half = 2
    while 1 << 2 * half < size:
        half += 1
    return half
