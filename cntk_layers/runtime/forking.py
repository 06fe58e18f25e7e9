"""Prepares the stored arrays for `os.fork`, and marks the child process."""

from __future__ import annotations

import contextlib
import os

import jax
from jax._src.xla_bridge import backends_are_initialized

from cntk_layers.graph.storage import ForkState, storage_lock

_was_backend_running = False


def _prepare_fork() -> None:
    """Finish all running computations, so that the child can read and save the parameters."""
    global _was_backend_running
    storage_lock.acquire()
    _was_backend_running = backends_are_initialized()
    for array in jax.live_arrays() if _was_backend_running and not ForkState.is_forked_child else ():
        # The error of a failed or deleted array belongs to whoever reads it.
        with contextlib.suppress(RuntimeError):
            array.block_until_ready()


def _mark_forked_child() -> None:
    ForkState.is_forked_child = _was_backend_running
    storage_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_parent=storage_lock.release, after_in_child=_mark_forked_child)
