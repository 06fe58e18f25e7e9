"""Waits for the results of a call, which JAX computes on another thread."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

import jax

# About the time that it takes to suspend a thread and wake it again.
_POLLING_SECONDS = 1e-4 if hasattr(os, "sched_yield") else 0


def wait_until_ready(arrays: Sequence[jax.Array]) -> None:
    """Return once `arrays` have been computed, or raise the error of their call.

    It polls before it blocks, since waking this thread would take longer than the whole of a small call.
    """
    deadline = time.perf_counter() + _POLLING_SECONDS
    for array in arrays:
        while not array.is_ready() and time.perf_counter() < deadline:  # type: ignore[attr-defined]
            os.sched_yield()
        array.block_until_ready()
