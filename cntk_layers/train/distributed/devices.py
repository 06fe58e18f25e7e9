"""Selects the devices over which one process shards its training steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from cntk_layers.compiler.backend import CompileOptions
from cntk_layers.graph.device import DeviceDescriptor
from cntk_layers.runtime.compile_options import get_compile_options
from cntk_layers.runtime.devices import get_jax_device
from cntk_layers.train.distributed.workers import get_job_group

_mesh: Mesh | None = None


class Placement(NamedTuple):
    """Where a training step runs, and how it is compiled."""

    mesh: Mesh | None
    options: CompileOptions


def get_placement() -> Placement:
    return Placement(_mesh, get_compile_options(_mesh.devices[0].platform if _mesh else None))


def use_local_devices(devices: Sequence[DeviceDescriptor | jax.Device] | None = None) -> int:
    """Shard every later minibatch over `devices`, by default all of this process's. Return their number.

    >>> C.use_local_devices([C.cpu()])
    1
    """
    global _mesh
    if get_job_group().size > 1:
        raise RuntimeError("in a job of several workers, each has one device; start one worker for each device")
    requested = jax.local_devices() if devices is None else devices
    jax_devices = list(dict.fromkeys(get_jax_device(d) if isinstance(d, DeviceDescriptor) else d for d in requested))
    if not jax_devices or not all(isinstance(device, jax.Device) for device in jax_devices):
        raise ValueError(f"use_local_devices takes a list of devices, such as [gpu(0), gpu(1)], got {devices!r}")
    _mesh = Mesh(np.array(jax_devices), "devices") if len(jax_devices) > 1 else None
    return len(jax_devices)
