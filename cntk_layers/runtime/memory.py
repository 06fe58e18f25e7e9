"""Predicts whether a call can run out of memory.

XLA reports that failure asynchronously, after it has consumed the donated arguments. A caller takes precautions only
where a failure is possible, so that other calls neither copy nor wait.
"""

from __future__ import annotations

import functools
import mmap
import sys
from collections.abc import Hashable
from pathlib import Path

import jax

from cntk_layers.runtime.devices import get_default_platform, get_jax_device, use_default_device

if sys.platform == "linux":
    import resource


def compute_signature(arguments: object) -> Hashable:
    """Hash the structure and shapes of a pytree of arrays, which determine a call's memory requirement."""
    leaves, structure = jax.tree.flatten(arguments)
    return hash((structure, *[leaf.shape for leaf in leaves]))


class CallHistory:
    """The signatures with which one function has run to completion."""

    def __init__(self) -> None:
        #: The GPU's bytes in use after the signature's last guarded call; 0 on other devices.
        self._signatures: dict[Hashable, int] = {}

    def __contains__(self, signature: Hashable) -> bool:
        return signature in self._signatures

    def record_success(self, signature: Hashable) -> None:
        if signature not in self._signatures:
            self._signatures[signature] = _read_gpu_statistics().get("bytes_in_use", 0)

    def can_run_out_of_memory(self, signature: Hashable) -> bool:
        if (bytes_in_use := self._signatures.get(signature)) and _has_lost_gpu_memory(bytes_in_use):
            del self._signatures[signature]
        return signature not in self._signatures or _is_near_memory_limit()


def _read_gpu_statistics() -> dict[str, int]:
    """The allocator keeps these on the host, so reading them does not wait for the device."""
    if get_default_platform() != "gpu":
        return {}
    return get_jax_device(use_default_device()).memory_stats() or {}


def _has_lost_gpu_memory(previous_bytes_in_use: int) -> bool:
    """Whether arrays that were allocated since a call succeeded may have taken memory that it needs."""
    statistics = _read_gpu_statistics()
    if not (limit := statistics.get("bytes_limit")):
        return False
    growth = statistics["bytes_in_use"] - previous_bytes_in_use
    # Queued minibatches vary the bytes in use slightly, and fragmentation makes the last tenth unreliable.
    return growth > limit // 200 and statistics["peak_bytes_in_use"] + growth > 0.9 * limit


def _is_near_memory_limit() -> bool:
    """Whether an allocation that succeeded before could now be refused. Without a limit, Linux overcommits."""
    if sys.platform != "linux":
        return False
    limits = resource.getrlimit(resource.RLIMIT_AS)[0], resource.getrlimit(resource.RLIMIT_DATA)[0]
    if (limits == (resource.RLIM_INFINITY,) * 2 and _allows_overcommit()) or get_default_platform() != "cpu":
        return False
    # The peak resident size bounds what any earlier call needed. The mapping is never touched, so it is cheap.
    try:
        mmap.mmap(-1, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, mmap.MAP_PRIVATE).close()
    except OSError:
        return True
    return False


@functools.cache
def _allows_overcommit() -> bool:
    try:
        return Path("/proc/sys/vm/overcommit_memory").read_text().strip() != "2"
    except OSError:
        return True
