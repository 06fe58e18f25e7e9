"""The GPU that kernels are generated for."""

from __future__ import annotations

import dataclasses

import jax

from cntk_layers.kernels.rows.translation import UnsupportedError

#: `wgmma` multiplies [64, depth] by [depth, a multiple of 8]. Units take the first axis, and batch slots the last.
MATMUL_TILE_SIZE, SLOT_COUNT = 64, 8
#: The largest cluster that every Hopper GPU can schedule.
MAX_CLUSTER_SIZE = 8


@dataclasses.dataclass(frozen=True)
class GpuTarget:
    """A GPU of compute capability 9.0."""

    #: Of one thread block.
    shared_memory_bytes: int = 227 * 1024
    #: Whether Pallas's interpreter runs the kernels instead, with race detection.
    is_interpreted: bool = False


def get_device_target() -> GpuTarget:
    """Raise `UnsupportedError` unless all of JAX's default devices are Hopper GPUs."""
    for device in jax.local_devices():
        if getattr(device, "compute_capability", None) != "9.0":
            raise UnsupportedError(f"kernels need a GPU of compute capability 9.0, got {device.device_kind}")
    return GpuTarget()
