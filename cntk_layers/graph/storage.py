"""Synchronizes access to the values of parameters and constants."""

from __future__ import annotations

import threading

#: Held to replace stored values, and to read several that must belong to the same training step. A step donates the
#: old arrays, so they are invalid until it has stored the new ones.
storage_lock = threading.RLock()


class ForkState:
    #: Whether this process was forked after JAX had started. XLA would deadlock, since its threads do not exist here.
    is_forked_child = False


def check_not_forked() -> None:
    if ForkState.is_forked_child:
        raise RuntimeError(
            "this process was forked after its parent had started JAX, so it cannot use a device; "
            'use multiprocessing.get_context("spawn") or "forkserver", or fork before the first evaluation'
        )
