"""Seeds for initializers and random ops that were given none."""

from __future__ import annotations

import itertools

SentinelValueForAutoSelectRandomSeed = 2**64 - 3

_counter = itertools.count(1)
_base = 0


def set_fixed_random_seed(value: int) -> None:
    """Restart the automatic seeds from `value`, so that what is built next repeats from run to run."""
    global _counter, _base
    _counter, _base = itertools.count(1), int(value)


def reset_random_seed(value: int = 0) -> None:
    """`set_fixed_random_seed`, by default from where a new process starts."""
    set_fixed_random_seed(value)


def choose_seed(seed: int | None) -> int:
    """The seed itself, or the next automatic one if the user gave none."""
    if seed is not None and seed != SentinelValueForAutoSelectRandomSeed:
        return int(seed)
    # A large odd multiplier keeps automatic seeds clear of the small ones that users pick.
    return (_base * 0x9E3779B1 + next(_counter) * 0x85EBCA6B) % 2**32
