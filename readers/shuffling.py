"""The order of a sweep. It depends only on the seed, so a checkpoint needs only a position."""

from __future__ import annotations

import numpy as np

#: Up to here the order is CNTK's. Its swaps cannot be vectorised, so longer lists get NumPy's shuffle.
MAX_EXACT_SHUFFLE_LENGTH = 2**17

_WORDS, _MIDDLE = 312, 156
_UPPER_BITS, _LOWER_BITS = np.uint64(0xFFFFFFFF80000000), np.uint64(0x7FFFFFFF)


def mersenne_twister_64(seed: int, count: int) -> np.ndarray:
    """The first outputs of MT19937-64, which NumPy lacks."""
    words = [seed % 2**64]
    for index in range(1, _WORDS):
        words.append((6364136223846793005 * (words[-1] ^ (words[-1] >> 62)) + index) % 2**64)
    state = np.empty(_WORDS + count + _MIDDLE, np.uint64)
    state[:_WORDS] = words
    for start in range(0, count, _MIDDLE):
        mixed = (state[start : start + _MIDDLE] & _UPPER_BITS) | (state[start + 1 : start + _MIDDLE + 1] & _LOWER_BITS)
        twisted = (mixed >> 1) ^ ((mixed & 1) * 0xB5026F5AA96619E9)
        state[start + _WORDS : start + _WORDS + _MIDDLE] = state[start + _MIDDLE : start + _WORDS] ^ twisted
    output = state[_WORDS : _WORDS + count]
    output ^= (output >> 29) & 0x5555555555555555
    output ^= (output << 17) & 0x71D67FFFEDA60000
    output ^= (output << 37) & 0xFFF7EEE000000000
    return output ^ (output >> 43)


def permutation(count: int, seed: int, *purpose: int) -> np.ndarray:
    """RandomState's stream is the one that NumPy keeps the same in every version."""
    if count < 2:
        return np.arange(count)
    return np.random.RandomState([*divmod(seed % 2**64, 2**32), *purpose]).permutation(count)


def cntk_permutation(count: int, seed: int, passes: int) -> np.ndarray:
    """The order in which CNTK serves a single chunk."""
    if not 1 < count <= MAX_EXACT_SHUFFLE_LENGTH:
        return permutation(count, seed)
    items = list(range(count))
    for position, other in enumerate((mersenne_twister_64(seed, count) % count).tolist()):
        items[position], items[other] = items[other], items[position]
    order = once = np.array(items)
    for _ in range(passes - 1):
        order = order[once]
    return order
