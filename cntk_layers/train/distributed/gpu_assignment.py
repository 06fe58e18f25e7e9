"""Assigns each worker one of its host's GPUs."""

from __future__ import annotations

import contextlib
import ctypes
import os

import jax

from cntk_layers.runtime.devices import GpuAssignment, set_gpu_assignment
from cntk_layers.train.distributed.launch import read_launch_config


def assign_worker_gpu() -> None:
    """In a job of several workers, hide every GPU but this worker's from JAX.

    This runs on import: a script may use a device before it connects to the other workers, and JAX would then
    preallocate most of GPU 0 in every worker.
    """
    # An invalid environment is reported when the script first uses the job.
    with contextlib.suppress(ValueError):
        config = read_launch_config()
        if config.size > 1 and (gpu_count := count_cuda_devices()):
            assignment = GpuAssignment(config.local_rank % gpu_count, gpu_count)
            set_gpu_assignment(assignment)
            jax.config.update("jax_cuda_visible_devices", str(assignment.gpu_index))
            if (config.local_size or config.size) > gpu_count:
                os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def count_cuda_devices() -> int:
    """Ask the driver, which applies `CUDA_VISIBLE_DEVICES`. Unlike JAX, it creates no context on each GPU to answer."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    has_failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count))
    return 0 if has_failed else count.value
